"""Arrays that are slow to compute from a dataset, kept in a folder that may be deleted at any time."""

import fcntl
import hashlib
import io
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from megabpdec import _native
from megabpdec.files import atomic, cache_folder

log = logging.getLogger(__name__)

NPY_HEADER = 128  # bytes, for an array of few dimensions


def map_file(path: Path) -> np.ndarray:
    """Its bytes. Unlike `np.memmap`, this keeps no file open, so shards don't count against `ulimit -n`."""
    with path.open("rb") as file:
        return _native.map_file(file.fileno(), file.seek(0, io.SEEK_END))


def cached(folder: str | None, kind: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`folder` is data.cache, and the repr of `key` holds all that decides the result."""
    path = Path(folder or cache_folder()).expanduser() / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
    result, lock = path.with_suffix(".npy"), path.with_suffix(".lock")
    with suppress(OSError, ValueError):
        return _load(result)
    with ExitStack() as held:
        # The lock only spares ranks the same work. Without it they all write the same bytes, each in one step.
        with suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(lock.open("a"))
            held.callback(lock.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(OSError, ValueError):
            return _load(result)
        array = compute()
        try:
            with atomic(result) as draft, draft.open("wb") as output:
                np.save(output, array)
        except OSError as error:
            log.warning("Can't write to %s (%s). Set data.cache to a writable folder.", path.parent, error.strerror)
            return array
    return _load(result)


def _load(path: Path) -> np.ndarray:
    raw = map_file(path)
    header = io.BytesIO(raw[:NPY_HEADER].tobytes())
    np.lib.format.read_magic(header)
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return raw[header.tell() :].view(dtype).reshape(shape)
