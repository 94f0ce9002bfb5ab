"""A labelled file as decoded lines.

The rows of a CSV, TSV or JSON Lines file, as programs and spreadsheets save them.

What a table's cells mean: texts, labels, sets of labels and numbers. Where that is unclear, it is refused.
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
from megabpdec.preprocess import Format
from megabpdec.preprocess import readers as records
from megabpdec.preprocess.readers import MAX_RECORD, SEPARATORS, find_key, header_candidates
from megabpdec.preprocess.sources import TextFile, open_text, require_known

log = logging.getLogger(__name__)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its line break. The file may be compressed, and a byte-order mark overrides the encoding."""
    require_known(encoding, "data.encoding=")
    with open_text(TextFile(str(path), str(path), None), encoding) as stream:
        for number, _, line in records.read_lines(stream.text):
            if not isinstance(line, records.Skip):
                yield line
            elif line.reason == "too long":
                raise UserError(f"{path} line {number}: {line.problem}.")
            else:
                raise UserError(
                    f"{path} line {number} is not {encoding} text. Save the file as UTF-8, "
                    "or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16-le."
                )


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


LABEL_SEPARATORS = "|;,\n"
PRINTED_LIST = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}|set\(\)")  # as pandas saves a list, tuple, set or array
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!)")


def as_text(cell: Any, place: str, what: str) -> str:
    if isinstance(cell, list | dict):
        hint = "For several labels, use the task multilabel" if what == "label" else "Correct it"
        raise UserError(f"{place}: the {what} {repr(cell)[:60]} should be one value. {hint}.")
    text = "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()
    if SPREADSHEET_ERROR.fullmatch(text):
        raise UserError(f"{place}: the {what} is {text}, a spreadsheet's error. Put the value back.")
    return text


def _label(cell: Any, place: str) -> str:
    """Spreadsheets and pandas turn 1 into 1.0, and true into TRUE."""
    label = unicodedata.normalize("NFKC", " ".join(as_text(cell, place, "label").split()))
    if label in ("", "nan", "NaN"):
        raise UserError(f"{place} has no label. Give it one, or remove the row.")
    return (
        label.lower()
        if label.lower() in ("true", "false")
        else re.sub(r"^(-?\d+)(?:[.,]00?|(?:[.,]0+)?E\+00)$", r"\1", label)
    )


def classes(table: Table, data: DataSettings) -> list[str]:
    return [_label(cells["label"], place) for place, cells in table.rows]


def label_sets(table: Table, data: DataSettings) -> list[set[str]]:
    written = [(place, cells["label"]) for place, cells in table.rows]
    separator = data.label_separator or _label_separator(written)
    sets = []
    for place, cell in written:
        if not isinstance(cell, list):
            text = as_text(cell, place, "label")
            cell = _items(text.removeprefix("set")[1:-1]) if PRINTED_LIST.fullmatch(text) else text.split(separator)
        labels = [_label(part, place) for part in cell if str(part).strip()]
        if len(set(labels)) < len(labels):
            raise UserError(f"{place} repeats a label. List the names of those that apply, not a 0 or 1 for each.")
        sets.append(set(labels))
    return sets


def _items(printed: str) -> list[str]:
    return [text for _, text in re.findall(r"""(['"])(.*?)\1""", printed)] or re.split(r"[,\s]+", printed)


def _label_separator(written: list[tuple[str, Any]]) -> str:
    texts = [(place, cell.strip()) for place, cell in written if isinstance(cell, str)]
    texts = [(place, text) for place, text in texts if not PRINTED_LIST.fullmatch(text)]
    used = {mark: place for place, cell in reversed(texts) for mark in LABEL_SEPARATORS if mark in cell}
    if len(used) > 1:
        both = " and ".join(f"{mark!r} ({place})" for mark, place in used.items())
        raise UserError(f"The labels hold {both}. Say which one separates them, as in 'data.label_separator=|'.")
    return next(iter(used), LABEL_SEPARATORS[0])


def numbers(table: Table, data: DataSettings) -> list[float]:
    written = [(place, as_text(cells["label"], place, "label").replace("−", "-")) for place, cells in table.rows]
    has_comma = data.decimal == "comma" or (data.decimal == "auto" and _has_decimal_comma(written, table.separator))
    values = []
    for place, text in written:
        plain = text.translate(str.maketrans(",.", ".,")) if has_comma else text
        if data.decimal != "auto":
            plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain)
        if not NUMBER.fullmatch(plain) or abs(float(plain)) > 1e30:
            raise UserError(
                f"{place}: the label {text[:40]!r} is not a plain number. Correct it, "
                "or if it groups thousands, name the decimal mark: data.decimal=point or data.decimal=comma."
            )
        values.append(float(plain))
    return values


def _has_decimal_comma(written: list[tuple[str, str]], separator: str) -> bool:
    marked = [(place, text) for place, text in written if "," in text or "." in text]
    has_comma = bool(marked) and all("." not in text for _, text in marked)
    # Semicolons separate columns where the comma is the decimal mark, and there 1.234 is over a thousand.
    if marked and (has_comma or separator == ";") and all(THOUSANDS.fullmatch(text) for _, text in marked):
        place, text = marked[0]
        raise UserError(f"{place}: {text} may be decimals or thousands. Set data.decimal=point or data.decimal=comma.")
    return has_comma
