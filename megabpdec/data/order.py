"""The order in which a blend's samples are read, and each dataset's place in it, which carries over between phases.

Datasets take turns by weight, and each is shuffled an epoch at a time. Under another `data.seq_len` the same text makes
other samples, so a shuffle can't be continued. A phase that precedes such a change therefore *cuts* its last epoch: it
shuffles only as much text as it will read, and leaves the rest of the epoch, as ranges of tokens, to the next phase.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from megabpdec import _native

Text = tuple[tuple[int, int], ...]  # ranges of a dataset's tokens
Cuts = dict[str, list[int]]  # by dataset: the counts of its samples at which a shuffle ends before its epoch does

EVERYTHING: Text = ((0, (1 << 63) - 1),)
# A cut epoch takes its text from all over the dataset, in up to this many parts. Each costs the next phase one short
# sample, so small datasets get fewer.
MAX_PARTS, MIN_PART_SAMPLES = 64, 256
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly


class Place(NamedTuple):
    """How far one dataset has been read."""

    shuffle_id: int  # seeds its shuffles
    packing: str = ""  # `Packer.name` when it was last read
    epochs: int = 0  # that have begun
    shuffled: Text = ()  # the shuffle that is partly read, if any
    done: int = 0  # the samples read of it
    unread: Text = ()  # what is left of the epoch after that shuffle


class Position(BaseModel):
    """How far a run has read its data. Checkpoints store it."""

    sample: int = 0  # the number of the next sample
    blend: str = ""  # a hash of the last blend, which `turn` counts in
    turn: int = 0
    places: dict[str, Place] = {}  # of every dataset so far, by `BlendedDataset.keys`


class _Shuffle(NamedTuple):
    """As `_native.Shuffle`, which csrc/data/sampling.h describes."""

    start: int
    epoch: int
    text: Text
    unread: Text


class SampleOrder:
    """One phase's order, from `start` on. `offsets` has the first token of each dataset's samples."""

    def __init__(
        self,
        offsets: Mapping[str, np.ndarray],
        weights: list[int],
        packing: str,
        has_pairs: bool,
        start: Position,
        cuts: Cuts,
    ) -> None:
        self._weights, self._start, self._cuts = weights, start, cuts
        self._blend = hashlib.sha256(repr((list(offsets), weights, packing)).encode()).hexdigest()[:16]
        self.turn_offset = (start.turn if start.blend == self._blend else 0) - start.sample
        self._datasets: dict[str, _DatasetOrder] = {}
        self.abandoned: list[str] = []  # the datasets that leave some of an epoch unread
        next_id = len(start.places)
        for (key, of_dataset), count in zip(offsets.items(), self._counts(start.sample), strict=True):
            place = start.places.get(key, Place(next_id, packing))
            next_id += key not in start.places
            if place.packing != packing:  # a sentence pair can't be cut to a range of tokens
                self.abandoned += [key] if place.done or (has_pairs and place.unread) else []
                place = Place(place.shuffle_id, packing, place.epochs, unread=() if has_pairs else place.unread)
            self._datasets[key] = _DatasetOrder(of_dataset, place, count, cuts.get(key, []))

    def sampler(self, seed: int) -> _native.Sampler:
        """It locates a sample by its turn: its number plus `turn_offset`."""
        return _native.Sampler(self._weights, [dataset.native() for dataset in self._datasets.values()], seed)

    def position_at(self, sample: int) -> Position:
        """Once every sample before this one has been read."""
        places = {key: dataset.place_at(count) for key, dataset, count in self._each(sample)}
        turn = sample + self.turn_offset
        return Position(sample=sample, blend=self._blend, turn=turn, places=self._start.places | places)

    def cuts_to_end_at(self, end: int, keys: Collection[str], reached: int) -> Cuts:
        """Cuts by which the datasets in `keys` finish a shuffle just before the sample `end`.

        The samples before `reached` have been read already, so the shuffles that they are from stay as they are.
        """
        cuts = {}
        for (key, dataset, count), last in zip(self._each(reached), self._counts(end), strict=True):
            fixed = dataset.end_of_shuffle(count)
            cuts[key] = [cut for cut in self._cuts.get(key, []) if cut <= fixed]
            cuts[key] += [last] if key in keys and last > fixed else []
        return {key: counts for key, counts in cuts.items() if counts}

    def _counts(self, sample: int) -> list[int]:
        return _native.turns_taken(sample + self.turn_offset, self._weights)

    def _each(self, sample: int) -> Iterator[tuple[str, "_DatasetOrder", int]]:
        return zip(self._datasets, self._datasets.values(), self._counts(sample), strict=True)


class _DatasetOrder:
    """One dataset's shuffles, from `place` on. It stands there when the blend has taken `count` of its samples."""

    def __init__(self, offsets: np.ndarray, place: Place, count: int, cuts: list[int]) -> None:
        self._offsets, self._place, self._first = offsets, place, count
        self._samples = len(offsets) - 1
        self._shuffles = list(self._plan(cuts))

    def native(self) -> _native.SourceOrder:
        shuffles = [
            _native.Shuffle(start, epoch, [_native.Slice(*self._samples_in(*part), *part) for part in text])
            for start, epoch, text, _ in self._shuffles
        ]
        return _native.SourceOrder(self._place.shuffle_id, shuffles)

    def place_at(self, count: int) -> Place:
        if count == self._first:
            return self._place
        shuffle = next(each for each in reversed(self._shuffles) if each.start < count)
        size = self._size(shuffle.text)
        repeats, done = (count - 1 - shuffle.start) // size, (count - shuffle.start) % size
        epochs, shuffled = shuffle.epoch + repeats + 1, shuffle.text if done else ()
        return self._place._replace(epochs=epochs, shuffled=shuffled, done=done, unread=shuffle.unread)

    def end_of_shuffle(self, count: int) -> int:
        """The first count, from this one on, at which no shuffle is partly read."""
        place = self.place_at(count)
        return count + self._size(place.shuffled) - place.done

    def _plan(self, cuts: list[int]) -> Iterator[_Shuffle]:
        place = self._place
        count, epochs, unread = self._first - place.done, place.epochs, place.unread
        if place.done:
            yield _Shuffle(count, epochs - 1, place.shuffled, unread)
            count += self._size(place.shuffled)
        for cut in cuts:
            while count < cut:
                if not unread and (whole_epochs := (cut - count) // self._samples):
                    yield _Shuffle(count, epochs, EVERYTHING, ())
                    count, epochs = count + whole_epochs * self._samples, epochs + whole_epochs
                    continue
                if not unread:
                    unread, epochs = self._parts(), epochs + 1
                text, unread = self._take(unread, cut - count)
                yield _Shuffle(count, epochs - 1, text, unread)
                count += self._size(text)
        if unread:
            yield _Shuffle(count, epochs - 1, unread, ())
        yield _Shuffle(count + self._size(unread), epochs, EVERYTHING, ())

    def _parts(self) -> Text:
        """The whole dataset, in an order of which any beginning is spread evenly."""
        count = max(1, min(MAX_PARTS, self._samples // MIN_PART_SAMPLES))
        parts = list(pairwise(int(self._offsets[part * self._samples // count]) for part in range(count + 1)))
        return tuple(parts[part] for part in sorted(range(count), key=lambda part: part * GOLDEN_RATIO % 1))

    def _take(self, text: Text, wanted: int) -> tuple[Text, Text]:
        """The text of the first `wanted` samples, or all if there are fewer, and the rest."""
        for index, (low, high) in enumerate(text):
            first, count = self._samples_in(low, high)
            if wanted == 0:
                return text[:index], text[index:]
            if wanted < count:
                border = int(self._offsets[first + wanted])
                return (*text[:index], (low, border)), ((border, high), *text[index + 1 :])
            wanted -= count
        return text, ()

    def _size(self, text: Text) -> int:
        return sum(self._samples_in(*part)[1] for part in text)

    def _samples_in(self, low: int, high: int) -> tuple[int, int]:
        """The first sample with text in this range, and the number that have some."""
        if ((low, high),) == EVERYTHING:
            return 0, self._samples
        # Not NumPy's search, which would copy the whole column of the index.
        first = bisect_right(self._offsets, low, hi=self._samples) - 1
        return first, bisect_left(self._offsets, high, hi=self._samples) - first
