"""YAML, read so that every value is text until the schema gives it a type.

YAML's own guesses are the usual cause of misread settings: `1e-4` becomes a string, `no` a boolean,
`010` eight and `2026-01-02` a date.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from megabpdec.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 8
NULLS = ("", "~", "null", "Null", "NULL")


class _TextLoader(yaml.BaseLoader):
    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self.depth, self.size = 0, 0  # the size counts an alias as all that it stands for
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())
        is_alias, before = self.check_event(yaml.AliasEvent), self.size
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias:
            self.size += self.sizes.get(node, MAX_BYTES + 1)  # a node that holds itself has no size yet
        else:
            self.size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self.sizes[node] = self.size - before
        if is_alias and self.size > MAX_BYTES:
            key = f" in `{index.value}`" if isinstance(index, yaml.ScalarNode) else ""
            problem = f"its aliases{key} expand to more than {MAX_BYTES:,} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def parse_yaml(content: bytes | str, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise UserError(f"{origin} is larger than {MAX_BYTES:,} bytes, so it isn't a config.")
    try:
        return yaml.load(content, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{origin} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find_yaml(name: str, shipped: Path, beside: Path, kind: str) -> Path:
    """One of ours by its name, or else a file."""
    names = names_in(shipped)
    path = shipped / f"{name}.yaml" if name in names else beside / Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(f"{path} is neither a file nor a {kind}. Those are {', '.join(names)}.")
    return path


def read_yaml(path: Path, expected: str) -> dict[str, Any]:
    with path.open("rb") as file:
        content = parse_yaml(file.read(MAX_BYTES + 1), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold {expected}.")
    return content
