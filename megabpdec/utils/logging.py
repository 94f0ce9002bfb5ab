"""What a person sees: log messages, progress bars and tables. Messages and bars go to standard error."""

import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

ROOT = logging.getLogger("megabpdec")
TIME = "%Y-%m-%d %H:%M:%S"
SECONDS_BETWEEN_LINES = 10  # of progress, in a log


class _ScreenHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            if message in self.warnings:
                return
            self.warnings[message] = record
            message = f"warning: {message}"
        if not getattr(record, "is_on_screen", False):
            with suppress(OSError):  # a dead launcher takes the screen with it, and the run must still save
                print(message, file=sys.stderr, flush=True)  # looked up each time: a progress bar replaces it


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a full disk here. The next checkpoint or metrics write reports it, once."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def log_to_screen(enabled: bool = True) -> None:
    ROOT.handlers = [_ScreenHandler() if enabled else logging.NullHandler()]
    ROOT.setLevel(logging.INFO)
    ROOT.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also log to `path`, beginning with the warnings that were shown before the file could be opened."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", TIME))
    for screen in ROOT.handlers:
        for record in getattr(screen, "warnings", {}).values():
            handler.handle(record)
    ROOT.addHandler(handler)
    try:
        yield
    finally:
        ROOT.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def append_error(path: Path, message: str) -> None:
    """Add an error to a log file if the file exists, whether or not it is still open."""
    if path.exists():
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime(TIME)} ERROR {message}\n")


class ProgressBar:
    """A bar in a terminal. The same line is logged now and then, for log files and batch jobs."""

    def __init__(self, label: str, total: float | None, unit: str, done: float = 0, visible: bool = True) -> None:
        """`done` is where a resumed job starts. `total` is None if it isn't known."""
        from rich.console import Console  # here, so that --help needn't import it
        from rich.progress import BarColumn, Progress, TextColumn

        self._label, self._unit, self._visible = label, unit, visible
        console, line = Console(stderr=True), TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(), line, console=console, transient=True)
        self._bar.disable = not (visible and console.is_terminal)
        self._bar.speed_estimate_period = math.inf  # rich then averages the last 1,000 updates, however slow they are
        self._task = self._bar.add_task(label, total=total, completed=int(done))
        self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, detail: str = "", log_now: bool = False) -> None:
        self._bar.update(self._task, completed=done)
        task = self._bar.tasks[0]
        count = f"{done:,.0f} of {task.total:,.0f}" if task.total else f"{done:,.0f}"
        left = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        line = ", ".join(filter(None, [f"{self._label}: {count} {self._unit}", detail, left]))
        self._bar.update(self._task, description=line)
        if self._visible and (log_now or time.monotonic() >= self._next_line):
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            ROOT.info("%s", line, extra={"is_on_screen": not self._bar.disable})


def table_lines(head: Sequence[str], body: Iterable[Sequence[object]]) -> list[str]:
    """A Markdown table, padded so that it also reads in a terminal."""
    from tabulate import tabulate  # here, so that --help needn't import it

    rows = [list(map(str, row)) for row in body]
    return tabulate(rows, head, tablefmt="github", disable_numparse=True).splitlines()


def list_some(names: Iterable[object], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = list(map(str, names))
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def in_units(value: float) -> str:
    """Three digits and an SI prefix, such as 5.12M."""
    for prefix in ("", *"kMGTPEZ"):  # noqa: B007
        if abs(value) < 999.5:
            break
        value /= 1000
    return f"{value:.3g}{prefix}"


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    """One line for each name and value, with the values aligned."""
    width = max(map(len, facts))
    for name, value in facts.items():
        yield f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}"
