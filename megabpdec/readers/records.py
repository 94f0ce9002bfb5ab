"""What the readers yield, and how they find the columns that a caller wants."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megabpdec.errors import UserError

MAX_COLUMN_NAME = 10_000  # the first rows are tried as the header, and case-folding a huge cell takes seconds


class SkipRecord(Exception):
    """Stands in for a record that has no value. One with a `problem` is bad, and is never skipped by default."""

    def __init__(self, reason: str, problem: str = "") -> None:
        self.reason = reason  # a few words, by which skips are counted
        self.problem = problem  # the cause and the fix, without a last full stop


class Record(NamedTuple):
    line: int  # where it starts. In Parquet and Arrow, the row
    size: int  # in characters, roughly
    content: Any  # its value, or a `SkipRecord`


def find_key(keys: Collection[str], wanted: str) -> str | None:
    """The wanted key, or the only one that differs from it just in letter case and outer spaces."""
    if wanted in keys:
        return wanted
    folded = wanted.strip().casefold()
    alike = [key for key in keys if len(key) <= MAX_COLUMN_NAME and key.strip().casefold() == folded]
    return alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class Column:
    """A table's column, or a JSON key, that the caller wants."""

    role: str  # the caller's name for it
    names: Sequence[str]  # the first of these that the file has is read
    setting: str  # how the user chooses another, such as "--column NAME"
    is_required: bool = True
    may_repeat: bool = False  # whether the first of several columns of this name is read

    def find_in(self, names: Collection[str]) -> str | None:
        matches = (find_key(names, name) for name in self.names)
        return next((match for match in matches if match is not None), None)

    def missing_from(self, names: Collection[str]) -> str:
        found = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
        return f"there is no {self.names[0]!r}; found: {found}. Choose one with {self.setting}"


def locate_columns(header: Sequence[str], columns: Sequence[Column], location: str) -> dict[str, str]:
    """Map each column's role to its name in this header."""
    names = {}
    for column in columns:
        name = column.find_in(header)
        if name is not None:
            if header.count(name) > 1 and not column.may_repeat:
                raise UserError(f"{location}: several columns are named {name!r}. Rename the others.")
            names[column.role] = name
        elif column.is_required:
            raise UserError(f"{location}: {column.missing_from(header)}.")
    return names


@dataclass(frozen=True)
class Table:
    """Rows of any format. A row's content maps each role to its cell, or is a `SkipRecord`."""

    rows: Iterator[Record]
    header: Sequence[str] = ()  # every column's name. In JSON, the keys of all the objects
    names: Mapping[str, str] = field(default_factory=dict)  # the name in `header` of each role that was found
    unit: str = "line"  # what a row's `line` counts
    separator: str = ""
    doubtful_quotes: Record | None = None  # a TSV cell whose quotes were kept, but may be a spreadsheet's
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by role, of a Hugging Face `ClassLabel`
