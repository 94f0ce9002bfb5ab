"""How far a long job has come, as a plain line in the log now and then."""

import logging
import time

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class Pace:
    def __init__(self, unit: str, total: float | None) -> None:
        self.unit, self.total = unit, total
        self.last_line = time.monotonic()
        self.first: tuple[float, float] | None = None  # when, and how far: a job that resumes doesn't start from 0

    def note(self, done: float, detail: str = "") -> None:
        now = time.monotonic()
        began, done_then = self.first = self.first or (now, done)
        if now - self.last_line < SECONDS_BETWEEN_LINES:
            return
        self.last_line = now
        line = f"{done:,.0f}{f' of {self.total:,.0f}' if self.total else ''} {self.unit}{detail}"
        if self.total and done_then < done < self.total:
            line += f", {(now - began) / (done - done_then) * (self.total - done) / 60:,.1f} min left"
        log.info("%s", line)
