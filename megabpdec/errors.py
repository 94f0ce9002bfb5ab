"""The error that users are shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0]


def one_line(error: Exception) -> str:
    """Another library's whole error on one line, without PyTorch's C++ stack. NCCL puts its cause last."""
    return " ".join(str(error).partition("\nException raised from ")[0].split()) or type(error).__name__


def with_original(explanation: str, error: Exception) -> str:
    """Our explanation of an error, then the error's own text, since the explanation is only a guess."""
    return f"{explanation} The original error: {one_line(error)}"
