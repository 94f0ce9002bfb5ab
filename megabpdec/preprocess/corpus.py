"""A corpus as one run of chunks over all its files, and the shard of it that one task takes."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megabpdec.errors import UserError
from megabpdec.preprocess import MAX_SHARDS, ReadOptions
from megabpdec.preprocess.chunks import Chunk, read_chunks
from megabpdec.preprocess.sources import TextFile


class Shard(NamedTuple):
    """Part `number` of `of`, counted from 0. PREFIX.json stores these two names."""

    number: int
    of: int

    def prefix(self, output: Path) -> Path:
        return Path(f"{output}-{self.number:05}-of-{self.of:05}")


def parse_shard(text: str) -> Shard:
    number, _, of = text.partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) <= MAX_SHARDS):
        raise UserError(f"--shard {text} should be I/N with I from 0 to N - 1 and N up to {MAX_SHARDS}, such as 0/8.")
    return Shard(int(number), int(of))


class CorpusChunk(NamedTuple):
    source: int  # the file's index in the corpus
    chunk: Chunk
    megabytes_read: float  # of the shard, by the end of this chunk

    @property
    def address(self) -> tuple[int, int]:
        return self.source, self.chunk.number


@dataclass(frozen=True)
class Corpus:
    """Text files laid end to end. Shard i of n takes the chunks that start in the i-th of n equal byte ranges."""

    sources: Sequence[TextFile]
    options: ReadOptions
    shard: Shard = Shard(0, 1)  # noqa: RUF009 (it is immutable)

    def __post_init__(self) -> None:
        if self.shard.of > 1 and self.has_pipe:
            raise UserError("Standard input and pipes can't be shared between tasks. Save the text to a file.")

    @property
    def has_pipe(self) -> bool:
        return any(source.size is None for source in self.sources)

    @property
    def megabytes(self) -> float | None:
        """The size of the shard on disk, if it is known."""
        return None if self.has_pipe else len(self._byte_range()) / 1e6

    def chunks(self, after: tuple[int, int] = (0, -1)) -> Iterator[CorpusChunk]:
        """The shard's chunks whose address is greater than `after`. Files outside the shard are never opened."""
        byte_range, end, piped = self._byte_range(), 0, 0
        for index, source in enumerate(self.sources):
            start, end = end, end + source.extent
            if index < after[0] or end <= byte_range.start or start >= byte_range.stop:
                continue
            with closing(read_chunks(source, self.options)) as chunks:
                for chunk in chunks:
                    position = min(start + chunk.start, end - 1)
                    if position >= byte_range.stop:
                        return
                    piped += chunk.size if source.size is None else 0
                    if position >= byte_range.start and (index, chunk.number) > after:
                        yield CorpusChunk(index, chunk, (piped + start + chunk.end - byte_range.start) / 1e6)

    def _byte_range(self) -> range:
        total = sum(source.extent for source in self.sources)
        return range(total * self.shard.number // self.shard.of, total * (self.shard.number + 1) // self.shard.of)
