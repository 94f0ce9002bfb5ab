"""The errors that users are shown without a traceback, and how all the ranks of a job fail together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""


class SharedError(UserError):
    """A user's mistake that every rank knows of, so that only one rank needs to print it."""


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Starts the message of any `UserError` with "In <subject>:"."""
    try:
        yield
    except UserError as error:
        raise UserError(f"In {subject}: {error}") from None


def raise_shared_error(gathered: Iterable[object]) -> None:
    """Given a value from each rank, raise the first that is a `SharedError`."""
    for value in gathered:
        if isinstance(value, SharedError):
            raise value from None


@contextmanager
def sync_errors(all_gather_object: Callable[[Any], list[Any]]) -> Iterator[None]:
    """If the block meets a user's mistake on any rank, every rank raises it as a `SharedError`."""
    failure = None
    try:
        yield
    except SharedError:
        raise
    except (UserError, OSError) as error:
        failure = SharedError(str(error))
    raise_shared_error(all_gather_object(failure))


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0]


def one_line(error: Exception) -> str:
    """Another library's whole error on one line, without PyTorch's C++ stack. NCCL puts its cause last."""
    return " ".join(str(error).partition("\nException raised from ")[0].split()) or type(error).__name__


def with_original(explanation: str, error: Exception) -> str:
    """Our explanation of an error, then the error's own text, since the explanation is only a guess."""
    return f"{explanation} The original error: {one_line(error)}"
