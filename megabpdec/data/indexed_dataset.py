"""`IndexedDataset`: Megatron's and fairseq's .bin/.idx datasets, read by memory map.

Below the reader are the content hash that identifies a dataset, and the cache for slow results (`data.cache`).
docs/formats.md defines the layout and the hash.
"""

import fcntl
import hashlib
import io
import logging
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from megabpdec import _native
from megabpdec.errors import UserError
from megabpdec.utils.files import VersionedJson, atomic, cache_folder
from megabpdec.utils.resources import available_cores

log = logging.getLogger(__name__)

MAGIC = b"MMIDIDX\0\0"
COMMON_HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype code, sequences
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # then documents + 1
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
METADATA = VersionedJson("dataset", 2, (lambda content: content | {"files": {}},))

HASH_BLOCK = 1 << 22  # bytes. Blocks are hashed separately, so that all cores can help
HASH_SPAN = 1 << 34  # bytes whose blocks' hashes are cached together, so that an interrupted job keeps its progress
ALWAYS_HASH_BELOW = 1 << 21  # bytes; this takes no longer than a look in the cache
MAX_THREADS = 16
NPY_HEADER = 128  # bytes, for an array of few dimensions


@dataclass(frozen=True)
class IndexedDataset:
    prefix: Path
    tokens: np.ndarray  # every id, back to back
    lengths: np.ndarray  # of each sequence, in tokens
    pointers: np.ndarray  # where each sequence starts, in bytes
    boundaries: np.ndarray  # the first sequence of each document, then the number of sequences
    files: tuple["DatasetFile", "DatasetFile"]  # the .bin and the .idx
    unchecked_metadata: dict[str, Any]  # PREFIX.json; empty for another tool's dataset
    cache: str | None

    @property
    def documents(self) -> int:
        return len(self.boundaries) - 1

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """PREFIX.json, which must have been written for these files."""
        if self.unchecked_metadata and not self.matches_metadata:
            raise UserError(
                f"{self.prefix}.json was written for other .bin and .idx files than those beside it. Copy all three "
                "again. If you replaced those two on purpose, remove the .json and set data.tokenizer."
            )
        return self.unchecked_metadata

    @property
    def matches_metadata(self) -> bool:
        """Whether PREFIX.json was written for these files. Version 1 has no hashes, so only counts are compared."""
        sizes = {"documents": self.documents, "sequences": len(self.lengths), "tokens": len(self.tokens)}
        if not self.unchecked_metadata or not sizes.items() <= self.unchecked_metadata.get("counts", sizes).items():
            return False
        entries = self.unchecked_metadata["files"]
        return not entries or self._hashes == [entries[file.path.suffix]["hash"] for file in self.files]

    @property
    def fingerprint(self) -> str:
        """A hash of all the content, which stays the same when the files are copied."""
        return hashlib.sha256("".join(self._hashes).encode()).hexdigest()[:32]

    @cached_property
    def _hashes(self) -> list[str]:
        entries = self.unchecked_metadata.get("files", {})
        return [file.hash(entries.get(file.path.suffix), self.cache) for file in self.files]

    @cached_property
    def sampled_fingerprint(self) -> str:
        """The fingerprint in version 1 of checkpoints and studies, which hashed only parts of the content."""
        digest = hashlib.sha256()
        for array in (self.tokens, self.lengths, self.boundaries):
            digest.update(struct.pack("<Q", len(array)) + spread_subset(array).tobytes())
        return digest.hexdigest()[:16]


def dataset_file(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")  # not with_suffix: prefixes may hold dots


def dataset_prefix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in (".bin", ".idx") and path.is_file() else path


def is_empty_shard(prefix: Path) -> bool:
    """Whether this is a shard with no text, as happens when a small corpus is cut into many."""
    token_file = dataset_file(prefix, ".bin")
    if not token_file.is_file() or token_file.stat().st_size:
        return False
    return bool(read_metadata(prefix).get("counts", {}).get("tokens") == 0)


def open_dataset(name: str | Path, cache: str | None = None) -> IndexedDataset:
    """Open PREFIX, or the dataset that PREFIX.bin or PREFIX.idx belongs to. `cache` is data.cache."""
    prefix = dataset_prefix(Path(name))
    index_file, token_file = dataset_file(prefix, ".idx"), dataset_file(prefix, ".bin")
    for path in (index_file, token_file):
        if not path.is_file():
            raise UserError(f"{path} doesn't exist. Give the PREFIX that `megabpdec preprocess --output` wrote.")

    files = DatasetFile.at(token_file.absolute()), DatasetFile.at(index_file.absolute())
    dtype, lengths, pointers, boundaries = _read_index(index_file)
    expected = int(pointers[-1]) + int(lengths[-1]) * dtype.itemsize
    size = token_file.stat().st_size
    if size != expected:
        raise _damaged(token_file, f"it has {size:,} bytes where its index needs {expected:,}")
    if expected == 0:
        raise UserError(f"The dataset {prefix} holds no tokens.")
    tokens = map_file(token_file).view(dtype)
    return IndexedDataset(prefix.absolute(), tokens, lengths, pointers, boundaries, files, read_metadata(prefix), cache)


def _read_index(path: Path) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    size = path.stat().st_size
    if size < MEGATRON_HEADER.size:
        raise _damaged(path, f"its {size} bytes don't hold a header")
    raw = map_file(path)
    magic, version, code, count, boundary_count = MEGATRON_HEADER.unpack_from(raw.data)
    if magic != MAGIC or version != 1:
        raise UserError(f"{path} is not a version 1 MMIDIDX index. Make the dataset with `megabpdec preprocess`.")
    if code not in DTYPES:
        raise UserError(f"{path} has dtype code {code}, which is not an integer type, so it holds no token ids.")
    if count == 0:
        raise UserError(f"{path} lists no sequences.")

    is_fairseq = size == COMMON_HEADER.size + 12 * count
    start = COMMON_HEADER.size if is_fairseq else MEGATRON_HEADER.size
    expected = start + 12 * count + (0 if is_fairseq else 8 * boundary_count)
    if size not in (expected, expected + count):  # Megatron may append one mode byte per sequence
        raise _damaged(path, f"it has {size:,} bytes where its header needs {expected:,}")
    lengths = np.frombuffer(raw, "<i4", count, start)
    pointers = np.frombuffer(raw, "<i8", count, start + 4 * count)
    if is_fairseq:  # a blank line, stored as one token, ends a document
        boundaries = np.unique(np.concatenate([[0], np.flatnonzero(lengths == 1) + 1, [count]]))
    else:
        boundaries = np.frombuffer(raw, "<i8", boundary_count, start + 12 * count)
    if pointers[0] != 0 or len(boundaries) < 2 or boundaries[0] != 0 or boundaries[-1] != count:
        raise _damaged(path, "its documents don't cover its sequences")
    return np.dtype(DTYPES[code]), lengths, pointers, boundaries


def read_metadata(prefix: Path) -> dict[str, Any]:
    """PREFIX.json, not checked against the .bin and .idx. Empty if the file is missing or isn't ours."""
    path = dataset_file(prefix, ".json")
    try:
        is_ours = path.stat().st_size < 1 << 20 and f'"{METADATA.name}"'.encode() in path.read_bytes()
    except FileNotFoundError:
        return {}
    return METADATA.read(path) if is_ours else {}  # corpus.json may well be the text that corpus.bin was made from


def spread_subset(array: np.ndarray, blocks: int = 64, block: int = 16384) -> np.ndarray:
    """A million entries from all over the array."""
    if len(array) <= blocks * block:
        return array
    starts = [index * (len(array) - block) // (blocks - 1) for index in range(blocks)]
    return np.concatenate([array[start : start + block] for start in starts])


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is truncated or damaged: {cause}. Copy it again, or run `megabpdec preprocess` again.")


class DatasetFile(NamedTuple):
    """A .bin or .idx file, with its size and times when it was opened."""

    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def describe(self) -> dict[str, Any]:
        """The file's entry in PREFIX.json."""
        content_hash = _combine_hashes([self._hash_blocks(range(self.size))])
        return {"size": self.size, "mtime_ns": self.mtime_ns, "hash": content_hash}

    def hash(self, entry: dict[str, Any] | None, cache: str | None) -> str:
        """The content hash. That in PREFIX.json's `entry` is trusted only if the file's size and time still match."""
        if self.size < ALWAYS_HASH_BELOW:
            return str(self.describe()["hash"])
        if entry and (entry["size"], entry["mtime_ns"]) == (self.size, self.mtime_ns):
            return str(entry["hash"])
        # The cache key leaves out the device and inode, which differ between the nodes that share a disk.
        key = self._replace(path=self.path.resolve())
        spans = [range(start, min(start + HASH_SPAN, self.size)) for start in range(0, self.size, HASH_SPAN)]

        def hash_span(span: range) -> np.ndarray:
            log.info(f"Hashing {self.path}, once: {span.start / 1e6:,.0f} of {self.size / 1e6:,.0f} MB done.")
            return self._hash_blocks(span)

        return _combine_hashes([cached(cache, "hash", (*key, span), partial(hash_span, span)) for span in spans])

    def _hash_blocks(self, span: range) -> np.ndarray:
        with self.path.open("rb") as file, ThreadPoolExecutor(min(len(available_cores()), MAX_THREADS)) as pool:

            def hash_block(start: int) -> bytes:
                return hashlib.sha256(os.pread(file.fileno(), HASH_BLOCK, start)).digest()

            hashes = b"".join((pool.map if len(span) > HASH_BLOCK else map)(hash_block, span[::HASH_BLOCK]))
        now = self.at(self.path)
        if now.size != self.size or now.mtime_ns != self.mtime_ns:
            raise UserError(f"{self.path} changed while it was being read. Wait until it is complete.")
        return np.frombuffer(hashes, np.uint8)


def _combine_hashes(block_hashes: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(hashes.tobytes() for hashes in block_hashes)).hexdigest()


def map_file(path: Path) -> np.ndarray:
    """The file's bytes. Unlike `np.memmap`, this keeps no file open, so shards don't count against `ulimit -n`."""
    with path.open("rb") as file:
        return _native.map_file(file.fileno(), file.seek(0, io.SEEK_END))


def cached(folder: str | None, kind: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The result of `compute()`, stored in `folder` (data.cache). The repr of `key` must hold all that decides it."""
    path = Path(folder or cache_folder()).expanduser() / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
    result, lock = path.with_suffix(".npy"), path.with_suffix(".lock")
    with suppress(OSError, ValueError):
        return _map_npy(result)
    with ExitStack() as held:
        # The lock only saves ranks from repeating the work. Without it they all write the same bytes, atomically.
        with suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(lock.open("a"))
            held.callback(lock.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(OSError, ValueError):
            return _map_npy(result)
        array = compute()
        try:
            with atomic(result) as temporary, temporary.open("wb") as output:
                np.save(output, array)
        except OSError as error:
            log.warning("Can't write to %s (%s). Set data.cache to a writable folder.", path.parent, error.strerror)
            return array
    return _map_npy(result)


def _map_npy(path: Path) -> np.ndarray:
    raw = map_file(path)
    header = io.BytesIO(raw[:NPY_HEADER].tobytes())
    np.lib.format.read_magic(header)
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return raw[header.tell() :].view(dtype).reshape(shape)
