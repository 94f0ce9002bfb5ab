"""The stamp on each JSON file that a later release must be able to read. docs/formats.md lists them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.files import atomic, read_json, write_json


class Format(NamedTuple):
    kind: str
    version: int
    migrations: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = ()  # from version 1 to 2, from 2 to 3, ...

    @property
    def name(self) -> str:
        return f"megabpdec-{self.kind}"

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        with atomic(path) as draft:
            write_json(draft, self.stamp(content))

    def read(self, path: Path) -> dict[str, Any]:
        """Without the stamp, and as the current version has it."""
        content = read_json(path)
        if content.pop("format", None) != self.name:
            raise UserError(f"{path} is not a {self.name} file. Restore it, or remove it.")
        if (version := content.pop("version", None)) not in range(1, self.version + 1):
            raise UserError(f"{path} has format version {version}. Upgrade megabpdec to read it.")
        for migrate in self.migrations[int(version) - 1 :]:
            content = migrate(content)
        return content
