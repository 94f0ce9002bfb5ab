"""Reads the user's labelled files: first as lines, then as a table (CSV, TSV or JSON), then each cell as a value.

Files are accepted as programs and spreadsheets really save them. A cell whose meaning is unclear is refused.
"""

import csv
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.preprocess import readers as records
from megabpdec.preprocess.readers import MAX_RECORD, SEPARATORS, find_key, header_candidates
from megabpdec.preprocess.sources import TextFile, open_text, require_known

log = logging.getLogger(__name__)

MAX_COLUMN_NAME = 10_000  # the first rows are tried as the header, and case-folding a huge cell takes seconds
QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')
LABEL_SEPARATORS = "|;,\n"
PRINTED_LIST = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}|set\(\)")  # as pandas saves a list, tuple, set or array
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!)")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields lines with their line breaks. The file may be compressed. A byte-order mark overrides `encoding`."""
    require_known(encoding, "data.encoding=")
    with open_text(TextFile(str(path), str(path), None), encoding) as stream:
        for number, _, line in records.read_lines(stream.text):
            if not isinstance(line, records.SkipRecord):
                yield line
            elif line.reason == "too long":
                raise UserError(f"{path} line {number}: {line.problem}.")
            else:
                raise UserError(
                    f"{path} line {number} is not {encoding} text. Save the file as UTF-8, "
                    "or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16-le."
                )


@dataclass(frozen=True)
class ColumnSpec:
    """A column that a task reads."""

    role: str  # "text", "pair" or "label": the setting `data.<role>` can give the column's name
    names: Sequence[str]  # the first of these that the file has is read
    is_required: bool = True

    @classmethod
    def of(cls, data: DataSettings, role: str, default_names: Sequence[str], is_required: bool = True) -> "ColumnSpec":
        chosen = getattr(data, role)
        return cls(role, [chosen], True) if chosen else cls(role, default_names, is_required)

    def find_in(self, names: Collection[str]) -> str | None:
        names = [name for name in names if len(name) <= MAX_COLUMN_NAME]
        return next((found for name in self.names if (found := find_key(names, name)) is not None), None)


@dataclass(frozen=True)
class TableDialect:
    """What is known in advance about a task's official files."""

    literal_quotes: bool = False
    header: Sequence[str] = ()  # the column names of a file that has no header
    skips_ragged: bool = False  # whether a row with the wrong number of cells is skipped instead of refused


@dataclass(frozen=True)
class LabelledTable:
    rows: list[tuple[str, dict[str, Any]]]  # each row's file and line, and its cells by their column's role
    separator: str = ""


def read_table(path: Path, columns: list[ColumnSpec], data: DataSettings, dialect: TableDialect) -> LabelledTable:
    lines = list(read_lines(path, data.encoding))
    if not any(line.strip() for line in lines):
        return LabelledTable([])
    if is_json(path):
        objects = list(_json_objects(path, lines))
        table = LabelledTable([(location, _json_cells(record, columns, location)) for location, record in objects])
        _log_columns(path, list(objects[0][1]) if objects else [], columns)
        return table
    return _read_delimited(path, lines, columns, data, dialect)


def is_json(path: Path) -> bool:
    return TextFile(str(path), str(path), None).named_format in ("json", "jsonl")


def _json_objects(path: Path, lines: list[str]) -> Iterator[tuple[str, Any]]:
    def parsed(text: str, location: str) -> Any:
        try:
            return from_json(text)
        except ValueError as error:
            raise UserError(f"{location} is not one whole JSON value ({error}). Correct it.") from None

    if next(line for line in lines if line.strip()).lstrip().startswith("["):
        yield from ((f"{path} item {n}", item) for n, item in enumerate(parsed("".join(lines), str(path)), start=1))
        return
    for number, line in enumerate(lines, start=1):
        if line.strip():
            location = f"{path} line {number}"
            yield location, parsed(line, location)


def _json_cells(record: Any, columns: list[ColumnSpec], location: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f"{location} should be a JSON object, with a key for each column.")
    return {role: record[name] for role, name in _locate_columns(list(record), columns, location).items()}


def _locate_columns(names: list[str], columns: list[ColumnSpec], location: str) -> dict[str, str]:
    """Maps each column's role to its name in this file."""
    found = {}
    for column in columns:
        name = column.find_in(names)
        if name is not None:
            if names.count(name) > 1:
                raise UserError(f"{location}: several columns are named {name!r}. Rename the others.")
            found[column.role] = name
        elif column.is_required:
            have = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
            raise UserError(
                f"{location}: there is no column {column.names[0]!r}; found: {have}. "
                f"Name the columns in a header, and choose one with data.{column.role}=NAME."
            )
    return found


def _log_columns(path: Path, names: list[str], columns: list[ColumnSpec]) -> None:
    read = {name: column.role for column in columns if (name := column.find_in(names)) is not None}
    ignored = ", ".join(repr(name[:40]) for name in names[:30] if name.strip() and name not in read)
    roles = ", ".join(f"data.{role} is {name!r}" for name, role in read.items())
    log.info("%s: %s. Ignored: %s.", path, roles, ignored or "nothing")


def _read_delimited(
    path: Path, lines: list[str], columns: list[ColumnSpec], data: DataSettings, dialect: TableDialect
) -> LabelledTable:
    csv.field_size_limit(MAX_RECORD)
    is_csv = TextFile(str(path), str(path), None).named_format == "csv"
    header_line, separator, header = _find_header(lines, is_csv, columns, dialect)
    names = _locate_columns(header, columns, f"{path} line {header_line or 1}")
    indices = {role: header.index(name) for role, name in names.items()}
    _log_columns(path, header, columns)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    header_text, body = lines[header_line - 1] if header_line else "", lines[header_line:]
    is_quoted = data.quotes == "csv"
    if data.quotes == "auto":
        is_quoted = separator != "\t" or '"' in header_text
        is_quoted = is_quoted or (not dialect.literal_quotes and _is_quoted_tsv(path, body, header_line, width))

    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    spaced = f"{separator} " in header_text
    reader = csv.reader(body, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
    rows, ragged, next_line = [], 0, header_line + 1
    try:
        for row in reader:
            location, next_line = f"{path} line {next_line}", header_line + reader.line_num + 1
            if not "".join(row).strip() or row == header:
                continue
            if len(row) >= width and not "".join(row[len(header) :]).strip():
                rows.append((location, {role: row[index] for role, index in indices.items()}))
            elif dialect.skips_ragged:
                ragged += 1
            else:
                sizes = f"{len(row)} fields where the header has {len(header)}"
                raise UserError(f"{location} has {sizes}. Check its separators and quotes.")
    except csv.Error as error:
        raise UserError(
            f"{path} line {next_line}: invalid CSV ({error}). Look for an unclosed quote, "
            "or set data.quotes=literal if quotes are ordinary characters in this file."
        ) from None
    if ragged:
        log.warning(f"{path}: skipped {ragged:,} rows that don't have {len(header)} fields.")
    return LabelledTable(rows, separator)


def _find_header(
    lines: list[str], is_csv: bool, columns: list[ColumnSpec], dialect: TableDialect
) -> tuple[int, str, list[str]]:
    """Returns the header's line number, separator and names. A title or notes may stand above the header."""
    separators = SEPARATORS if is_csv else "\t" + SEPARATORS  # a single column gets the first
    candidates = header_candidates(lines, separators) or [(1, "\t", [])]

    def known_columns(names: list[str]) -> int:
        return sum(column.find_in(names) is not None for column in columns)

    best = max(candidates, key=lambda candidate: (known_columns(candidate[2]), -candidate[0], len(candidate[2])))
    return (0, "\t", list(dialect.header)) if dialect.header and not known_columns(best[2]) else best


def _is_quoted_tsv(path: Path, body: list[str], header_line: int, width: int) -> bool:
    """Whether quotes enclose cells, as a spreadsheet saves TSV. Most programs write quotes as part of the text."""
    text = "".join(body)
    quoted = list(QUOTED_CELL.finditer(text))
    if not quoted or '"' in QUOTED_CELL.sub("", text):
        return False
    if any('""' in cell[0] for cell in quoted) or any(line.count("\t") + 1 < width for line in body if line.strip()):
        return True
    number = header_line + 1 + text.count("\n", 0, quoted[0].start())
    raise UserError(
        f"{path} line {number}: the quotes in {quoted[0][0][:60]!r} may be a spreadsheet's, or part of the text. "
        "Set data.quotes=csv to remove them, or data.quotes=literal to keep them."
    )


def as_text(cell: Any, location: str, what: str) -> str:
    if isinstance(cell, list | dict):
        hint = "For several labels, use the task multilabel" if what == "label" else "Correct it"
        raise UserError(f"{location}: the {what} {repr(cell)[:60]} should be one value. {hint}.")
    text = "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()
    if SPREADSHEET_ERROR.fullmatch(text):
        raise UserError(f"{location}: the {what} is {text}, a spreadsheet's error. Put the value back.")
    return text


def _parse_label(cell: Any, location: str) -> str:
    """Normalises a label, since spreadsheets and pandas turn 1 into 1.0, and true into TRUE."""
    label = unicodedata.normalize("NFKC", " ".join(as_text(cell, location, "label").split()))
    if label in ("", "nan", "NaN"):
        raise UserError(f"{location} has no label. Give it one, or remove the row.")
    if label.lower() in ("true", "false"):
        return label.lower()
    return re.sub(r"^(-?\d+)(?:[.,]00?|(?:[.,]0+)?E\+00)$", r"\1", label)


def parse_classes(table: LabelledTable, data: DataSettings) -> list[str]:
    return [_parse_label(cells["label"], location) for location, cells in table.rows]


def parse_label_sets(table: LabelledTable, data: DataSettings) -> list[set[str]]:
    label_cells = [(location, cells["label"]) for location, cells in table.rows]
    separator = data.label_separator or _label_separator(label_cells)
    sets = []
    for location, cell in label_cells:
        if not isinstance(cell, list):
            text = as_text(cell, location, "label")
            cell = _list_items(text) if PRINTED_LIST.fullmatch(text) else text.split(separator)
        labels = [_parse_label(part, location) for part in cell if str(part).strip()]
        if len(set(labels)) < len(labels):
            raise UserError(f"{location} repeats a label. Name the labels that apply, not a 0 or 1 for each.")
        sets.append(set(labels))
    return sets


def _list_items(printed: str) -> list[str]:
    inside = printed.removeprefix("set")[1:-1]
    return [text for _, text in re.findall(r"""(['"])(.*?)\1""", inside)] or re.split(r"[,\s]+", inside)


def _label_separator(label_cells: list[tuple[str, Any]]) -> str:
    texts = [(location, cell.strip()) for location, cell in label_cells if isinstance(cell, str)]
    texts = [(location, text) for location, text in texts if not PRINTED_LIST.fullmatch(text)]
    used = {mark: location for location, cell in reversed(texts) for mark in LABEL_SEPARATORS if mark in cell}
    if len(used) > 1:
        both = " and ".join(f"{mark!r} ({location})" for mark, location in used.items())
        raise UserError(f"The labels hold {both}. Say which one separates them, as in 'data.label_separator=|'.")
    return next(iter(used), LABEL_SEPARATORS[0])


def parse_numbers(table: LabelledTable, data: DataSettings) -> list[float]:
    texts = [(location, as_text(cells["label"], location, "label").replace("−", "-")) for location, cells in table.rows]
    has_comma = data.decimal == "comma" or (data.decimal == "auto" and _has_decimal_comma(texts, table.separator))
    values = []
    for location, text in texts:
        plain = text.translate(str.maketrans(",.", ".,")) if has_comma else text
        if data.decimal != "auto":
            plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain)
        if not NUMBER.fullmatch(plain) or abs(float(plain)) > 1e30:
            raise UserError(
                f"{location}: the label {text[:40]!r} is not a plain number. Correct it, "
                "or if it groups thousands, name the decimal mark: data.decimal=point or data.decimal=comma."
            )
        values.append(float(plain))
    return values


def _has_decimal_comma(label_cells: list[tuple[str, str]], separator: str) -> bool:
    marked = [(location, text) for location, text in label_cells if "," in text or "." in text]
    has_comma = bool(marked) and all("." not in text for _, text in marked)
    # Semicolons separate columns where the comma is the decimal mark, and there 1.234 is over a thousand.
    if marked and (has_comma or separator == ";") and all(THOUSANDS.fullmatch(text) for _, text in marked):
        location, text = marked[0]
        advice = "Set data.decimal=point or data.decimal=comma."
        raise UserError(f"{location}: {text} may be decimals or thousands. {advice}")
    return has_comma
