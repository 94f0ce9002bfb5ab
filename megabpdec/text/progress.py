"""Progress through the input: a bar in a terminal, plain lines in a log."""

import logging
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class InputProgress:
    def __init__(self, label: str, total: int | None, visible: bool = True) -> None:
        """`total` is in bytes, or None when the input is a pipe."""
        self.label, self.total = label, total
        self.prints_lines = visible and not sys.stderr.isatty()
        self.last_line = time.monotonic()
        columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        self.bar = Progress(
            *columns, console=Console(stderr=True), transient=True, disable=self.prints_lines or not visible
        )
        self.task = self.bar.add_task(label, total=total)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def update(self, done: int) -> None:
        self.bar.update(self.task, completed=done)
        if self.prints_lines and time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            share = f" of {self.total / 1e6:,.0f} MB ({min(done / self.total, 1):.0%})" if self.total else " MB"
            left = self.bar.tasks[0].time_remaining
            log.info(f"{self.label}: {done / 1e6:,.0f}{share}" + (f", {left / 60:,.1f} min left" if left else ""))
