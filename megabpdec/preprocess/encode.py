"""Tokenizing one chunk of a corpus, with a cache of the token ids of each word."""

import gc
import re
import string
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, compress, count, islice, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_probes import TEST_TEXT
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.chunks import Chunk, Document
from megabpdec.preprocess.coverage import Cause, LostText, LostTextMeter
from megabpdec.preprocess.sentences import bounded_pieces, split_sentences
from megabpdec.preprocess.writer import Block, DatasetCounts

# A tokenizer needs over 100 bytes for each character that it works on, so it gets at most this many at once.
MAX_CHARACTERS = 1 << 17


class Text(NamedTuple):
    content: str
    continued: bool = False  # it was cut from a longer text, so rules for the start of a text don't apply


class EncodedChunk(NamedTuple):
    block: Block
    counts: DatasetCounts
    lost_text: LostText


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tokenizing makes many small lists and no cycles, so the collector would only slow it down."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class ChunkEncoder:
    """Turns a chunk's documents into token ids."""

    def __init__(self, tokenizer: Tokenizer, options: ReadOptions, split_sentences: bool) -> None:
        self.tokenizer, self.options, self.split_sentences = tokenizer, options, split_sentences
        self.words = WordCache(tokenizer)

    @_without_garbage_collection()
    def encode(self, chunk: Chunk) -> EncodedChunk:
        skipped: Counter[str] = Counter()
        documents = [self._sequences(document) for document in chunk.documents(self.options, skipped)]
        sequences = list(chain.from_iterable(documents))
        tokens, lengths, lost_text = self._encode_texts(sequences)

        # A text of spaces or control characters may give no tokens, and a dataset must have no empty sequence.
        document_of = np.repeat(np.arange(len(documents)), [len(texts) for texts in documents]).astype(np.intp)
        sequence_counts = np.bincount(document_of[lengths > 0], minlength=len(documents))
        skipped += Counter({"no tokens": int((sequence_counts == 0).sum())})
        block = Block(tokens, lengths[lengths > 0], sequence_counts[sequence_counts > 0])

        counts = DatasetCounts(
            documents=len(block.sequence_counts),
            sequences=len(block.lengths),
            tokens=len(tokens),
            unknown_tokens=0 if self.tokenizer.unknown_id is None else int((tokens == self.tokenizer.unknown_id).sum()),
            skipped=skipped,
            read_as={chunk.read_as},
            characters=lost_text.characters,
            lost_characters=lost_text.lost,
            sentence_breaks=sum(text.continued for text in sequences),
        )
        return EncodedChunk(block, counts, lost_text)

    def _sequences(self, document: Document) -> list[Text]:
        if isinstance(document, list):
            return [Text(sentence) for sentence in document]
        if not self.split_sentences:
            return [Text(document)]
        return [Text(sentence, number > 0) for number, sentence in enumerate(split_sentences(document))]

    def _encode_texts(self, texts: list[Text]) -> tuple[np.ndarray, np.ndarray, LostText]:
        """The ids of all the texts, back to back, the number of ids of each text, and what was lost."""
        packed, sizes, lost_text = bytearray(), [0] * len(texts), LostText()
        for indices, pieces in _batches(texts):
            lost_text.add(self.words.meter.vanished([piece.content for piece in pieces]))
            for index, ids in zip(indices, self.words.encode(pieces, lost_text.causes), strict=True):
                packed += ids
                sizes[index] += len(ids)
        return np.frombuffer(packed, np.int32), np.array(sizes, np.int64) // 4, lost_text


def _batches(texts: Iterable[Text]) -> Iterator[tuple[list[int], list[Text]]]:
    """Pieces of the texts, in batches of bounded size, with the index of each piece's text."""
    indices, pieces, size = [], [], 0
    for index, text in enumerate(texts):
        for piece in [text] if len(text.content) <= MAX_CHARACTERS else _pieces(text):
            indices.append(index)
            pieces.append(piece)
            size += len(piece.content)
            if size >= MAX_CHARACTERS:
                yield indices, pieces
                indices, pieces, size = [], [], 0
    yield indices, pieces


def _pieces(text: Text) -> Iterator[Text]:
    for number, piece in enumerate(bounded_pieces(text.content, MAX_CHARACTERS)):
        yield Text(piece, text.continued or number > 0)


MAX_CACHED_WORDS = 200_000  # about 30 MB
MAX_CACHED_WORD_LENGTH = 40  # characters. Longer "words", such as unspaced sentences, seldom come again

# Words are split only at a space after a letter, a digit, ASCII punctuation or an Indic vowel sign, since none of
# those normalizes to a space. Other spaces are rare, so it is quickest to hide them and use `str.split`.
OTHER_SPACE = re.compile(r" (?<![\w!-~\u0900-\u0dff] )")
HIDDEN_SPACE = "\0"  # a batch that holds this character goes past the cache
TOKEN_ACROSS_WORDS = re.compile(r"[!-~]\u0120|\w[\u2581 ]")  # a space, as each kind of vocabulary writes it
SPACING_TEST_TEXT = f" {TEST_TEXT} It's  1 2,\tx \n y \u200b z . do n't {' '.join(string.punctuation)} "


class WordCache:
    """Tokenizes each distinct word only once, which is several times quicker and gives exactly the tokenizer's ids.

    The cache is off for a tokenizer that looks across words. Ids are returned as packed int32.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.meter = tokenizer, LostTextMeter(tokenizer.text_backend)
        self.ids_by_word: dict[str, bytes] = {}  # the ids of a space and then the word
        # Words that give an unknown token are kept apart, so that each use of one is noticed and counted.
        self.unknown_words: dict[str, tuple[bytes, Counter[Cause]]] = {}
        self.is_enabled = self._words_are_independent()

    def encode(self, texts: list[Text], lost: Counter[Cause]) -> list[bytes]:
        """The characters that become unknown tokens are added to `lost`."""
        if self.is_enabled and not any(HIDDEN_SPACE in text.content for text in texts):
            return self._encode_by_word(texts, lost)
        return self._encode_uncached(texts, lost)

    def _words_are_independent(self) -> bool:
        backend, added = self.tokenizer.backend, self.tokenizer.custom_tokens
        if (
            backend.pre_tokenizer is None
            or len(backend.pre_tokenizer.pre_tokenize_str("two words")) < 2
            or TOKEN_ACROSS_WORDS.search("\n".join(backend.get_vocab()))
            or any(token.rstrip or " " in token.content.lstrip(" ") for token in added)
        ):
            return False
        rules = backend.normalizer.__getstate__().decode() if backend.normalizer else ""
        contents = [
            SPACING_TEST_TEXT,
            *(f"a{replaced}b" for replaced in re.findall('"String":"(.*?)"', rules)),  # it may hold a space
            # The text after an added token may be treated as a new start.
            *(f"{token.content} a {token.content}  {token.content}a b {token.content} " for token in added),
        ]
        texts = [Text(content, continued) for content in contents for continued in (False, True)]
        try:
            return self._encode_by_word(texts, Counter()) == self._encode_uncached(texts, Counter())
        except UserError:  # it has no unknown token, and lacks some of these characters
            return False

    def _encode_uncached(self, texts: list[Text], lost: Counter[Cause]) -> list[bytes]:
        encoded = [b""] * len(texts)
        for continued in (False, True):
            contents = {i: text.content for i, text in enumerate(texts) if text.continued == continued and text.content}
            for index, ids in zip(contents, self.tokenizer.encode(list(contents.values()), continued), strict=True):
                encoded[index] = array("i", ids).tobytes()
                if self.meter.unknown_id in ids:
                    lost.update(self.meter.became_unknown(contents[index], ids))
        return encoded

    def _encode_by_word(self, texts: list[Text], lost: Counter[Cause]) -> list[bytes]:
        if len(self.ids_by_word) + 2 * len(self.unknown_words) > MAX_CACHED_WORDS:
            self.ids_by_word.clear()
            self.unknown_words.clear()
        split_texts = [_split_at_spaces(text) for text in texts]
        first_words = [  # with no space before them
            Text(words.pop(0).replace(HIDDEN_SPACE, " "), text.continued)
            for text, words in zip(texts, split_texts, strict=True)
        ]
        words = list(chain.from_iterable(split_texts))
        ids: list[Any] = list(map(self.ids_by_word.get, words))
        misses = list(compress(count(), map(is_, ids, repeat(None))))
        found = self._encode_missed(Counter(map(words.__getitem__, misses)), lost)
        for index in misses:
            ids[index] = found[words[index]]
        remaining = iter(ids)
        return [
            first_word + b"".join(islice(remaining, len(others)))
            for first_word, others in zip(self._encode_uncached(first_words, lost), split_texts, strict=True)
        ]

    def _encode_missed(self, uses: Counter[str], lost: Counter[Cause]) -> dict[str, bytes]:
        """The ids of words that aren't in `ids_by_word`. `uses` says how often each occurs."""
        found, unknown = {}, {word: self.unknown_words[word] for word in uses if word in self.unknown_words}
        new = [word for word in uses if word not in unknown]
        texts = [f" {word}".replace(HIDDEN_SPACE, " ") for word in new]
        for word, text, ids in zip(new, texts, self.tokenizer.encode(texts, continued=True), strict=True):
            if self.meter.unknown_id in ids:
                unknown[word] = array("i", ids).tobytes(), self.meter.became_unknown(text, ids)
            else:
                found[word] = array("i", ids).tobytes()
        self.ids_by_word.update(item for item in found.items() if len(item[0]) <= MAX_CACHED_WORD_LENGTH)
        self.unknown_words.update(item for item in unknown.items() if len(item[0]) <= MAX_CACHED_WORD_LENGTH)
        for word, (packed, causes) in unknown.items():
            found[word] = packed
            for cause, characters in causes.items():
                lost[cause] += uses[word] * characters
        return found


def _split_at_spaces(text: Text) -> list[str]:
    if text.continued and text.content.startswith(" "):  # as most sentences do, whose first word is then cached too
        return ["", *OTHER_SPACE.sub(HIDDEN_SPACE, text.content[1:]).split(" ")]
    return OTHER_SPACE.sub(HIDDEN_SPACE, text.content).split(" ")
