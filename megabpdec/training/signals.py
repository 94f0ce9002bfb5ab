"""Stopping early: on a signal, when the launcher dies, or at a time limit. Nothing here is slow to import."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

import psutil

log = logging.getLogger(__name__)

Flags = dict[str, bool]

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# These leave their ranks running when they are killed. srun and mpirun take the ranks with them.
LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"}
LAUNCHERS |= {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
ECHO_SECONDS = 1  # a wrapper may pass on a Ctrl-C that the terminal has already delivered
STOP_REASONS = {
    "signal": "on a signal. Run the same command to resume",
    "launcher": "since the launcher is gone. Run the same command to resume",
    "stop_minutes": "as run.stop_minutes asks. Run the same command to resume",
    "stop_step": "as run.stop_step asks",
}


class StopSignals:
    """The requests to stop that this rank has received. Between steps, the ranks all-reduce them and act together."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._is_signalled = False
        self._interrupted: float | None = None
        self._launchers = [process for process in psutil.Process().parents() if _is_launcher(process)]

    def poll(self, minutes: float | None = None) -> Flags:
        return {
            "signal": self._is_signalled,
            "launcher": not all(map(_is_alive, self._launchers)),
            "stop_minutes": minutes is not None and time.monotonic() - self._began > 60 * minutes,
        }

    def on_signal(self, number: int, frame: Any) -> None:
        self._is_signalled = True
        if number != signal.SIGINT:
            return
        if self._interrupted is None:
            self._interrupted = time.monotonic()
            with suppress(RuntimeError):  # the signal may have cut into another message
                log.info("Stopping after this step. Press Ctrl-C again to quit without saving.")
        elif time.monotonic() - self._interrupted > ECHO_SECONDS:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def stop_reason(flags: Flags) -> str | None:
    return next((reason for reason in STOP_REASONS if flags.get(reason)), None)


@contextmanager
def listen() -> Iterator[StopSignals]:
    """Installs the signal handlers. Afterwards signals are ignored, so that a late one can't spoil a clean exit."""
    # Launchers signal a rank's children too. That would kill PyTorch's pool of compilers, and the step with it.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    signals = StopSignals()
    for number in SIGNALS:
        signal.signal(number, signals.on_signal)
        signal.siginterrupt(number, False)  # not every library retries an interrupted system call
    try:
        yield signals
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _is_launcher(process: psutil.Process) -> bool:
    """Goes by the script or module that Python runs. A shell doesn't count: under `nohup` a job should outlive it."""
    try:
        program, *arguments = [word for word in process.cmdline() if not word.startswith("-")] or [""]
    except psutil.Error:
        return False
    return PurePath(program).name.startswith("python") and bool(arguments) and PurePath(arguments[0]).name in LAUNCHERS


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
