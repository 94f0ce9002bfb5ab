"""The hash of all of a dataset's file, at the least cost. docs/formats.md defines it."""

import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from megabpdec.cores import available_cores
from megabpdec.data.cache import cached
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

BLOCK = 1 << 22  # bytes. Blocks are hashed apart, so that all cores can help
SPAN = 1 << 34  # bytes whose blocks' hashes are cached together, so that an interrupted job keeps its progress
ALWAYS_HASH_BELOW = 1 << 21  # bytes; this takes no longer than a look in the cache
MAX_THREADS = 16


class DatasetFile(NamedTuple):
    """A file as it was when it was opened."""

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
        return {"size": self.size, "mtime_ns": self.mtime_ns, "hash": _combined([self._hash_blocks(range(self.size))])}

    def hash(self, entry: dict[str, Any] | None, cache: str | None) -> str:
        """An entry is believed only of the file that it was written for, which a copy of it may not be."""
        if self.size < ALWAYS_HASH_BELOW:
            return str(self.describe()["hash"])
        if entry and (entry["size"], entry["mtime_ns"]) == (self.size, self.mtime_ns):
            return str(entry["hash"])
        # Not the device and inode, which differ between the nodes that share a disk.
        key = self._replace(path=self.path.resolve())
        spans = [range(start, min(start + SPAN, self.size)) for start in range(0, self.size, SPAN)]
        return _combined([cached(cache, "hash", (*key, span), partial(self._hash_aloud, span)) for span in spans])

    def _hash_aloud(self, span: range) -> np.ndarray:
        log.info(f"Hashing {self.path}, once: {span.start / 1e6:,.0f} of {self.size / 1e6:,.0f} MB done.")
        return self._hash_blocks(span)

    def _hash_blocks(self, span: range) -> np.ndarray:
        with self.path.open("rb") as file, ThreadPoolExecutor(min(len(available_cores()), MAX_THREADS)) as pool:

            def hash_block(start: int) -> bytes:
                return hashlib.sha256(os.pread(file.fileno(), BLOCK, start)).digest()

            hashes = b"".join((pool.map if len(span) > BLOCK else map)(hash_block, span[::BLOCK]))
        if (now := self.at(self.path)).size != self.size or now.mtime_ns != self.mtime_ns:
            raise UserError(f"{self.path} changed while it was being read. Wait until it is complete.")
        return np.frombuffer(hashes, np.uint8)


def _combined(block_hashes: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(hashes.tobytes() for hashes in block_hashes)).hexdigest()
