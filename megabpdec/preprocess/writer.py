"""Writing Megatron's .bin/.idx datasets in constant memory. The layout is in docs/formats.md."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from megabpdec.data import indexed_dataset
from megabpdec.data.indexed_dataset import DatasetFile, dataset_file, is_empty_shard, open_dataset, read_metadata
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.utils.files import publish, sync, write_json

BLOCK = 1 << 20  # array entries handled at a time
SUFFIXES = (".bin", ".idx", ".json")


class Block(NamedTuple):
    """Consecutive entries of a dataset's three columns."""

    tokens: np.ndarray
    lengths: np.ndarray  # tokens in each sequence
    sequence_counts: np.ndarray  # sequences in each document


@dataclass
class DatasetCounts:
    """What a dataset holds and what was skipped, as PREFIX.json stores it."""

    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # records, by reason
    read_as: set[str] = field(default_factory=set)  # the input formats, in words
    characters: int = 0  # visible ones. Older datasets have none of these three
    lost_characters: int = 0
    sentence_breaks: int = 0  # that --split-sentences found

    def add(self, other: Self) -> None:
        self.documents += other.documents
        self.sequences += other.sequences
        self.tokens += other.tokens
        self.unknown_tokens += other.unknown_tokens
        self.skipped += other.skipped
        self.read_as |= other.read_as
        self.characters += other.characters
        self.lost_characters += other.lost_characters
        self.sentence_breaks += other.sentence_breaks

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"skipped": dict(sorted(self.skipped.items())), "read_as": sorted(self.read_as)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        sizes = {name: saved[name] for name in ("documents", "sequences", "tokens", "unknown_tokens")}
        sizes |= {name: saved.get(name, 0) for name in ("characters", "lost_characters", "sentence_breaks")}
        return cls(**sizes, skipped=Counter(saved["skipped"]), read_as=set(saved["read_as"]))

    def require_tokens(self) -> None:
        if not self.tokens:
            skipped = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items()) or "nothing"
            raise UserError(f"The input holds no text (skipped: {skipped}). Check it, --format and --json-key.")


class DatasetWriter:
    """Appends to one file per column in a temporary folder, then publishes them as a dataset."""

    def __init__(self, folder: Path, dtype: np.dtype | str, sizes: Sequence[int] = (0, 0, 0)) -> None:
        """To resume, pass as `sizes` what an earlier writer's `sync` returned."""
        self.folder, self.dtype = folder, np.dtype(dtype)
        self.files = [(folder / column).open("ab") for column in Block._fields]
        for file, size in zip(self.files, sizes, strict=True):
            file.truncate(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.files:
            file.close()

    def append(self, block: Block) -> None:
        for file, column, dtype in zip(self.files, block, (self.dtype.str, "<i4", "<i4"), strict=True):
            file.write(np.ascontiguousarray(column, dtype).data)

    def sync(self) -> list[int]:
        """Force everything onto the disk, and return each column's size in bytes."""
        for file in self.files:
            file.flush()
            os.fsync(file.fileno())
        return [os.fstat(file.fileno()).st_size for file in self.files]

    def publish(self, prefix: Path, metadata: dict[str, Any], check: Callable[[], None] = lambda: None) -> None:
        """Move the dataset to `prefix`. `check` may raise first, since files can have appeared there meanwhile.

        A dataset exists only with its .idx, so the old .idx is removed first and the new one is added last.
        PREFIX.json always describes the files beside it, so that after a crash a later job may replace them.
        """
        temporaries = {".bin": self.folder / "tokens", ".idx": self.folder / "index"}
        self._write_index(temporaries[".idx"])
        sync(temporaries[".idx"])  # NFS sets a file's time when it gets the data
        files = {suffix: DatasetFile.at(temporary).describe() for suffix, temporary in temporaries.items()}
        write_json(self.folder / "metadata", indexed_dataset.METADATA.stamp(metadata | {"files": files}))
        check()
        for suffix in reversed(temporaries):
            dataset_file(prefix, suffix).unlink(missing_ok=True)
        for suffix, temporary in {".json": self.folder / "metadata", **temporaries}.items():
            publish(temporary, dataset_file(prefix, suffix))

    def _write_index(self, path: Path) -> None:
        _, sequences, documents = (size // 4 for size in self.sync())
        code = next(code for code, name in indexed_dataset.DTYPES.items() if name == self.dtype.name)
        with path.open("wb") as index:
            index.write(indexed_dataset.MEGATRON_HEADER.pack(indexed_dataset.MAGIC, 1, code, sequences, documents + 1))
            index.writelines(lengths.data for lengths in self._read("lengths"))
            index.writelines((starts * self.dtype.itemsize).data for starts in self._starts("lengths"))
            index.writelines(starts.data for starts in self._starts("sequence_counts"))
            index.write(sequences.to_bytes(8, "little"))

    def _read(self, column: str) -> Iterator[np.ndarray]:
        with (self.folder / column).open("rb") as file:
            while data := file.read(4 * BLOCK):
                yield np.frombuffer(data, "<i4")

    def _starts(self, column: str) -> Iterator[np.ndarray]:
        total = 0
        for sizes in self._read(column):
            ends = total + np.cumsum(sizes, dtype="<i8")
            yield ends - sizes
            total = int(ends[-1])


def temporary_folder(prefix: Path) -> tempfile.TemporaryDirectory[str]:
    """A hidden folder on the same disk as the dataset, so that publishing is a rename."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", suffix=".partial", dir=prefix.parent)


def write_dataset(prefix: Path, documents: Iterable[Sequence[Sequence[int]]], tokenizer: Tokenizer) -> None:
    """Write documents, each a list of sentences' ids, replacing any dataset at `prefix`."""
    with temporary_folder(prefix) as folder, DatasetWriter(Path(folder), tokenizer.dtype) as writer:
        for sentences in documents:
            tokens = np.fromiter(chain.from_iterable(sentences), writer.dtype)
            writer.append(Block(tokens, np.array([len(ids) for ids in sentences]), np.array([len(sentences)])))
        writer.publish(prefix, {"tokenizer": tokenizer.metadata})


def check_output(prefix: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse an --output that would replace an input, a file that isn't ours, or (without --overwrite) a dataset."""
    if prefix.name in ("", ".."):
        raise UserError(f"--output {prefix} is a folder. Add a name for the files, as in {prefix / 'corpus'}.")
    existing = list(filter(os.path.lexists, (dataset_file(prefix, suffix) for suffix in SUFFIXES)))
    for path in inputs if existing else ():
        if path.exists() and any(output.exists() and path.samefile(output) for output in existing):
            raise UserError(f"--output {prefix} would replace the input {path}. Choose another --output.")
    for path in existing:
        if not is_our_file(prefix, path.suffix):
            raise UserError(
                f"--output {prefix} would replace {path}, which megabpdec didn't write or which has changed since. "
                "Choose another --output, or remove it."
            )
    if existing and not overwrite:
        raise UserError(f"{existing[0]} already exists. Choose another --output, or pass --overwrite.")


def is_our_file(prefix: Path, suffix: str) -> bool:
    """Whether this file of the dataset exists, and is as megabpdec wrote it."""
    path, metadata = dataset_file(prefix, suffix), read_metadata(prefix)
    if not metadata or not path.is_file():
        return False
    if suffix == ".json":
        return True
    entry = metadata["files"].get(suffix)
    if entry:
        file = DatasetFile.at(path)
        return bool(file.size == entry["size"] and file.hash(entry, None) == entry["hash"])
    try:  # version 1 of PREFIX.json has no hashes
        return is_empty_shard(prefix) or open_dataset(prefix).matches_metadata
    except UserError:
        return False
