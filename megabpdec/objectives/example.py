"""One sequence, described in NumPy: what a user's own objective returns, and what a loaded model reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megabpdec import _native


class Example(NamedTuple):
    """Token ids in written order.

    `labels` has what each input must predict, or -100. Under `decoder.kind=cross`, it is the text to be written.
    With `turns`, an input sees those whose turn is no later than its own. Without, all see all, but for the targets
    that `objective.hide` hides and `decoder.unmask` reveals.
    """

    inputs: ArrayLike
    labels: ArrayLike
    turns: ArrayLike | None = None


def length_of(example: Example) -> int:
    return max(np.asarray(example.inputs).size, np.asarray(example.labels).size)


def add_example(
    draft: _native.Draft, context: _native.Context, example: Example, sample: int, slot: int, is_written: bool
) -> None:
    """Raises ValueError, with a cause that can follow a colon. `is_written` says that a decoder writes the labels."""
    inputs, labels = _integers(example.inputs, "inputs"), _integers(example.labels, "labels")
    if is_written:
        if example.turns is not None or (labels < 0).any():
            raise ValueError("under decoder.kind=cross, the labels are a text to write, with no -100 and no turns")
        return draft.add_continued(context, sample, slot, inputs, labels)
    turns = None if example.turns is None else _integers(example.turns, "turns")
    if any(len(field) != len(inputs) for field in (labels, turns) if field is not None):
        raise ValueError("its inputs, labels and turns differ in length")
    if turns is None:
        return draft.add_masked(context, sample, slot, inputs, labels)
    order = turns.argsort(kind="stable").astype(np.int32)
    limits = turns[order].searchsorted(turns[order], "right").astype(np.int32)
    return draft.add_ordered(context, sample, slot, inputs[order], labels[order], order, limits)


def _integers(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iub" or (array.astype(np.int32) != array).any():
        raise ValueError(f"its {name} must be one row of 32-bit integers, not {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, np.int32)
