"""Turns a task's texts into model inputs: tokenizes them, adds special tokens, and cuts long ones into windows."""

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

# A tokenizer needs about 100 bytes of memory for each character, so long texts are tokenized in chunks.
CHUNK_CHARACTERS = 1 << 15
TEXTS_PER_CALL = 64
UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)  # no tokenizer joins characters across a single space

# A tokenizer's template as (token id, token type) pairs. The id is None where a text goes.
Template = list[tuple[int | None, int]]


class ModelInputs(NamedTuple):
    ids: np.ndarray
    token_types: np.ndarray
    text_start: int  # index of the first token of the last text: for a question, that is its passage


@dataclass(frozen=True)
class TokenizedText:
    """A text's tokens, with the character offsets that map answers and entities to tokens and back."""

    text: str
    ids: np.ndarray
    starts: np.ndarray  # these offsets leave out the whitespace around a token
    ends: np.ndarray

    @cached_property
    def has_text(self) -> np.ndarray:
        """False for each token that is only whitespace."""
        return self.ends > self.starts

    def tokens_covering(self, start: int, end: int) -> np.ndarray:
        """Indices of the tokens that overlap the characters `start:end`."""
        return np.flatnonzero(self.has_text & (self.ends > start) & (self.starts < end))

    def text_of(self, first: int, last: int) -> str:
        """The original text of the tokens from `first` to `last`, inclusive."""
        end = self.ends[last]
        while end < len(self.text) and unicodedata.combining(self.text[end]):  # an accent that was normalised away
            end += 1
        return self.text[self.starts[first] : end]


@dataclass(frozen=True)
class TextWindow:
    """The tokens `start:stop` of a text that may be too long for one sample."""

    tokens: TokenizedText
    start: int
    stop: int
    is_max_context: np.ndarray  # True for each token that no other window gives more context, as in BERT's run_squad


class InputBuilder:
    """Builds inputs of at most `seq_len` tokens for one tokenizer."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, seq_len: int, stride: int) -> None:
        self.tokenizer, self.seq_len, self.stride = tokenizer, seq_len, stride
        self._templates = {1: _template_of(tokenizer.encode("a")), 2: _template_of(tokenizer.encode("a", "a"))}

    def max_text_tokens(self, num_texts: int) -> int:
        """How many tokens a sample of one text or two can hold beside its special tokens."""
        return self.seq_len - len(self._templates[num_texts]) + num_texts

    def leading_ids(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Each text's token ids. Of a very long text, only enough is tokenized to fill a sample."""
        for start in range(0, len(texts), TEXTS_PER_CALL):
            chunked = [(chunk for _, chunk in _chunks(text)) for text in texts[start : start + TEXTS_PER_CALL]]
            firsts = self.tokenizer.encode_batch_fast([next(chunks) for chunks in chunked], add_special_tokens=False)
            for first, later_chunks in zip(firsts, chunked, strict=True):
                ids = first.ids
                while len(ids) < self.seq_len and (chunk := next(later_chunks, "")):
                    ids += self.tokenizer.encode(chunk, add_special_tokens=False).ids
                yield np.array(ids, np.int32)

    def tokenize(self, text: str) -> TokenizedText:
        """Tokenizes the whole text, and keeps each token's offsets."""
        ids, offsets = [], []
        for chunk_start, chunk in _chunks(text):
            encoded, spans = self.tokenizer.encode(chunk, add_special_tokens=False), []
            for start, end in encoded.offsets:  # tokenizers differ on whether a token holds the space before it
                start = end - len(chunk[start:end].lstrip())
                spans.append((start, start + len(chunk[start:end].rstrip())))
            ids.append(np.array(encoded.ids, np.int32))
            offsets.append(chunk_start + np.array(spans, np.int32).reshape(-1, 2))
        starts, ends = np.concatenate(offsets).T
        return TokenizedText(text, np.concatenate(ids), starts, ends)

    def add_special_tokens(self, *texts: np.ndarray) -> ModelInputs:
        """Joins the ids of one text or two, as in `[CLS] a [SEP] b [SEP]`."""
        template, remaining = self._templates[len(texts)], iter(texts)
        parts = [next(remaining) if token is None else np.array([token], np.int32) for token, _ in template]
        lengths = [len(part) for part in parts]
        token_types = np.repeat(np.array([token_type for _, token_type in template], np.int8), lengths)
        last_text = max(index for index, (token, _) in enumerate(template) if token is None)
        return ModelInputs(np.concatenate(parts), token_types, sum(lengths[:last_text]))

    def windows(self, tokens: TokenizedText, length: int) -> list[TextWindow]:
        """BERT's sliding windows of up to `length` tokens. The stride is the step between their starts."""
        count, step = len(tokens.ids), min(self.stride, length)
        bounds = [(start, min(start + length, count)) for start in range(0, max(count - length, 0) + step, step)]
        best_window, best_context = np.zeros(count, int), np.full(count, -1.0)
        for index, (start, stop) in enumerate(bounds):
            left = np.arange(stop - start)
            context = np.minimum(left, left[::-1]) + 0.01 * (stop - start)
            best_window[start:stop][context > best_context[start:stop]] = index
            best_context[start:stop] = np.maximum(best_context[start:stop], context)
        return [TextWindow(tokens, start, stop, best_window[start:stop] == i) for i, (start, stop) in enumerate(bounds)]


def _template_of(encoded: tokenizers.Encoding) -> Template:
    template: Template = []
    tokens = zip(encoded.sequence_ids, encoded.ids, encoded.type_ids, strict=True)
    for text_index, group in groupby(tokens, lambda token: token[0]):  # the index is None for special tokens
        slots = [(token, token_type) for _, token, token_type in group]
        template += slots if text_index is None else [(None, slots[0][1])]
    if template[0][0] is None:
        raise UserError("The model's tokenizer doesn't start a text with [CLS] or <s>. Choose a BERT-like encoder.")
    return template


def _chunks(text: str) -> Iterator[tuple[int, str]]:
    """Yields each chunk's offset and text. Chunks end between words, unless a whole chunk has no space."""
    start = 0
    while len(text) - start > CHUNK_CHARACTERS:
        words = UP_TO_LAST_SPACE.match(text, start, start + CHUNK_CHARACTERS)
        stop = words.end() if words else start + CHUNK_CHARACTERS
        yield start, text[start:stop]
        start = stop
    yield start, text[start:]
