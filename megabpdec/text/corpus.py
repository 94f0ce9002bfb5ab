"""All the sources as one sequence of chunks, and the contiguous share of it that one task takes."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from megabpdec.errors import UserError
from megabpdec.text.chunks import Chunk, read_chunks
from megabpdec.text.options import MAX_SHARDS, ReadOptions
from megabpdec.text.sources import TextFile


class Shard(NamedTuple):
    number: int
    of: int


WHOLE = Shard(0, 1)


def parse_shard(text: str) -> Shard:
    number, _, of = text.partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) <= MAX_SHARDS):
        raise UserError(f"--shard {text} should be I/N with I from 0 to N - 1 and N up to {MAX_SHARDS}, such as 0/8.")
    return Shard(int(number), int(of))


class PlacedChunk(NamedTuple):
    source: int
    chunk: Chunk
    progress: int  # bytes of the share that are read by the end of this chunk

    @property
    def address(self) -> tuple[int, int]:
        return self.source, self.chunk.number


@dataclass(frozen=True)
class TextFiles:
    """The files lie end to end. Shard i of n takes the chunks that start in the i-th of n equal spans."""

    sources: Sequence[TextFile]
    reading: ReadOptions
    shard: Shard = WHOLE

    def __post_init__(self) -> None:
        if self.shard.of > 1 and self.has_pipe:
            raise UserError("Standard input and pipes can't be shared between tasks. Save the text to a file.")

    @property
    def has_pipe(self) -> bool:
        return any(source.size is None for source in self.sources)

    @property
    def size(self) -> int | None:
        return None if self.has_pipe else len(self._share())

    def chunks(self, after: tuple[int, int] = (0, -1)) -> Iterator[PlacedChunk]:
        """The share's chunks whose address is beyond `after`. Files outside the share are never opened."""
        share, end, piped = self._share(), 0, 0
        for index, source in enumerate(self.sources):
            start, end = end, end + _extent(source)
            if index < after[0] or end <= share.start or start >= share.stop:
                continue
            with closing(read_chunks(source, self.reading)) as chunks:
                for chunk in chunks:
                    position = min(start + chunk.start, end - 1)
                    if position >= share.stop:
                        return
                    piped += chunk.size if source.size is None else 0
                    if position >= share.start and (index, chunk.number) > after:
                        yield PlacedChunk(index, chunk, piped + start + chunk.end - share.start)

    def _share(self) -> range:
        total = sum(map(_extent, self.sources))
        return range(total * self.shard.number // self.shard.of, total * (self.shard.number + 1) // self.shard.of)


def _extent(source: TextFile) -> int:
    return source.size or 1  # so that pipes and empty files have a place too
