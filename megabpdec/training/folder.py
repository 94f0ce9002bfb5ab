"""Making a run's folder this job's alone, and checking that every rank sees it."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megabpdec.checkpoint.format import RECORD
from megabpdec.checkpoint.history import History
from megabpdec.errors import UserError
from megabpdec.locks import take_lock
from megabpdec.parallel.world import World
from megabpdec.training.status import CONFIG, LOG, STATUS

LOCK = ".lock"
BESIDE_A_RUN = (".yaml", ".yml", ".sh", ".sbatch", ".slurm", ".log", ".out", ".err")
SECONDS_TO_APPEAR = 60  # network disks show a new file late
SECONDS_FOR_A_LEASE = 180  # and keep a crashed machine's lock until its lease runs out


def holds_a_run(folder: Path) -> bool:
    """By what only we write. Other trainers have `checkpoints` and `status.json` too."""
    history = History(folder)
    stamped = [folder / STATUS, *(history.path(step) / RECORD for step in history.steps())]
    return any(path.is_file() and b'"megabpdec-' in _opening(path) for path in stamped)


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)


def require_unused(folder: Path) -> None:
    """For a new run. What a user or a scheduler puts there to start one may stay, since we never write to it."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"run.dir={folder} is a file. Choose a new or empty folder.")
    for path in sorted(folder.glob("[!.]*")):
        is_harmless = path.suffix in BESIDE_A_RUN and path.name not in (CONFIG, LOG) and path.is_file()
        is_empty = path.name == "lost+found" or not (any(path.iterdir()) if path.is_dir() else path.lstat().st_size)
        if not is_harmless and not is_empty and not holds_a_run(folder):  # which another job may just have begun
            raise UserError(f"run.dir={folder} holds {path.name}, and isn't a run's folder. Choose a new or empty one.")


@contextmanager
def claim_folder(folder: Path, world: World, is_new: bool = False) -> Iterator[None]:
    lock, busy = None, f"Another job is training in {folder}. Wait for it, or choose another run.dir."
    with world.together():
        probe = folder / f".probe-{world.exchange(uuid.uuid4().hex)[0]}"
        if world.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            # A batch job waits a while, since nobody is there to run it again.
            lock = take_lock(folder / LOCK, busy, SECONDS_FOR_A_LEASE * ("SLURM_JOB_ID" in os.environ))
            if is_new and History(folder).steps():
                raise UserError(
                    f"Another job trained in {folder} while this one started. Run this one again to resume."
                )
            probe.touch()
    try:
        with world.together():
            _wait_for(probe, world)
    finally:
        if world.is_main:
            probe.unlink()
    try:
        yield
    finally:
        if lock:
            lock.close()


def _wait_for(probe: Path, world: World) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(f"Rank {world.rank} can't see {probe.parent}. Put run.dir on a disk that all nodes share.")
        time.sleep(0.5)
