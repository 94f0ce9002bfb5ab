"""Where a command's messages go: standard error, and later a run's log file too."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
