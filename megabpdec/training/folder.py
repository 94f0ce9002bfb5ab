"""Making a run's folder this job's alone, and checking that every rank sees it."""

import fcntl
import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from megabpdec.checkpoint.history import History
from megabpdec.errors import UserError
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

LOCK = ".lock"
SECONDS_TO_APPEAR = 60  # network disks show a new file late
SECONDS_FOR_A_LEASE = 180  # and keep a crashed machine's lock until its lease runs out


def holds_a_run(folder: Path) -> bool:
    return (folder / LOCK).exists() or bool(History(folder).steps())


@contextmanager
def claim_folder(folder: Path, world: World, is_new: bool = False) -> Iterator[None]:
    """The system drops the lock when its process ends, so a dead job never blocks the next."""
    lock = None
    with world.together():
        probe = folder / f".probe-{world.exchange(uuid.uuid4().hex)[0]}"
        if world.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / LOCK).open("a")
            _take(lock, folder)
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


def _take(lock: TextIO, folder: Path) -> None:
    """A batch job waits a while, since nobody is there to run it again."""
    deadline = time.monotonic() + SECONDS_FOR_A_LEASE * ("SLURM_JOB_ID" in os.environ)
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                advice = "Wait for it, or choose another run.dir."
                raise UserError(f"Another job is training in {folder}. {advice}") from None
        except OSError as error:
            return log.warning("This disk has no locks (%s), so take care that only one job uses %s.", error, folder)
        time.sleep(0.5)


def _wait_for(probe: Path, world: World) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(f"Rank {world.rank} can't see {probe.parent}. Put run.dir on a disk that all nodes share.")
        time.sleep(0.5)
