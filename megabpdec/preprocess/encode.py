"""Tokenizing one chunk of a corpus, with a cache of the token ids of each word."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from megabpdec.data.tokenizer import TEST_TEXT, Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.coverage import Losses, LossMeter, LostText, cannot_tokenize
from megabpdec.preprocess.pieces import bounded_pieces
from megabpdec.preprocess.readers import Chunk
from megabpdec.preprocess.sentences import split_sentences
from megabpdec.preprocess.writer import Block, DatasetCounts

# A tokenizer needs over 100 bytes for each character that it works on, so it gets at most this many at once.
MAX_CHARACTERS = 1 << 17


class EncodedChunk(NamedTuple):
    block: Block
    counts: DatasetCounts
    lost_text: LostText


class ChunkEncoder:
    """Turns a chunk's documents into token ids."""

    def __init__(self, tokenizer: Tokenizer, options: ReadOptions, split_sentences: bool) -> None:
        self.tokenizer, self.options, self.split_sentences = tokenizer, options, split_sentences
        self.words = WordCache(tokenizer)

    def encode(self, chunk: Chunk) -> EncodedChunk:
        skipped: Counter[str] = Counter()
        documents, sentence_breaks = [], 0
        for document in chunk.documents(self.options, skipped):
            if isinstance(document, str):
                document = split_sentences(document) if self.split_sentences else [document]
                sentence_breaks += len(document) - 1
            documents.append(document)
        tokens, lengths, lost_text = self._encode_texts(list(chain.from_iterable(documents)))

        # A text of spaces or control characters may give no tokens, and a dataset must have no empty sequence.
        document_of = np.repeat(np.arange(len(documents)), [len(texts) for texts in documents]).astype(np.intp)
        counts = np.bincount(document_of[lengths > 0], minlength=len(documents))
        skipped += Counter({"no tokens": int((counts == 0).sum())})
        block = Block(tokens, lengths[lengths > 0], counts[counts > 0])

        has_unknown = "unk_token" in self.tokenizer.roles
        unknown = int((tokens == self.tokenizer.id_of("unk_token")).sum()) if has_unknown else 0
        sizes = len(block.sequence_counts), len(block.lengths), len(tokens)
        measures = lost_text.characters, lost_text.lost, sentence_breaks
        return EncodedChunk(block, DatasetCounts(*sizes, unknown, skipped, {chunk.read_as}, *measures), lost_text)

    def _encode_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, LostText]:
        """The ids of all the texts, back to back, the number of ids of each text, and what was lost."""
        packed, sizes, lost_text = bytearray(), [0] * len(texts), LostText()
        for batch in _batches(texts):
            pieces = [piece for _, piece in batch]
            lost_text.add(self.words.meter.vanished(pieces))
            encoded = self.words.encode(pieces, lost_text.losses)
            for (index, _), ids in zip(batch, encoded, strict=True):
                packed += ids
                sizes[index] += len(ids)
        return np.frombuffer(packed, np.int32), np.array(sizes, np.int64) // 4, lost_text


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

# Words are split only at a space after a letter, a digit, ASCII punctuation or an Indic vowel sign, since none of
# those normalizes to a space. Other spaces are rare, so it is quickest to hide them and use `str.split`.
OTHER_SPACE = re.compile(r" (?<![\w!-~\u0900-\u0dff] )")
HIDDEN_SPACE = "\0"  # a batch that holds this character goes past the cache
TOKEN_ACROSS_WORDS = re.compile(r"[!-~]\u0120|\w[\u2581 ]")  # a space, as each kind of vocabulary writes it
SPACING_TEST_TEXT = f" {TEST_TEXT} It's  1 2,\tx \n y \u200b z . "


class WordCache:
    """Tokenizes each distinct word only once, which is several times quicker and gives exactly the tokenizer's ids.

    The cache is off for a tokenizer that looks across words. Ids are returned as packed int32.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.meter = tokenizer, LossMeter(tokenizer.backend)
        self.ids_by_word: dict[str, bytes] = {}  # the ids of a space and then the word
        self.losses_by_word: dict[str, Losses] = {}  # of those words that give an unknown token
        self.is_enabled = self._words_are_independent()

    def encode(self, texts: list[str], losses: Losses) -> list[bytes]:
        """The characters that become unknown tokens are added to `losses`."""
        if self.is_enabled and not any(HIDDEN_SPACE in text for text in texts):
            return self._encode_by_word(texts, losses)
        return self._encode_uncached(texts, losses)

    def _words_are_independent(self) -> bool:
        backend = self.tokenizer.backend
        added = backend.get_added_tokens_decoder().values()
        if (
            backend.pre_tokenizer is None
            or len(backend.pre_tokenizer.pre_tokenize_str("two words")) < 2
            or TOKEN_ACROSS_WORDS.search("\n".join(backend.get_vocab()))
            or any(" " in token.content.lstrip(" ") for token in added)
        ):
            return False
        # An added token may swallow the spaces beside it, and the text after it may be treated as a new start.
        texts = [SPACING_TEST_TEXT, *(f"{token.content} a {token.content}  {token.content}a b" for token in added)]
        try:
            return self._encode_by_word(texts, Counter()) == self._encode_uncached(texts, Counter())
        except UserError:  # it has no unknown token, and lacks some of these characters
            return False

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        try:
            return self.tokenizer.encode(texts)
        except Exception as error:  # the library raises plain Exceptions
            raise cannot_tokenize(error) from None

    def _encode_uncached(self, texts: list[str], losses: Losses) -> list[bytes]:
        encoded = self._tokenize(texts)
        for text, ids in zip(texts, encoded, strict=True):
            if self.meter.unknown_id in ids:
                losses.update(self.meter.became_unknown(text, ids))
        return [array("i", ids).tobytes() for ids in encoded]

    def _encode_by_word(self, texts: list[str], losses: Losses) -> list[bytes]:
        if len(self.ids_by_word) + 2 * len(self.losses_by_word) > MAX_CACHED_WORDS:
            self.ids_by_word.clear()
            self.losses_by_word.clear()
        split_texts = [OTHER_SPACE.sub(HIDDEN_SPACE, text).split(" ") for text in texts]
        first_words = [words.pop(0).replace(HIDDEN_SPACE, " ") for words in split_texts]  # with no space before them
        distinct = set(chain.from_iterable(split_texts))
        new = list(distinct.difference(self.ids_by_word))
        self._add_words(new)
        encoded = [
            first_word + b"".join(map(self.ids_by_word.__getitem__, words))
            for first_word, words in zip(self._encode_uncached(first_words, losses), split_texts, strict=True)
        ]
        if not self.losses_by_word.keys().isdisjoint(distinct):
            for word, times in Counter(filter(self.losses_by_word.get, chain.from_iterable(split_texts))).items():
                for cause, count in self.losses_by_word[word].items():
                    losses[cause] += times * count
        for word in new:
            if len(word) > MAX_CACHED_WORD_LENGTH:
                del self.ids_by_word[word]
                self.losses_by_word.pop(word, None)
        return encoded

    def _add_words(self, words: list[str]) -> None:
        texts = [f" {word}".replace(HIDDEN_SPACE, " ") for word in words]
        for word, text, ids in zip(words, texts, self._tokenize(texts), strict=True):
            self.ids_by_word[word] = array("i", ids).tobytes()
            if self.meter.unknown_id in ids:
                self.losses_by_word[word] = self.meter.became_unknown(text, ids)
