"""Texts to tokens that know their characters, and tokens to a model's inputs, in windows if they are long."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import tokenizers

from megabpdec.errors import UserError

TEXTS_AT_ONCE = 4096


class Inputs(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    text_at: int  # where the last text begins


@dataclass(frozen=True)
class Tokens:
    text: str
    ids: np.ndarray
    starts: np.ndarray  # in characters, without the spaces around a token
    ends: np.ndarray

    @property
    def is_written(self) -> np.ndarray:
        """False for a token that is only whitespace."""
        return self.ends > self.starts

    def covering(self, start: int, end: int) -> np.ndarray:
        """The indices of the tokens that hold these characters."""
        return np.flatnonzero(self.is_written & (self.ends > start) & (self.starts < end))

    def between(self, first: int, last: int) -> str:
        end = self.ends[last]
        while end < len(self.text) and unicodedata.combining(self.text[end]):  # an accent that was normalised away
            end += 1
        return self.text[self.starts[first] : end]


@dataclass(frozen=True)
class Window:
    tokens: Tokens
    start: int
    stop: int
    owned: np.ndarray  # for each of its tokens: does no other window give it more context?


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer, seq_len: int, stride: int) -> None:
        self.backend, self.seq_len, self.stride = backend, seq_len, stride
        self._layouts = {1: self._layout(backend.encode("a")), 2: self._layout(backend.encode("a", "a"))}

    @staticmethod
    def _layout(sample: tokenizers.Encoding) -> list[tuple[int | None, int]]:
        """Each special token with its type, and None with a type where a text goes."""
        layout: list[tuple[int | None, int]] = []
        for text, run in groupby(zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True), lambda at: at[0]):
            slots = [(token, kind) for _, token, kind in run]
            layout += slots if text is None else [(None, slots[0][1])]
        if layout[0][0] is None:
            raise UserError("The model's tokenizer puts no [CLS] or <s> first. Choose a BERT-like encoder.")
        return layout

    def room(self, texts: int) -> int:
        """The tokens left for this many texts beside the special ones."""
        return self.seq_len - len(self._layouts[texts]) + texts

    def ids(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        for at in range(0, len(texts), TEXTS_AT_ONCE):
            for encoded in self.backend.encode_batch_fast(texts[at : at + TEXTS_AT_ONCE], add_special_tokens=False):
                yield np.array(encoded.ids, np.int32)

    def tokens(self, text: str) -> Tokens:
        encoded = self.backend.encode(text, add_special_tokens=False)
        spans = []
        for start, end in encoded.offsets:  # tokenizers differ on whether a token holds the space before it
            start = end - len(text[start:end].lstrip())
            spans.append((start, start + len(text[start:end].rstrip())))
        starts, ends = np.array(spans, np.int32).reshape(-1, 2).T
        return Tokens(text, np.array(encoded.ids, np.int32), starts, ends)

    def join(self, *texts: np.ndarray) -> Inputs:
        layout, remaining = self._layouts[len(texts)], iter(texts)
        parts = [next(remaining) if token is None else np.array([token], np.int32) for token, _ in layout]
        lengths = [len(part) for part in parts]
        types = np.repeat(np.array([kind for _, kind in layout], np.int8), lengths)
        last_text = max(index for index, (token, _) in enumerate(layout) if token is None)
        return Inputs(np.concatenate(parts), types, sum(lengths[:last_text]))

    def windows(self, tokens: Tokens, room: int) -> list[Window]:
        """BERT's sliding windows: the stride is the step between their starts."""
        count, step = len(tokens.ids), min(self.stride, room)
        bounds = [(start, min(start + room, count)) for start in range(0, max(count - room, 0) + step, step)]
        owner, best = np.zeros(count, int), np.full(count, -1.0)
        for index, (start, stop) in enumerate(bounds):
            left = np.arange(stop - start)
            context = np.minimum(left, left[::-1]) + 0.01 * (stop - start)
            owner[start:stop][context > best[start:stop]] = index
            best[start:stop] = np.maximum(best[start:stop], context)
        return [Window(tokens, start, stop, owner[start:stop] == index) for index, (start, stop) in enumerate(bounds)]
