"""A seeded sample of bounded size from a corpus of any size, and how well a tokenizer fits each source."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.text.corpus import TextFiles
from megabpdec.text.progress import InputProgress
from megabpdec.text.sentences import bounded_pieces

PASSAGE = 2000  # characters. Long documents are sampled in parts, so that none can fill the sample
SMALLEST_CHARGE = 50  # a shorter passage takes about as much memory
MEASURED_PER_SOURCE = 200_000  # bytes
MOST_FILES_LISTED = 50  # beyond this, a folder or glob is measured as one source
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\s\p{Han}\p{Hiragana}\p{Katakana}]+")


class Reservoir:
    """Keeps the passages that drew the highest numbers, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self.room = capacity
        self.heap: list[tuple[float, int, str]] = []
        self.threshold = 0.0  # without it, short passages would slip into the room that long ones leave

    def offer(self, draw: float, passage: str) -> None:
        if draw < self.threshold:
            return
        size = max(len(passage.encode()), SMALLEST_CHARGE)
        heapq.heappush(self.heap, (draw, size, passage))
        self.room -= size
        while self.room < 0:
            self.threshold, size, _ = heapq.heappop(self.heap)
            self.room += size

    def passages(self) -> list[str]:
        return [passage for _, _, passage in sorted(self.heap)]


@dataclass
class Sample:
    whole: Reservoir
    by_source: dict[str, Reservoir] = field(default_factory=lambda: defaultdict(lambda: Reservoir(MEASURED_PER_SOURCE)))
    documents: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    read_as: set[str] = field(default_factory=set)


def draw_sample(corpus: TextFiles, capacity: int, seed: int) -> Sample:
    """Every passage of the corpus has the same chance. `capacity` is in bytes."""
    sample, draws = Sample(Reservoir(capacity)), random.Random(seed)
    with InputProgress("Sampling", corpus.size) as progress:
        for index, chunk, done in corpus.chunks():
            source = corpus.sources[index]
            label = str(source) if len(corpus.sources) <= MOST_FILES_LISTED else source.argument
            sample.read_as.add(chunk.read_as)
            for document in chunk.documents(corpus.reading, sample.skipped):
                sample.documents += 1
                for passage in bounded_pieces(document if isinstance(document, str) else " ".join(document), PASSAGE):
                    draw = draws.random()
                    sample.whole.offer(draw, passage)
                    sample.by_source[label].offer(draw, passage)
            progress.update(done)
    if not sample.documents:
        raise UserError(f"The input holds no text to learn from (skipped: {dict(sample.skipped) or 'nothing'}).")
    return sample


def measure_fit(tokenizer: Tokenizer, passages: Sequence[str]) -> dict[str, float]:
    """Words are what spaces separate, and each Chinese or Japanese character."""
    ids = [token for row in tokenizer.encode(list(passages)) for token in row]
    words = sum(len(WORD.findall(passage)) for passage in passages)
    return {
        "tokens_per_word": round(len(ids) / max(words, 1), 3),
        "unknown_rate": ids.count(tokenizer.id_of("unk_token")) / max(len(ids), 1),
    }
