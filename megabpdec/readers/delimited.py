"""The reader of CSV and TSV, as programs and spreadsheets really save them."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, NamedTuple

from megabpdec.errors import UserError
from megabpdec.readers.records import Column, Record, SkipRecord, Table, locate_columns
from megabpdec.readers.text_stream import MAX_RECORD, TextStream

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 20
QUOTED_CELL = re.compile(r'"(?<![^\t\n]")(?:[^"]++|"")*+"(?![^\t\n])')
UNFINISHED_CELL = re.compile(r'"(?<![^\t\n]")(?:[^"]++|"")*+\Z')
ESCAPED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)++"')


@dataclass(frozen=True)
class TableDialect:
    """What the user or the caller knows about a table in advance."""

    quotes: Literal["auto", "csv", "literal"] = "auto"  # literal: quotes are part of the text
    csv_setting: str = "data.quotes=csv"  # how the user chooses "csv"
    literal_setting: str | None = "data.quotes=literal"  # and "literal", if they can
    literal_quotes: bool = False  # whether "auto" means literal in TSV, unless the header is quoted
    header: Sequence[str] = ()  # the column names of a tab-separated file that has no header
    lookahead: int | None = None  # how many characters show how TSV is quoted. None: the whole file


class _Header(NamedTuple):
    start: int  # the lines before it
    end: int  # the lines before the first row
    separator: str
    names: list[str]


def read_delimited(text: TextStream, columns: Sequence[Column], dialect: TableDialect, is_csv: bool) -> Table:
    csv.field_size_limit(MAX_RECORD)
    lines = text.lines()
    top = list(islice(lines, MAX_HEADER_LINE))
    if not "".join(top).strip():
        if any(line.strip() for line in lines):
            raise UserError(f"{text.name} has no header in its first {MAX_HEADER_LINE} lines. Remove the blank lines.")
        return Table(iter(()))
    header = _find_header(top, SEPARATORS if is_csv else "\t" + SEPARATORS, columns, dialect)
    header_text = "".join(top[header.start : header.end])
    try:
        names = locate_columns(header.names, columns, text.location(header.start + 1))
    except UserError:
        if undecodable := text.check(header_text):
            raise UserError(f"{text.location(header.start + 1)}: {undecodable.problem}.") from None
        raise

    body: Iterator[str] = chain(top[header.end :], lines)
    quotes, doubtful = dialect.quotes, None
    if quotes == "auto" and (header.separator != "\t" or '"' in header_text):
        quotes = "csv"
    elif quotes == "auto" and dialect.literal_quotes:
        quotes = "literal"
    elif quotes == "auto":
        sample, is_whole = _read_ahead(body, dialect.lookahead)
        quotes, doubtful = _tsv_quotes(sample, is_whole, header)
        body = chain(sample, body)

    reader = _RowReader(text, header, {role: header.names.index(name) for role, name in names.items()}, dialect)
    rows = chain(reader.title(top[: header.start]), reader.rows(body, quotes, f"{header.separator} " in header_text))
    return Table(rows, header.names, names, separator=header.separator, doubtful_quotes=doubtful)


def _find_header(top: list[str], separators: str, columns: Sequence[Column], dialect: TableDialect) -> _Header:
    """The first line that names the most columns, under the separator that splits it most."""
    declared = re.fullmatch(r'"?sep=([^\w"])"?\W*', top[0])  # Excel's way of naming the separator
    candidates = []
    for start in range(bool(declared), len(top)):
        for separator in declared[1] if declared else separators:
            reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
            if top[start].strip():
                names = next(reader)
                candidates.append(_Header(start, start + reader.line_num, separator, names))

    def known_columns(header: _Header) -> int:
        return sum(column.find_in(header.names) is not None for column in columns)

    nothing = _Header(0, 0, "\t", [])
    best = max(candidates, key=lambda one: (known_columns(one), -one.start, len(one.names)), default=nothing)
    return _Header(0, 0, "\t", list(dialect.header)) if dialect.header and not known_columns(best) else best


def _read_ahead(lines: Iterator[str], max_size: int | None) -> tuple[list[str], bool]:
    """The next lines, and whether they are all that is left."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        size += len(line)
        if max_size is not None and size > max_size:
            return taken, False
    return taken, True


def _tsv_quotes(
    lines: list[str], is_whole: bool, header: _Header
) -> tuple[Literal["auto", "csv", "literal"], Record | None]:
    """How the lines are quoted, and if that stays open ("auto"), the first cell that could be read either way.

    Spreadsheets and pandas quote TSV as they do CSV. Most other programs write quotes as part of the text.
    """
    sample = "".join(lines)
    outside = QUOTED_CELL.sub("", sample)
    if '"' in (outside if is_whole else UNFINISHED_CELL.sub("", outside)):
        return "literal", None
    cells = list(QUOTED_CELL.finditer(sample))
    if not cells:
        return "auto", None

    def ragged_rows(text: str) -> int:
        return sum(line.count("\t") + 1 != len(header.names) for line in text.split("\n") if line.strip())

    if any('""' in cell[0] for cell in cells) or ragged_rows(QUOTED_CELL.sub("cell", sample)) < ragged_rows(sample):
        return "csv", None
    line = header.end + 1 + sample.count("\n", 0, cells[0].start())
    return "auto", Record(line, len(cells[0][0]), cells[0][0])


@dataclass(frozen=True)
class _RowReader:
    text: TextStream
    header: _Header
    indices: dict[str, int]  # of each role's column
    dialect: TableDialect

    def title(self, lines: list[str]) -> Iterator[Record]:
        for number, line in enumerate(lines, start=1):
            filled = [cell for cell in line.split(self.header.separator) if cell.strip()]
            if number == len(lines) and len(filled) == len(self.header.names) > 1:
                where = self.text.location(number + 1)
                log.warning(f"{where} is taken for the header, though the line above it has as many cells.")
            if filled:
                yield Record(number, len(line), SkipRecord("above the header"))

    def rows(self, lines: Iterable[str], quotes: str, is_spaced: bool) -> Iterator[Record]:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quotes == "csv" else csv.QUOTE_NONE
        separator, names = self.header.separator, self.header.names
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)
        number = self.header.end + 1
        try:
            for row in reader:
                joined = "".join(row)
                skip = self.text.check(joined)
                if not joined or joined.isspace():
                    skip = SkipRecord("blank line" if len(row) <= 1 < len(names) else "empty")
                elif len(row) != len(names) or row == names or quotes == "auto":
                    skip = skip or self._check_unusual(row, quotes)
                yield Record(number, len(joined) + 1, skip or {role: row[at] for role, at in self.indices.items()})
                number = self.header.end + reader.line_num + 1
        except csv.Error as error:  # never skipped: there is no telling where the next row starts
            advice = "Look for an unclosed quote"
            if self.dialect.literal_setting:
                advice += f", or use {self.dialect.literal_setting} if quotes are ordinary characters in this file"
            raise UserError(f"{self.text.location(number)}: invalid CSV ({error}). {advice}.") from None

    def _check_unusual(self, row: list[str], quotes: str) -> SkipRecord | None:
        names = self.header.names
        if row == names and len(names) > 1:
            return SkipRecord("repeated header")
        # Spreadsheets pad rows, or the header, with empty cells.
        if "".join(row[len(names) :] + names[len(row) :]).strip():
            problem = f"the row has {len(row)} fields where the header has {len(names)}"
            return SkipRecord("wrong number of fields", f"{problem}. Check its separators and quotes")
        if quotes == "auto" and any(ESCAPED_CELL.fullmatch(row[index]) for index in self.indices.values()):
            undo, keep = self.dialect.csv_setting, self.dialect.literal_setting
            problem = f"the text is quoted as in CSV. Use {undo} to undo that, or {keep} to keep the quotes"
            return SkipRecord("ambiguous quotes", problem)
        return None
