"""One job at a time in a folder. A dead job never blocks the next for long."""

import fcntl
import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from filelock import LeaseCompromise, SoftFileLease, Timeout

from megabpdec.errors import UserError

log = logging.getLogger(__name__)

LEASE_SECONDS = 20  # every release must use the same, or the library refuses to compare their leases


def take_lock(path: Path, if_busy: str, seconds: float = 0) -> ExitStack:
    """It is held until the result is closed.

    The system's lock answers at once, but some disks have none, and Lustre's `localflock` and NFS's `nolock` keep it
    to one machine without saying so. So the holder also renews a lease, in a file beside it.
    """
    with ExitStack() as held:
        _flock(held.enter_context(path.open("a")), if_busy, seconds)
        lease = SoftFileLease(
            f"{path}.lease",
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / 10,
            on_compromise=_quit,
            thread_local=False,
        )
        try:
            held.enter_context(lease.acquire(timeout=1.1 * LEASE_SECONDS, poll_interval=0.2))
        except Timeout:
            raise UserError(if_busy) from None
        return held.pop_all()


def _flock(file: TextIO, if_busy: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise UserError(if_busy) from None
        except OSError:  # this disk has no locks, which leaves the lease
            return None
        time.sleep(0.5)


def _quit(lost: LeaseCompromise) -> None:
    """From the lease's thread, and at once: whatever this job wrote next would be in the other's way."""
    if lost.reason == "owner-changed":
        log.error(
            "Another job took over %s while this one was suspended, so this one ends.", Path(lost.lock_file).parent
        )
        os._exit(1)
