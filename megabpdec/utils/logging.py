"""Where a command's messages go: standard error, and later a run's log file too.

How far a long job has come, as a plain line in the log now and then.

Tables that read well both in a terminal and in a document.
"""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


ROOT = logging.getLogger("megabpdec")
TIME = "%Y-%m-%d %H:%M:%S"


class _Screen(logging.Handler):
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


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever can't do without it."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def log_to_screen(enabled: bool = True) -> None:
    ROOT.handlers = [_Screen() if enabled else logging.NullHandler()]
    ROOT.setLevel(logging.INFO)
    ROOT.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """The file also gets the warnings that were shown before it could be opened."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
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
    """To a log file that exists, whether or not it is still open."""
    if path.exists():
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime(TIME)} ERROR {message}\n")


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


def table_lines(head: Sequence[str], body: Iterable[Sequence[object]]) -> Iterator[str]:
    rows = [list(map(str, row)) for row in body]
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for line in (head, ["-" * width for width in widths], *rows):
        yield "| " + " | ".join(map(str.ljust, line, widths)) + " |"


def in_units(value: float) -> str:
    """Three digits and an SI prefix, such as 5.12M."""
    for prefix in ("", *"kMGTPEZ"):  # noqa: B007
        if abs(value) < 999.5:
            break
        value /= 1000
    return f"{value:.3g}{prefix}"


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    width = max(map(len, facts))
    for name, value in facts.items():
        yield f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}"
