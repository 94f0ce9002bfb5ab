"""A page is passed around, so it shows no path of the user's, and no user name."""

import getpass
import re
from collections import Counter
from contextlib import suppress
from pathlib import PurePosixPath

# From where an absolute path, or one that leaves the working folder, begins. It may hold spaces, so it takes the rest.
PATH = re.compile(r"""(?:^|(?<=[\s:=,'"(\[{/]))(?:~[^/\s]*|\.\.)?/.*""", re.DOTALL)
HOME = re.compile(r"(?:^|/)(?:home|Users)/([^/]+)")


class Redactor:
    """Keeps only a path's last name. Texts that differ still do, by a number."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._users: set[str] = set()
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._users.add(getpass.getuser())

    def __call__(self, text: str) -> str:
        """For a setting's value or a metric's name, which may hold a path."""
        short = PATH.sub(lambda path: f"…/{PurePosixPath(path[0]).name}", text)
        short = self._without_users(short, text) if "/" in text else text
        return text if short == text else self._distinct(text, short)

    def name(self, key: str, name: str) -> str:
        """For the folder whose path is `key`."""
        return self._distinct(f"folder {key}", self._without_users(name, key))

    def _without_users(self, short: str, whole: str) -> str:
        users = self._users | set(HOME.findall(whole))
        return "/".join("…" if part in users else part for part in short.split("/"))

    def _distinct(self, key: str, short: str) -> str:
        if key not in self._shown:
            self._uses[short] += 1
            self._shown[key] = short if self._uses[short] == 1 else f"{short} ({self._uses[short]})"
        return self._shown[key]
