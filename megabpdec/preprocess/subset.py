"""The random subset of a corpus that a tokenizer learns from, and how well the result fits each file."""

import heapq
import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import regex

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.corpus import Corpus
from megabpdec.preprocess.coverage import WARN_LOST, LostTextMeter
from megabpdec.preprocess.formats import warn_of_unused_options
from megabpdec.preprocess.sentences import bounded_pieces
from megabpdec.preprocess.sources import find_sources
from megabpdec.utils.logging import ProgressBar

log = logging.getLogger(__name__)

MAX_PASSAGE_LENGTH = 2000  # characters. Long documents are drawn in parts, so that none can fill the subset
MIN_PASSAGE_BYTES = 50  # bytes that a passage counts as, since a shorter one takes about as much memory
MEASURED_PER_SOURCE = 200_000  # bytes
MAX_FILES_LISTED = 50  # beyond this, a folder or glob is measured as one source
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\s\p{Han}\p{Hiragana}\p{Katakana}]+")


class Reservoir:
    """Reservoir sampling: keeps the passages that drew the highest random numbers, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self.free_bytes = capacity
        self.heap: list[tuple[float, int, str]] = []
        self.threshold = 0.0  # without it, short passages would slip into the space that long ones leave

    def offer(self, draw: float, passage: str) -> None:
        if draw < self.threshold:
            return
        size = max(len(passage.encode()), MIN_PASSAGE_BYTES)
        heapq.heappush(self.heap, (draw, size, passage))
        self.free_bytes -= size
        while self.free_bytes < 0:
            self.threshold, size, _ = heapq.heappop(self.heap)
            self.free_bytes += size

    def passages(self) -> list[str]:
        return [passage for _, _, passage in sorted(self.heap)]


@dataclass
class CorpusSubset:
    whole: Reservoir
    by_source: dict[str, Reservoir] = field(default_factory=lambda: defaultdict(lambda: Reservoir(MEASURED_PER_SOURCE)))
    documents: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    read_as: set[str] = field(default_factory=set)

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return sum(len(passage.encode()) for passage in self.whole.passages())

    def summary(self, tokenizer: Tokenizer, output: Path) -> dict[str, Any]:
        """What the `tokenizer` command prints about a tokenizer that was learnt from this subset."""
        return {
            "tokenizer": str(output),
            "vocab_size": tokenizer.vocab_size,
            "read_as": sorted(self.read_as),
            "documents": self.documents,
            "skipped": dict(self.skipped),
            "sample_bytes": self.size,
            "sources": self._measure_sources(tokenizer),
        }

    def _measure_sources(self, tokenizer: Tokenizer) -> dict[str, dict[str, float]]:
        fits, meter = {}, LostTextMeter(tokenizer.text_backend)
        for source, kept in self.by_source.items():
            passages = kept.passages()
            lost_text = meter.measure(passages)
            if lost_text.share > WARN_LOST:
                log.warning("%s", lost_text.describe(f"a subset of {source}"))
            fits[source] = measure_fit(tokenizer, passages) | {"lost_rate": lost_text.share}
        return fits


def draw_subset(texts: list[str], options: ReadOptions, sample_mb: float, seed: int) -> CorpusSubset:
    """Read the corpus once. Every passage of it has the same chance."""
    if not math.isfinite(sample_mb * 1e6):
        raise UserError(f"--sample-mb {sample_mb} is not a size. Give one that fits in memory, such as 100.")
    corpus = Corpus(find_sources(texts), options)
    subset, draws = CorpusSubset(Reservoir(int(sample_mb * 1e6))), random.Random(seed)
    with ProgressBar("Sampling", corpus.megabytes, "MB") as progress:
        for index, chunk, megabytes_read in corpus.chunks():
            source = corpus.sources[index]
            label = str(source) if len(corpus.sources) <= MAX_FILES_LISTED else source.argument
            subset.read_as.add(chunk.read_as)
            for document in chunk.documents(corpus.options, subset.skipped):
                subset.documents += 1
                text = document if isinstance(document, str) else " ".join(document)
                for passage in bounded_pieces(text, MAX_PASSAGE_LENGTH):
                    draw = draws.random()
                    subset.whole.offer(draw, passage)
                    subset.by_source[label].offer(draw, passage)
            progress.update(megabytes_read)
    if not subset.documents:
        raise UserError(f"The input holds no text to learn from (skipped: {dict(subset.skipped) or 'nothing'}).")
    warn_of_unused_options(options, subset.read_as)
    if seed and not subset.whole.threshold:
        log.warning(f"--seed chooses nothing, since all the text fits in --sample-mb {sample_mb:g}.")
    return subset


def measure_fit(tokenizer: Tokenizer, passages: Sequence[str]) -> dict[str, float]:
    """Tokens per word, and the share of unknown tokens. Each Chinese or Japanese character counts as a word."""
    ids = [token for encoded in tokenizer.encode(list(passages)) for token in encoded]
    words = sum(len(WORD.findall(passage)) for passage in passages)
    return {
        "tokens_per_word": round(len(ids) / max(words, 1), 3),
        "unknown_rate": sum(token == tokenizer.unknown_id for token in ids) / max(len(ids), 1),
    }
