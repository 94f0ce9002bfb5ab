"""The stamp on each JSON file that a later release must be able to read. docs/formats.md lists them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.files import atomic, read_json, write_json


class Format(NamedTuple):
    kind: str
    version: int

    @property
    def name(self) -> str:
        return f"megabpdec-{self.kind}"

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        with atomic(path) as draft:
            write_json(draft, self.stamp(content))

    def read(self, path: Path) -> dict[str, Any]:
        """Without the stamp."""
        content = read_json(path)
        if content.pop("format", None) != self.name:
            raise UserError(f"{path} is not a {self.name} file. Restore it, or remove it.")
        if (version := content.pop("version", None)) != self.version:
            raise UserError(f"{path} has format version {version}. Upgrade megabpdec to read it.")
        return content
