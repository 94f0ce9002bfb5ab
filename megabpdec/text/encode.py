"""Turning one chunk of records into token ids, and the counts of what happened to it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.text.chunks import Chunk
from megabpdec.text.options import ReadOptions
from megabpdec.text.sentences import bounded_pieces, split_sentences
from megabpdec.text.word_cache import WordCache
from megabpdec.text.writer import Block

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
