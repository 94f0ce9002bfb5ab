"""Progress through the input: a bar in a terminal, plain lines in a log.

All the sources as one sequence of chunks, and the contiguous share of it that one task takes.

The names of datasets and their shards, and the checks that keep other files from being replaced.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from megabpdec.data.indexed_dataset import DatasetFile, dataset_file, is_empty_shard, open_dataset, read_metadata
from megabpdec.errors import UserError
from megabpdec.preprocess import MAX_SHARDS, ReadOptions
from megabpdec.preprocess.readers import Chunk, read_chunks
from megabpdec.preprocess.sources import TextFile
from megabpdec.utils.logging import Pace

MB = 1e6


class InputProgress:
    def __init__(self, label: str, total: int | None, visible: bool = True) -> None:
        """`total` is in bytes, or None when the input is a pipe."""
        has_bar = visible and sys.stderr.isatty()
        self.pace = Pace(f"MB ({label.lower()})", total and total / MB) if visible and not has_bar else None
        columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        self.bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not has_bar)
        self.task = self.bar.add_task(label, total=total)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def update(self, done: int) -> None:
        self.bar.update(self.task, completed=done)
        if self.pace:
            self.pace.note(done / MB)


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


SUFFIXES = (".bin", ".idx", ".json")


def shard_prefix(prefix: Path, shard: Shard) -> Path:
    return dataset_file(prefix, f"-{shard.number:05}-of-{shard.of:05}")


def require_free(prefix: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if prefix.name in ("", ".."):
        raise UserError(f"--output {prefix} is a folder. Add a name for the files, as in {prefix / 'corpus'}.")
    existing = [path for suffix in SUFFIXES if os.path.lexists(path := dataset_file(prefix, suffix))]
    for path in inputs if existing else ():
        if path.exists() and any(output.exists() and path.samefile(output) for output in existing):
            raise UserError(f"--output {prefix} would replace the input {path}. Choose another --output.")
    for path in existing:
        if not is_ours(prefix, path.suffix):
            raise UserError(
                f"--output {prefix} would replace {path}, which megabpdec didn't write or which has changed since. "
                "Choose another --output, or remove it."
            )
    if existing and not overwrite:
        raise UserError(f"{existing[0]} already exists. Choose another --output, or pass --overwrite.")


def is_ours(prefix: Path, suffix: str) -> bool:
    """Whether this file of a dataset is there as we wrote it."""
    path, metadata = dataset_file(prefix, suffix), read_metadata(prefix)
    if not metadata or not path.is_file():
        return False
    if suffix == ".json":
        return True
    if entry := metadata["files"].get(suffix):
        file = DatasetFile.at(path)
        return bool(file.size == entry["size"] and file.hash(entry, None) == entry["hash"])
    try:  # version 1
        return is_empty_shard(prefix) or open_dataset(prefix).is_described
    except UserError:
        return False
