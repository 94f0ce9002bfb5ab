"""Cutting text into sentences, and into pieces of bounded size. Joined again, the parts are the text.

Tokenizing each distinct word once. Most words of a text are repeats, so this is several times quicker.

Turning one chunk of records into token ids, and the counts of what happened to it.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import regex

from megabpdec.data.tokenizer import PROBE, Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.readers import Chunk
from megabpdec.preprocess.writer import Block

CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# Stops that need no space after them: CJK, the dandas, Urdu, Arabic, Ethiopic, Burmese, Khmer.
FULL_STOPS = "。！？｡।॥۔؟።။។"
ENDING = regex.compile(rf"[.!?…]++(?:{CLOSERS}|“)(?=\s)|[{FULL_STOPS}]++{CLOSERS}|\n")
NEXT_LETTER = regex.compile(r"\s*+[\p{Ps}\p{Pi}\"']*+(?:(?P<lower>\p{Ll})|\S)?")
ABBREVIATION = regex.compile(
    r"(?r)(?<![\p{L}\p{N}'’])"
    r"(?:\p{Lu}|\p{L}\.\p{L}|Mrs?|Ms|Messrs|Mme|Dr|Prof|Sr|Sra|Jr|St|Mt|Ft|Gen|Col|Lt|Sgt|Capt|Gov|Sen|Rep|Rev|Hon"
    r"|Nos?|Nr|[Ff]ig|[Vv]ol|pp?|vs?|cf|ca?|al|approx|bzw|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)"
)
LAST_WORD_BREAK = regex.compile(r"(?r)(?<=[\p{L}\p{M}!-~]) ")
LAST_PAUSE = regex.compile(r"(?r)(?<=\p{L})[\s\p{P}]")


def split_sentences(text: str) -> list[str]:
    """The space between two sentences starts the second, where byte-level tokenizers expect it."""
    cuts, last = [0], len(text.rstrip())
    for ending in ENDING.finditer(text, 0, last):
        cut = ending.start() if ending.group() == "\n" else ending.end()
        if cut < last and _ends_sentence(text, ending) and text[cuts[-1] : cut].strip():
            cuts.append(cut)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def _ends_sentence(text: str, ending: regex.Match[str]) -> bool:
    mark, start = ending.group(), ending.start()
    if mark[0] in FULL_STOPS:
        return True
    following = NEXT_LETTER.match(text, ending.end())
    continues = following is not None and following["lower"] is not None
    if mark == "\n":  # lower case after an unfinished line is wrapped text
        return not continues or text[max(start - 3, 0) : start].rstrip().endswith((".", "!", "?"))
    return not continues and not (mark == "." and ABBREVIATION.match(text, max(start - 8, 0), start))


def bounded_pieces(text: str, limit: int) -> Iterator[str]:
    """Cut after a word, where tokenizers cut anyway. Unspaced text is cut before punctuation."""
    start = 0
    while len(text) - start > limit:
        window = (text, start + 1, start + limit)
        found = LAST_WORD_BREAK.search(*window) or LAST_PAUSE.search(*window)
        cut = found.start() if found else start + limit
        yield text[start:cut]
        start = cut
    yield text[start:]


CAPACITY = 200_000  # words, about 30 MB
LONGEST_KEPT = 40  # characters. Longer "words", such as unspaced sentences, seldom come again

# A space after a letter, a digit, ASCII punctuation or an Indic vowel sign: none normalizes to a space.
WORD_BREAK = re.compile(r" (?<=[\w!-~\u0900-\u0dff] )")
TOKEN_ACROSS_WORDS = re.compile(r"[!-~]\u0120|\w[\u2581 ]")  # a space, as each kind of vocabulary writes it
AWKWARD_SPACING = f" {PROBE} It's  1 2,\tx \n y \u200b z . "


class WordCache:
    """Gives each text exactly the tokenizer's ids, packed as int32."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.known: dict[str, bytes] = {}  # the ids of a space and then the word
        self.applies = self._words_are_independent()

    def encode(self, texts: list[str]) -> list[bytes]:
        return self._by_word(texts) if self.applies else self._whole(texts)

    def _words_are_independent(self) -> bool:
        backend = self.tokenizer.backend
        return (
            backend.pre_tokenizer is not None
            and len(backend.pre_tokenizer.pre_tokenize_str("two words")) > 1
            and not TOKEN_ACROSS_WORDS.search("\n".join(backend.get_vocab()))
            and not any(token.rstrip and not token.special for token in backend.get_added_tokens_decoder().values())
            and self._by_word([AWKWARD_SPACING]) == self._whole([AWKWARD_SPACING])
        )

    def _whole(self, texts: list[str]) -> list[bytes]:
        return [array("i", ids).tobytes() for ids in self.tokenizer.encode(texts)]

    def _by_word(self, texts: list[str]) -> list[bytes]:
        if len(self.known) > CAPACITY:
            self.known.clear()
        rows = [WORD_BREAK.split(text) for text in texts]
        openings = self._whole([words.pop(0) for words in rows])  # they have no space before them
        new = list(set(chain.from_iterable(rows)).difference(self.known))
        self.known.update(zip(new, self._whole([f" {word}" for word in new]), strict=True))
        encoded = [
            opening + b"".join(map(self.known.__getitem__, words))
            for opening, words in zip(openings, rows, strict=True)
        ]
        for word in new:
            if len(word) > LONGEST_KEPT:
                del self.known[word]
        return encoded


# A tokenizer needs over 100 bytes for each character that it works on, so it is given no more than this.
PIECE = 1 << 17


@dataclass
class Tally:
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    read_as: set[str] = field(default_factory=set)

    def add(self, other: Self) -> None:
        self.documents += other.documents
        self.sequences += other.sequences
        self.tokens += other.tokens
        self.unknown_tokens += other.unknown_tokens
        self.skipped += other.skipped
        self.read_as |= other.read_as

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"skipped": dict(sorted(self.skipped.items())), "read_as": sorted(self.read_as)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        sizes = {name: saved[name] for name in ("documents", "sequences", "tokens", "unknown_tokens")}
        return cls(**sizes, skipped=Counter(saved["skipped"]), read_as=set(saved["read_as"]))


def require_tokens(tally: Tally) -> None:
    if not tally.tokens:
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in tally.skipped.items()) or "nothing"
        raise UserError(f"The input holds no text (skipped: {skipped}). Check it, --format and --json-key.")


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: ReadOptions, split_sentences: bool) -> None:
        self.tokenizer, self.reading, self.split_sentences = tokenizer, reading, split_sentences
        self.words = WordCache(tokenizer)

    def encode(self, chunk: Chunk) -> tuple[Block, Tally]:
        skipped: Counter[str] = Counter()
        documents = [self._sequences(document) for document in chunk.documents(self.reading, skipped)]
        tokens, lengths = self._encode_texts(list(chain.from_iterable(documents)))

        # A text of spaces or control characters may give no tokens, and readers expect no empty entries.
        owners = np.repeat(np.arange(len(documents)), [len(texts) for texts in documents]).astype(np.intp)
        counts = np.bincount(owners[lengths > 0], minlength=len(documents))
        skipped += Counter({"no tokens": int((counts == 0).sum())})
        block = Block(tokens, lengths[lengths > 0], counts[counts > 0])

        has_unknown = "unk_token" in self.tokenizer.roles
        unknown = int((tokens == self.tokenizer.id_of("unk_token")).sum()) if has_unknown else 0
        tally = Tally(len(block.sequence_counts), len(block.lengths), len(tokens), unknown, skipped, {chunk.read_as})
        return block, tally

    def _sequences(self, document: str | list[str]) -> list[str]:
        if isinstance(document, list):
            return document
        return split_sentences(document) if self.split_sentences else [document]

    def _encode_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All their ids back to back, and how many each text has."""
        packed, sizes = bytearray(), [0] * len(texts)
        for batch in _batches(texts):
            rows = self.words.encode([piece for _, piece in batch])
            for (index, _), ids in zip(batch, rows, strict=True):
                packed += ids
                sizes[index] += len(ids)
        return np.frombuffer(packed, np.int32), np.array(sizes, np.int64) // 4


def _batches(texts: Iterable[str]) -> Iterator[list[tuple[int, str]]]:
    """Pieces of the texts, each with its text's index, in batches of bounded size."""
    batch, size = [], 0
    for index, text in enumerate(texts):
        for piece in bounded_pieces(text, PIECE):
            batch.append((index, piece))
            size += len(piece)
            if size >= PIECE:
                yield batch
                batch, size = [], 0
    yield batch
