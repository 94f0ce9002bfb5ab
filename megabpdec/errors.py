"""The error that users are shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""
