"""One job at a time in a folder. The system drops a lock when its process ends, so a dead job never blocks the next."""

import fcntl
import logging
import time
from pathlib import Path
from typing import TextIO

from megabpdec.errors import UserError

log = logging.getLogger(__name__)


def take_lock(path: Path, if_busy: str, seconds: float = 0) -> TextIO:
    """It is held until the result is closed."""
    lock, deadline = path.open("a"), time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() >= deadline:
                lock.close()
                raise UserError(if_busy) from None
        except OSError as error:
            log.warning("This disk has no locks (%s), so take care that only one job uses %s.", error, path.parent)
            return lock
        time.sleep(0.5)
