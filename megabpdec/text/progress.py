"""Progress through the input: a bar in a terminal, plain lines in a log."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from megabpdec.progress import Pace

MB = 1e6


class InputProgress:
    def __init__(self, label: str, total: int | None, visible: bool = True) -> None:
        """`total` is in bytes, or None when the input is a pipe."""
        has_bar = visible and sys.stderr.isatty()
        self.pace = Pace(f"MB ({label.lower()})", total and total / MB) if visible and not has_bar else None
        columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        self.bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not has_bar)
        self.task = self.bar.add_task(label, total=total)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def update(self, done: int) -> None:
        self.bar.update(self.task, completed=done)
        if self.pace:
            self.pace.note(done / MB)
