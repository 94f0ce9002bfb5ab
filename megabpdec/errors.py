"""The error that users are shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""


def first_line(error: Exception) -> str:
    """Of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0]
