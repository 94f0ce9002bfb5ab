"""Starts, waits for and stops child processes: benchmark workers, the parts of gpu-check and a study's stages."""

import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self


class ChildProcess:
    """Runs a picklable function in a new process, which may start children itself. Leaving a `with` block kills it."""

    def __init__(
        self,
        function: Callable[[], object],
        env: Mapping[str, str] | None = None,
        log_file: Path | None = None,
        preload: Sequence[str] | None = None,
        new_group: bool = False,
    ) -> None:
        """`env` is added to the child's environment, and its output and errors are appended to `log_file`.

        With `preload`, even if empty, the child is forked from a server that has imported those modules once.
        With `new_group`, `kill` also kills the child's descendants, and the terminal's Ctrl-C doesn't reach them.
        """
        self._log_file, self._new_group = log_file, new_group
        if log_file:
            log_file.touch()
            self._log_start = log_file.stat().st_size
        context: Any = multiprocessing.get_context("spawn" if preload is None else "forkserver")
        if preload is not None:
            context.set_forkserver_preload(list(preload))
        self._process = context.Process(target=_main, args=(function, env or {}, log_file, preload or (), new_group))
        self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def wait(self, timeout: float = math.inf) -> int | None:
        """Returns the exit code, or None if the process is still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._process.exitcode is None and time.monotonic() < deadline:
            self._process.join(0.1)  # briefly, since `join` watches a pipe that a grandchild may keep open
        return self._process.exitcode

    def kill(self) -> None:
        if self._process.is_alive():
            self._process.kill()
            if self._new_group:
                with suppress(ProcessLookupError):  # the child had not made its group yet
                    os.killpg(self._process.pid, signal.SIGKILL)
        self.wait()

    def read_log(self) -> str:
        """What this process has written to its log file."""
        assert self._log_file
        return self._log_file.read_bytes()[self._log_start :].decode(errors="replace")


def wait_for_any(children: Sequence[ChildProcess], timeout: float) -> list[ChildProcess]:
    """Waits until a child has ended, for at most `timeout` seconds. Returns those that have."""
    ended = wait([child._process.sentinel for child in children], timeout)
    return [child for child in children if child._process.sentinel in ended]


def terminate_all(children: Sequence[ChildProcess]) -> None:
    """Sends SIGTERM to all, and then waits without a limit, since training saves a checkpoint before it exits."""
    for child in children:
        child._process.terminate()
    for child in children:
        child.wait()


def exec_python(*arguments: str) -> None:
    """A function for `ChildProcess` that replaces the child by the command `python ARGUMENTS`."""
    os.execv(sys.executable, [sys.executable, *arguments])


def _main(
    target: Callable[[], object], env: Mapping[str, str], log_file: Path | None, preload: Sequence[str], new_group: bool
) -> None:
    if new_group:
        os.setpgid(0, 0)
    os.environ.update(env)
    if log_file:
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    for module in preload:  # the fork server ignores a name that it can't import
        import_module(module)
    target()
