"""The error that users are shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""


def first_line(error: Exception) -> str:
    """Of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0]


def one_line(error: Exception) -> str:
    """All of another library's message, less PyTorch's C++ stack. NCCL gives its cause on the last line."""
    return " ".join(str(error).partition("\nException raised from ")[0].split()) or type(error).__name__


def with_original(explanation: str, error: Exception) -> str:
    """An explanation is a guess from the error's text, so the text goes with it."""
    return f"{explanation} The original error: {one_line(error)}"
