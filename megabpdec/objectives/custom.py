"""Custom objectives: a user's Python function that turns one sequence into an `Example`."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megabpdec import _native
from megabpdec.config.schema import MixtureComponent
from megabpdec.data.packing import Samples
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.utils.plugins import blamed_on, import_named


class Example(NamedTuple):
    """One sequence of token ids, in the order of the text. A custom objective returns one; a loaded model reads one.

    `labels` has the id to predict at each input, or -100. With `decoder.kind=cross`, it is the decoder's text instead.
    With `turns`, an input attends to the inputs whose turn is no later than its own. Without `turns`, attention is
    bidirectional, except that `objective.hide` hides targets and `decoder.unmask` reveals them.
    """

    inputs: ArrayLike
    labels: ArrayLike
    turns: ArrayLike | None = None


class CustomFunction:
    """Calls the user's function on each sequence, and checks what it returns."""

    def __init__(
        self, settings: MixtureComponent, tokenizer: Tokenizer, is_seq2seq: bool, has_windows: bool, seed: int
    ) -> None:
        self._name, self._growth = settings.kind, settings.growth
        self._tokenizer, self._is_seq2seq, self._seed = tokenizer, is_seq2seq, seed
        self._has_windows = has_windows
        self._function = import_named(settings.kind, "objective.kind")

    def add(self, buffer: _native.BatchBuffer, context: _native.Context, samples: Samples, rate: float) -> None:
        for ids, positions, _, number, mask_seed in zip(*samples, strict=True):
            starts = np.flatnonzero(positions == 0).tolist()
            ends = [*starts[1:], int(np.count_nonzero(positions >= 0))]
            for start, end in zip(starts, ends, strict=False):
                buffer.dataset_tokens += end - start
                generator = np.random.default_rng([self._seed, mask_seed, start])
                with blamed_on(self._name):
                    example = self._function(ids[start:end].astype(np.int64), generator, self._tokenizer)
                try:
                    _check_size(example, end - start, self._growth)
                    add_example(buffer, context, example, number, start, self._is_seq2seq, self._has_windows)
                except ValueError as error:
                    raise UserError(f"Can't train on what {self._name} returned: {error}.") from None


def _check_size(example: object, length: int, growth: float) -> None:
    if not isinstance(example, Example):
        raise ValueError(f"it is a {type(example).__name__}, not a megabpdec.Example")
    made = length_of(example)
    if made > math.floor(length * growth):
        raise ValueError(f"it made {made} tokens of {length}. Raise objective.growth to the most that it adds")


def length_of(example: Example) -> int:
    return max(np.asarray(example.inputs).size, np.asarray(example.labels).size)


def add_example(
    buffer: _native.BatchBuffer,
    context: _native.Context,
    example: Example,
    sample: int,
    slot: int,
    is_seq2seq: bool,
    has_windows: bool,
) -> None:
    """Append an example to a batch. The sample's number and the sequence's first slot in it seed the random draws.

    An invalid example raises ValueError, with a message that can follow a colon.
    """
    inputs, labels = _int32_vector(example.inputs, "inputs"), _int32_vector(example.labels, "labels")
    if is_seq2seq:
        if example.turns is not None or (labels < 0).any():
            raise ValueError("under decoder.kind=cross, the labels are a text to write, with no -100 and no turns")
        return buffer.add_continued(context, sample, slot, inputs, labels)
    turns = None if example.turns is None else _int32_vector(example.turns, "turns")
    if any(len(field) != len(inputs) for field in (labels, turns) if field is not None):
        raise ValueError("its inputs, labels and turns differ in length")
    if turns is None:
        return buffer.add_masked(context, sample, slot, inputs, labels)
    order = turns.argsort(kind="stable").astype(np.int32)
    if has_windows and (abs(np.diff(order)) != 1).any():
        raise ValueError("with sliding windows, turns must never fall or must always fall. Or set model.window=0")
    key_limits = turns[order].searchsorted(turns[order], "right").astype(np.int32)
    return buffer.add_ordered(context, sample, slot, inputs[order], labels[order], order, key_limits)


def _int32_vector(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iub" or (array.astype(np.int32) != array).any():
        raise ValueError(f"its {name} must be one row of 32-bit integers, not {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, np.int32)
