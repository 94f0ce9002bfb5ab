"""Running a generator in a fresh process, which shares no allocator, compiler cache or crash with this one."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from megabpdec.bench.results import CheckFailed, failure, require
from megabpdec.utils.logging import log_to_screen

SECONDS_TO_EXIT = 5


class Apart:
    """It runs to its first value at once, and on to each later one when asked."""

    def __init__(self, generate: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, generate, arguments))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()

    def receive(self, seconds: float | None = None) -> Any:
        require(self._pipe.poll(seconds), f"its process gave no answer in {seconds} seconds")
        try:
            value, cause = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(SECONDS_TO_EXIT)
            raise CheckFailed(f"its process ended with the status {self._process.exitcode}") from None
        require(cause is None, cause)
        return value

    def advance(self) -> Any:
        with suppress(ConnectionError):  # `receive` says how it ended
            self._pipe.send(None)
        return self.receive()


def _serve(pipe: Connection, generate: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # standard output is kept for the report
    log_to_screen()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # it is no longer wanted
        for answer in _answers(generate, arguments):
            pipe.send(answer)
            pipe.recv()


def _answers(generate: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> Iterator[tuple[Any, str | None]]:
    try:
        yield from ((value, None) for value in generate(*arguments))
    except Exception as error:
        yield None, failure(error)["cause"]
