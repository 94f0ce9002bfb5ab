"""Texts to tokens that know their characters, and tokens to a model's inputs, in windows if they are long."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import tokenizers

from megabpdec.errors import UserError

# A tokenizer takes about 100 bytes for each character that it is given, so it gets long texts in pieces.
PIECE = 1 << 15
TEXTS_AT_ONCE = 64
LAST_BREAK = re.compile(r".*\S(?= \S)", re.DOTALL)  # before a lone space, where no tokenizer joins characters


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

    @cached_property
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


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Each with its offset. They are cut between words, unless a whole piece has no space."""
    start = 0
    while len(text) - start > PIECE:
        words = LAST_BREAK.match(text, start, start + PIECE)
        stop = words.end() if words else start + PIECE
        yield start, text[start:stop]
        start = stop
    yield start, text[start:]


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
        """Of each text's beginning, which is enough to overfill a row."""
        for at in range(0, len(texts), TEXTS_AT_ONCE):
            pieces = [(piece for _, piece in _pieces(text)) for text in texts[at : at + TEXTS_AT_ONCE]]
            firsts = self.backend.encode_batch_fast([next(each) for each in pieces], add_special_tokens=False)
            for first, rest in zip(firsts, pieces, strict=True):
                ids = first.ids
                while len(ids) < self.seq_len and (piece := next(rest, "")):
                    ids += self.backend.encode(piece, add_special_tokens=False).ids
                yield np.array(ids, np.int32)

    def tokens(self, text: str) -> Tokens:
        ids, places = [], []
        for offset, piece in _pieces(text):
            encoded, spans = self.backend.encode(piece, add_special_tokens=False), []
            for start, end in encoded.offsets:  # tokenizers differ on whether a token holds the space before it
                start = end - len(piece[start:end].lstrip())
                spans.append((start, start + len(piece[start:end].rstrip())))
            ids.append(np.array(encoded.ids, np.int32))
            places.append(offset + np.array(spans, np.int32).reshape(-1, 2))
        starts, ends = np.concatenate(places).T
        return Tokens(text, np.concatenate(ids), starts, ends)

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
