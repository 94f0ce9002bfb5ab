"""The hidden folder where a dataset grows, and from which an interrupted job continues."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from megabpdec.files import atomic, read_json, write_json
from megabpdec.locks import take_lock
from megabpdec.text.encode import Tally
from megabpdec.text.writer import Block

log = logging.getLogger(__name__)

BOOKMARK = "bookmark.json"


@dataclass
class Bookmark:
    job: str  # a digest of everything that decides the output
    address: tuple[int, int] = (0, -1)  # of the last chunk written
    sizes: list[int] = field(default_factory=lambda: [0, 0, 0])  # of the writer's files
    tally: Tally = field(default_factory=Tally)

    def save(self, folder: Path) -> None:
        with atomic(folder / BOOKMARK) as path:
            write_json(path, vars(self) | {"tally": self.tally.to_json()})


def load_bookmark(folder: Path, job: str) -> Bookmark:
    """Where this job stopped, or its beginning."""
    if not (folder / BOOKMARK).exists():
        return Bookmark(job)
    saved = read_json(folder / BOOKMARK)
    columns = zip((folder / name for name in Block._fields), saved.get("sizes", []), strict=True)
    if saved.get("job") == job and all(path.exists() and path.stat().st_size >= size for path, size in columns):
        log.info(f"Resuming after {saved['tally']['documents']:,} documents.")
        return Bookmark(job, tuple(saved["address"]), saved["sizes"], Tally.from_json(saved["tally"]))
    log.info("Starting over: the input, tokenizer, options or draft changed since the job was interrupted.")
    (folder / BOOKMARK).unlink()
    return Bookmark(job)


@contextmanager
def claim_draft(prefix: Path) -> Iterator[Path]:
    """This job's own folder. It outlives a failure only if there is something to resume."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another job is writing {prefix}. Wait for it, or give each task its own --shard or --output."
    lock = take_lock(folder / "lock", busy)
    try:
        yield folder
        (folder / BOOKMARK).unlink(missing_ok=True)
    finally:
        lock.close()  # first, because NFS can't remove a folder that holds an open file
        if not (folder / BOOKMARK).exists():
            shutil.rmtree(folder)
