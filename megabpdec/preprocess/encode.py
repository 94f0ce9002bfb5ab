"""Tokenizing one chunk of a corpus, with a cache of the token ids of each word."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import regex

from megabpdec.data.tokenizer import TEST_TEXT, Tokenizer
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.readers import Chunk
from megabpdec.preprocess.sentences import split_sentences
from megabpdec.preprocess.writer import Block, DatasetCounts

# A tokenizer needs over 100 bytes for each character that it works on, so it gets at most this many at once.
MAX_CHARACTERS = 1 << 17


class ChunkEncoder:
    """Turns a chunk's documents into token ids."""

    def __init__(self, tokenizer: Tokenizer, options: ReadOptions, split_sentences: bool) -> None:
        self.tokenizer, self.options, self.split_sentences = tokenizer, options, split_sentences
        self.words = WordCache(tokenizer)

    def encode(self, chunk: Chunk) -> tuple[Block, DatasetCounts]:
        skipped: Counter[str] = Counter()
        documents = [self._sequences(document) for document in chunk.documents(self.options, skipped)]
        tokens, lengths = self._encode_texts(list(chain.from_iterable(documents)))

        # A text of spaces or control characters may give no tokens, and a dataset must have no empty sequence.
        document_of = np.repeat(np.arange(len(documents)), [len(texts) for texts in documents]).astype(np.intp)
        counts = np.bincount(document_of[lengths > 0], minlength=len(documents))
        skipped += Counter({"no tokens": int((counts == 0).sum())})
        block = Block(tokens, lengths[lengths > 0], counts[counts > 0])

        has_unknown = "unk_token" in self.tokenizer.roles
        unknown = int((tokens == self.tokenizer.id_of("unk_token")).sum()) if has_unknown else 0
        sizes = len(block.sequence_counts), len(block.lengths), len(tokens)
        return block, DatasetCounts(*sizes, unknown, skipped, {chunk.read_as})

    def _sequences(self, document: str | list[str]) -> list[str]:
        if isinstance(document, list):
            return document
        return split_sentences(document) if self.split_sentences else [document]

    def _encode_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, back to back, and the number of ids of each text."""
        packed, sizes = bytearray(), [0] * len(texts)
        for batch in _batches(texts):
            encoded = self.words.encode([piece for _, piece in batch])
            for (index, _), ids in zip(batch, encoded, strict=True):
                packed += ids
                sizes[index] += len(ids)
        return np.frombuffer(packed, np.int32), np.array(sizes, np.int64) // 4


def _batches(texts: Iterable[str]) -> Iterator[list[tuple[int, str]]]:
    """Pieces of the texts, each with its text's index, in batches of bounded size."""
    batch, size = [], 0
    for index, text in enumerate(texts):
        for piece in bounded_pieces(text, MAX_CHARACTERS):
            batch.append((index, piece))
            size += len(piece)
            if size >= MAX_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


MAX_CACHED_WORDS = 200_000  # about 30 MB
MAX_CACHED_WORD_LENGTH = 40  # characters. Longer "words", such as unspaced sentences, seldom come again

# A space after a letter, a digit, ASCII punctuation or an Indic vowel sign: none normalizes to a space.
WORD_BREAK = re.compile(r" (?<=[\w!-~\u0900-\u0dff] )")
TOKEN_ACROSS_WORDS = re.compile(r"[!-~]\u0120|\w[\u2581 ]")  # a space, as each kind of vocabulary writes it
SPACING_TEST_TEXT = f" {TEST_TEXT} It's  1 2,\tx \n y \u200b z . "


class WordCache:
    """Tokenizes each distinct word only once, which is several times quicker and gives exactly the tokenizer's ids.

    The cache is off for a tokenizer that looks across words. Ids are returned as packed int32.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids_by_word: dict[str, bytes] = {}  # the ids of a space and then the word
        self.is_enabled = self._words_are_independent()

    def encode(self, texts: list[str]) -> list[bytes]:
        return self._encode_by_word(texts) if self.is_enabled else self._encode_uncached(texts)

    def _words_are_independent(self) -> bool:
        backend = self.tokenizer.backend
        return (
            backend.pre_tokenizer is not None
            and len(backend.pre_tokenizer.pre_tokenize_str("two words")) > 1
            and not TOKEN_ACROSS_WORDS.search("\n".join(backend.get_vocab()))
            and not any(token.rstrip and not token.special for token in backend.get_added_tokens_decoder().values())
            and self._encode_by_word([SPACING_TEST_TEXT]) == self._encode_uncached([SPACING_TEST_TEXT])
        )

    def _encode_uncached(self, texts: list[str]) -> list[bytes]:
        return [array("i", ids).tobytes() for ids in self.tokenizer.encode(texts)]

    def _encode_by_word(self, texts: list[str]) -> list[bytes]:
        if len(self.ids_by_word) > MAX_CACHED_WORDS:
            self.ids_by_word.clear()
        split_texts = [WORD_BREAK.split(text) for text in texts]
        first_words = self._encode_uncached([words.pop(0) for words in split_texts])  # with no space before them
        new = list(set(chain.from_iterable(split_texts)).difference(self.ids_by_word))
        self.ids_by_word.update(zip(new, self._encode_uncached([f" {word}" for word in new]), strict=True))
        encoded = [
            first_word + b"".join(map(self.ids_by_word.__getitem__, words))
            for first_word, words in zip(first_words, split_texts, strict=True)
        ]
        for word in new:
            if len(word) > MAX_CACHED_WORD_LENGTH:
                del self.ids_by_word[word]
        return encoded


LAST_WORD_BREAK = regex.compile(r"(?r)(?<=[\p{L}\p{M}!-~]) ")
LAST_PAUSE = regex.compile(r"(?r)(?<=\p{L})[\s\p{P}]")


def bounded_pieces(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters, cut after a word, or before punctuation in text without spaces."""
    start = 0
    while len(text) - start > limit:
        window = (text, start + 1, start + limit)
        found = LAST_WORD_BREAK.search(*window) or LAST_PAUSE.search(*window)
        cut = found.start() if found else start + limit
        yield text[start:cut]
        start = cut
    yield text[start:]
