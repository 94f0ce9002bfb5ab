"""The rows of a CSV, TSV or JSON Lines file, as programs and spreadsheets save them."""

import csv
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from megabpdec.errors import UserError
from megabpdec.finetune.lines import read_lines
from megabpdec.finetune.settings import DataSettings
from megabpdec.text.options import Format
from megabpdec.text.records import MAX_RECORD, find_key
from megabpdec.text.sources import TextFile
from megabpdec.text.tables import SEPARATORS, header_candidates

log = logging.getLogger(__name__)

MAX_NAME = 10_000  # the first rows are tried as the header, and folding a book's case takes seconds
QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')


@dataclass(frozen=True)
class Column:
    key: str  # the setting that names it
    names: Sequence[str]  # the first of them that the file has is read
    is_needed: bool = True

    @classmethod
    def of(cls, data: DataSettings, key: str, usual: Sequence[str], is_needed: bool = True) -> "Column":
        chosen = getattr(data, key)
        return cls(key, [chosen], True) if chosen else cls(key, usual, is_needed)

    def among(self, names: Collection[str]) -> str | None:
        names = [name for name in names if len(name) <= MAX_NAME]
        return next((found for name in self.names if (found := find_key(names, name)) is not None), None)


@dataclass(frozen=True)
class Dialect:
    """What is known beforehand about a family of files."""

    literal_quotes: bool = False
    header: Sequence[str] = ()  # for a file that has none
    skips_ragged: bool = False


@dataclass(frozen=True)
class Table:
    rows: list[tuple[str, dict[str, Any]]]  # each one's file and line, and its cells by their column's key
    separator: str = ""


def read_table(path: Path, columns: Sequence[Column], data: DataSettings, dialect: Dialect | None = None) -> Table:
    lines = list(read_lines(path, data.encoding))
    if not any(line.strip() for line in lines):
        return Table([])
    if is_json(path):
        objects = list(_objects(path, lines))
        table = Table([(place, _cells(record, columns, place)) for place, record in objects])
        _note_columns(path, list(objects[0][1]) if objects else [], columns)
        return table
    return _delimited(path, lines, columns, data, dialect or Dialect())


def _format(path: Path) -> Format | None:
    return TextFile(str(path), str(path), None).named_format


def is_json(path: Path) -> bool:
    return _format(path) in ("json", "jsonl")


def _objects(path: Path, lines: list[str]) -> Iterator[tuple[str, Any]]:
    def parsed(text: str, place: str) -> Any:
        try:
            return from_json(text)
        except ValueError as error:
            raise UserError(f"{place} is not one whole JSON value ({error}). Correct it.") from None

    if next(line for line in lines if line.strip()).lstrip().startswith("["):
        yield from ((f"{path} item {n}", item) for n, item in enumerate(parsed("".join(lines), str(path)), start=1))
        return
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield (place := f"{path} line {number}"), parsed(line, place)


def _cells(record: Any, columns: Sequence[Column], place: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f"{place} should be a JSON object, with a key for each column.")
    return {key: record[name] for key, name in _locate(list(record), columns, place).items()}


def _locate(names: list[str], columns: Sequence[Column], place: str) -> dict[str, str]:
    found = {}
    for column in columns:
        if (name := column.among(names)) is not None:
            if names.count(name) > 1:
                raise UserError(f"{place}: several columns are named {name!r}. Rename the others.")
            found[column.key] = name
        elif column.is_needed:
            have = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
            raise UserError(
                f"{place}: there is no column {column.names[0]!r}; found: {have}. "
                f"Name the columns in a header, and choose one with data.{column.key}=NAME."
            )
    return found


def _note_columns(path: Path, names: list[str], columns: Sequence[Column]) -> None:
    read = {name: column.key for column in columns if (name := column.among(names)) is not None}
    ignored = ", ".join(repr(name[:40]) for name in names[:30] if name.strip() and name not in read)
    roles = ", ".join(f"data.{key} is {name!r}" for name, key in read.items())
    log.info("%s: %s. Ignored: %s.", path, roles, ignored or "nothing")


def _delimited(path: Path, lines: list[str], columns: Sequence[Column], data: DataSettings, dialect: Dialect) -> Table:
    csv.field_size_limit(MAX_RECORD)
    above, separator, header = _find_header(lines, _format(path), columns, dialect)
    indices = {key: header.index(name) for key, name in _locate(header, columns, f"{path} line {above or 1}").items()}
    _note_columns(path, header, columns)
    named = max(index for index, name in enumerate(header) if name.strip()) + 1
    written, body = lines[above - 1] if above else "", lines[above:]
    is_quoted = data.quotes == "csv"
    if data.quotes == "auto":
        is_quoted = separator != "\t" or '"' in written
        is_quoted = is_quoted or (not dialect.literal_quotes and _is_quoted_tsv(path, body, above, named))

    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    spaced = f"{separator} " in written
    reader = csv.reader(body, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
    rows, ragged, following = [], 0, above + 1
    try:
        for row in reader:
            place, following = f"{path} line {following}", above + reader.line_num + 1
            if not "".join(row).strip() or row == header:
                continue
            if len(row) >= named and not "".join(row[len(header) :]).strip():
                rows.append((place, {key: row[index] for key, index in indices.items()}))
            elif dialect.skips_ragged:
                ragged += 1
            else:
                sizes = f"{len(row)} fields where the header has {len(header)}"
                raise UserError(f"{place} has {sizes}. Check its separators and quotes.")
    except csv.Error as error:
        raise UserError(
            f"{path} line {following}: invalid CSV ({error}). Look for an unclosed quote, "
            "or set data.quotes=literal if quotes are ordinary characters in this file."
        ) from None
    if ragged:
        log.warning(f"{path}: skipped {ragged:,} rows that don't have {len(header)} fields.")
    return Table(rows, separator)


def _find_header(
    lines: list[str], format: Format | None, columns: Sequence[Column], dialect: Dialect
) -> tuple[int, str, list[str]]:
    """The line and separator that name the most columns. A title or notes may stand above it."""
    separators = SEPARATORS if format == "csv" else "\t" + SEPARATORS  # the first is a lone column's
    candidates = header_candidates(lines, separators) or [(1, "\t", [])]

    def named(names: list[str]) -> int:
        return sum(column.among(names) is not None for column in columns)

    best = max(candidates, key=lambda candidate: (named(candidate[2]), -candidate[0], len(candidate[2])))
    return (0, "\t", list(dialect.header)) if dialect.header and not named(best[2]) else best


def _is_quoted_tsv(path: Path, body: list[str], above: int, width: int) -> bool:
    """A spreadsheet quotes whole cells, and leaves no other quote. Programs mostly write the text as it is."""
    text = "".join(body)
    quoted = list(QUOTED_CELL.finditer(text))
    if not quoted or '"' in QUOTED_CELL.sub("", text):
        return False
    if any('""' in cell[0] for cell in quoted) or any(line.count("\t") + 1 < width for line in body if line.strip()):
        return True
    number = above + 1 + text.count("\n", 0, quoted[0].start())
    raise UserError(
        f"{path} line {number}: the quotes in {quoted[0][0][:60]!r} may be a spreadsheet's, or part of the text. "
        "Set data.quotes=csv to remove them, or data.quotes=literal to keep them."
    )
