"""Making a run's folder this job's alone, and checking that every rank sees it."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megabpdec.checkpoint.history import History
from megabpdec.errors import UserError
from megabpdec.locks import take_lock
from megabpdec.parallel.world import World

LOCK = ".lock"
SECONDS_TO_APPEAR = 60  # network disks show a new file late
SECONDS_FOR_A_LEASE = 180  # and keep a crashed machine's lock until its lease runs out


def holds_a_run(folder: Path) -> bool:
    return (folder / LOCK).exists() or bool(History(folder).steps())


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
