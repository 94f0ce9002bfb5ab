"""One sequence, described in NumPy: what a user's own objective returns, and what a loaded model reads.

A user's own objective: a function from one sequence to an `Example`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.config.schema import MixtureComponent
from megabpdec.data.packing import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.utils.plugins import blamed_on, import_named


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


class OwnObjective:
    def __init__(self, member: MixtureComponent, config: Config, tokenizer: Tokenizer) -> None:
        self._member, self._tokenizer, self._seed = member, tokenizer, config.run.seed
        self._is_written = config.decoder.kind == "cross"
        self._function = import_named(member.kind, "objective.kind")

    def add(self, draft: _native.Draft, context: _native.Context, rows: Rows) -> None:
        for ids, positions, sample, key in zip(rows.ids, rows.positions, rows.samples, rows.keys, strict=True):
            starts = np.flatnonzero(positions == 0).tolist()
            for start, end in zip(starts, [*starts[1:], int(np.count_nonzero(positions >= 0))], strict=False):
                draft.text += end - start
                generator = np.random.default_rng([self._seed, key, start])
                with blamed_on(self._member.kind):
                    example = self._function(ids[start:end].astype(np.int64), generator, self._tokenizer)
                try:
                    self._check_size(example, end - start)
                    add_example(draft, context, example, sample, start, self._is_written)
                except ValueError as error:
                    raise UserError(f"Can't train on what {self._member.kind} returned: {error}.") from None

    def _check_size(self, example: object, length: int) -> None:
        if not isinstance(example, Example):
            raise ValueError(f"it is a {type(example).__name__}, not a megabpdec.Example")
        if (made := length_of(example)) > math.floor(length * self._member.growth):
            raise ValueError(f"it made {made} tokens of {length}. Raise objective.growth to the most that it adds")
