"""Turns a task's texts into model inputs: tokenizes them, adds special tokens, and cuts long ones into windows."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, models

# A tokenizer needs about 100 bytes of memory for each character, so long texts are tokenized in chunks.
CHUNK_CHARACTERS = 1 << 15
CACHED_CHUNKS = 8
TEXTS_PER_CALL = 64
UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)  # no tokenizer joins characters across a single space


class ModelInputs(NamedTuple):
    ids: np.ndarray
    token_types: np.ndarray
    text_start: int  # index of the first token of the last text: for a question, that is its passage


@dataclass(frozen=True)
class TokenizedText:
    """The character offsets of a text's tokens, which map answers and entities to tokens and back."""

    text: str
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
        while end < len(self.text) and unicodedata.category(self.text[end]) == "Mn":  # an accent that was stripped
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

    def __init__(self, tokenizer: Tokenizer, seq_len: int, stride: int) -> None:
        self.tokenizer, self.seq_len, self.stride = tokenizer, seq_len, stride
        # A second tokenizer truncates and adds the special tokens, so that the first can still encode whole chunks.
        self._framer = Tokenizer(models.WordLevel())
        self._framer.post_processor = tokenizer.post_processor
        self._framer.enable_truncation(seq_len, strategy="longest_first")
        self._encode_chunk = lru_cache(CACHED_CHUNKS)(self._encode)  # a passage is windowed anew for each question

    def max_text_tokens(self, num_texts: int) -> int:
        """How many tokens a sample of one text or two can hold beside its special tokens."""
        return self.seq_len - self.tokenizer.num_special_tokens_to_add(is_pair=num_texts == 2)

    def leading_tokens(self, texts: Sequence[str]) -> Iterator[Encoding]:
        """Each text's tokens. Of a very long text, only enough is tokenized to overfill a sample."""
        for start in range(0, len(texts), TEXTS_PER_CALL):
            chunked = [(chunk for _, chunk in _chunks(text)) for text in texts[start : start + TEXTS_PER_CALL]]
            firsts = self.tokenizer.encode_batch_fast([next(chunks) for chunks in chunked], add_special_tokens=False)
            for encoded, later_chunks in zip(firsts, chunked, strict=True):
                while len(encoded) < self.seq_len and (chunk := next(later_chunks, "")):
                    encoded = Encoding.merge([encoded, self._encode(chunk)])
                yield encoded

    def truncated(self, examples: Sequence[Sequence[str]]) -> Iterator[tuple[ModelInputs, bool]]:
        """One input for each text or pair of texts, and whether it had to be cut."""
        columns = zip(*examples, strict=True)
        for texts in zip(*map(self.leading_tokens, columns), strict=True):
            lengths = [len(text) for text in texts]
            # The library pairs every overflowing part of one text with every part of the other, so shorten them first.
            # The longer text stays longer, since it keeps the odd token.
            for text in texts:
                text.truncate(self.seq_len + (len(text) == max(lengths)))
            yield self._frame(*texts), sum(lengths) > self.max_text_tokens(len(texts))

    def tokenize(self, text: str) -> TokenizedText:
        """Tokenizes the whole text, and keeps each token's offsets."""
        offsets = []
        for chunk_start, chunk in _chunks(text):
            spans = []
            for start, end in self._encode_chunk(chunk).offsets:  # some tokenizers count the space before a token
                start = end - len(chunk[start:end].lstrip())
                spans.append((start, start + len(chunk[start:end].rstrip())))
            offsets.append(chunk_start + np.array(spans, np.int32).reshape(-1, 2))
        return TokenizedText(text, *np.concatenate(offsets).T)

    def windows(self, tokens: TokenizedText, *before: Encoding) -> Iterator[tuple[ModelInputs, TextWindow]]:
        """BERT's sliding windows over a text. A question, if there is one, goes `before` the text in each input."""
        length = self.max_text_tokens(len(before) + 1) - sum(map(len, before))
        step = min(self.stride, length)
        inputs, bounds = [], []
        for index, part in enumerate(self._overlapping_parts(tokens.text, length, overlap=length - step)):
            inputs.append(self._frame(*before, part))  # one by one, since overflowing parts get wrong token types
            bounds.append((index * step, index * step + len(part)))
        best_window = _max_context_windows(bounds)
        for index, (start, stop) in enumerate(bounds):
            yield inputs[index], TextWindow(tokens, start, stop, best_window[start:stop] == index)

    def _overlapping_parts(self, text: str, length: int, overlap: int) -> Iterator[Encoding]:
        last = Encoding()
        for _, chunk in _chunks(text):
            first = Encoding.merge([last, self._encode_chunk(chunk)])  # the last part continues into the next chunk
            first.truncate(length, stride=overlap)
            *complete, last = first, *first.overflowing
            yield from complete
        yield last

    def _encode(self, chunk: str) -> Encoding:
        return self.tokenizer.encode(chunk, add_special_tokens=False)

    def _frame(self, *texts: Encoding) -> ModelInputs:
        """Joins one text or two, as in `[CLS] a [SEP] b [SEP]`."""
        framed = self._framer.post_process(texts[0], texts[1] if len(texts) == 2 else None)
        text_start = framed.sequence_ids.index(len(texts) - 1) if len(texts[-1]) else 0
        return ModelInputs(np.array(framed.ids, np.int32), np.array(framed.type_ids, np.int8), text_start)


def _max_context_windows(bounds: Sequence[tuple[int, int]]) -> np.ndarray:
    """For each token, the index of the window in which it has the most context on its shorter side."""
    count = bounds[-1][1]
    best_window, best_context = np.zeros(count, int), np.full(count, -1.0)
    for index, (start, stop) in enumerate(bounds):
        left = np.arange(stop - start)
        context = np.minimum(left, left[::-1]) + 0.01 * (stop - start)
        best_window[start:stop][context > best_context[start:stop]] = index
        best_context[start:stop] = np.maximum(best_context[start:stop], context)
    return best_window


def _chunks(text: str) -> Iterator[tuple[int, str]]:
    """Yields each chunk's offset and text. Chunks end between words, unless a whole chunk has no space."""
    start = 0
    while len(text) - start > CHUNK_CHARACTERS:
        words = UP_TO_LAST_SPACE.match(text, start, start + CHUNK_CHARACTERS)
        stop = words.end() if words else start + CHUNK_CHARACTERS
        yield start, text[start:stop]
        start = stop
    yield start, text[start:]
