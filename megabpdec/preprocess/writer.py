"""Writing Megatron's .bin/.idx datasets in constant memory. The layout is in docs/formats.md."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from megabpdec.data.indexed_dataset import DTYPES, MAGIC, MEGATRON_HEADER, METADATA, DatasetFile, dataset_file
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.utils.files import publish, sync, write_json

BLOCK = 1 << 20  # array entries handled at a time


class Block(NamedTuple):
    """Consecutive entries of a dataset's three columns."""

    tokens: np.ndarray
    lengths: np.ndarray  # tokens in each sequence
    sequence_counts: np.ndarray  # sequences in each document


class DatasetWriter:
    """Appends to one file per column in a draft folder, then publishes them as a dataset."""

    def __init__(self, folder: Path, dtype: np.dtype, sizes: Sequence[int] = (0, 0, 0)) -> None:
        """`sizes` comes from an earlier writer's `sync`, to continue from that moment."""
        self.folder = folder
        self.dtype = dtype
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
        """`check` may raise to keep what is at `prefix`, which can have changed since the job began.

        Without its .idx a dataset doesn't exist, so an old one goes first and the new one comes last.
        At any moment PREFIX.json describes the files that are there, so that a later job may replace them.
        """
        drafts = {".bin": self.folder / "tokens", ".idx": self.folder / "index"}
        self._write_index(drafts[".idx"])
        sync(drafts[".idx"])  # NFS sets a file's time when it gets the data
        files = {suffix: DatasetFile.at(draft).describe() for suffix, draft in drafts.items()}
        write_json(self.folder / "metadata", METADATA.stamp(metadata | {"files": files}))
        check()
        for suffix in reversed(drafts):
            dataset_file(prefix, suffix).unlink(missing_ok=True)
        for suffix, draft in {".json": self.folder / "metadata", **drafts}.items():
            publish(draft, dataset_file(prefix, suffix))

    def _write_index(self, path: Path) -> None:
        _, sequences, documents = (size // 4 for size in self.sync())
        code = next(code for code, name in DTYPES.items() if name == self.dtype.name)
        with path.open("wb") as index:
            index.write(MEGATRON_HEADER.pack(MAGIC, 1, code, sequences, documents + 1))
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


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("uint16" if tokenizer.vocab_size < 65500 else "int32")  # Megatron's threshold


def describe_dataset(tokenizer: Tokenizer) -> dict[str, Any]:
    """What PREFIX.json says of the tokenizer."""
    identity = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint, "vocab_size": tokenizer.vocab_size}
    return {"tokenizer": identity}


def draft_folder(prefix: Path) -> tempfile.TemporaryDirectory[str]:
    """A hidden folder on the same disk as the dataset, so that publishing is a rename."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", suffix=".partial", dir=prefix.parent)


def write_dataset(prefix: Path, documents: Iterable[Sequence[Sequence[int]]], tokenizer: Tokenizer) -> None:
    """Write documents, each a list of sentences' ids, replacing any dataset at `prefix`."""
    with draft_folder(prefix) as folder, DatasetWriter(Path(folder), token_dtype(tokenizer)) as writer:
        for sentences in documents:
            tokens = np.fromiter(chain.from_iterable(sentences), writer.dtype)
            writer.append(Block(tokens, np.array([len(ids) for ids in sentences]), np.array([len(sentences)])))
        writer.publish(prefix, describe_dataset(tokenizer))
