"""Reading one column of a CSV, TSV or Parquet file."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from megabpdec.errors import UserError
from megabpdec.text import records
from megabpdec.text.options import ReadOptions
from megabpdec.text.records import Record, Skip, find_key, missing_key
from megabpdec.text.sources import BUFFER, TextFile

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines
CSV_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')


def read_table(text: TextIO, place: str, reading: ReadOptions, is_tsv: bool) -> Iterator[Record]:
    csv.field_size_limit(records.MAX_RECORD)
    lines = _lines(text, place)
    top = list(islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    header_line, separator, header = _find_header(top, place, reading.key, is_tsv)
    for number, line in enumerate(top[: header_line - 1], start=1):
        if line.strip(f"{separator} \n"):
            yield Record(number, len(line), Skip("above the header"))

    # In TSV a quote is an ordinary character: one that opens a sentence must not swallow the rows after it.
    written = top[header_line - 1]
    literal = is_tsv and separator == "\t" and '"' not in written
    rows = csv.reader(
        chain(top[header_line:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{separator} " in written,
        strict=True,
    )
    column = header.index(find_key(header, reading.key) or "")
    number = header_line + 1
    try:
        for row in rows:
            if len(row) == len(header) or "".join(row).strip():
                cell = _cell(row, column, len(header), doubt_quotes=literal and reading.format is None)
                yield Record(number, sum(map(len, row)) + 1, cell)
            number = header_line + rows.line_num + 1
    except csv.Error as error:  # never skipped: there is no telling where the next row starts
        raise UserError(f"{place} {number}: invalid CSV ({error}). Look for an unclosed quote.") from None


def _lines(text: TextIO, place: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(records.MAX_RECORD + 1), ""), start=1):
        if len(line) > records.MAX_RECORD:
            raise UserError(f"{place} {number}: {records.too_long().problem}.")
        yield line


def header_candidates(lines: list[str], separators: str) -> list[tuple[int, str, list[str]]]:
    """The number and the cells of each line that could be the header, under each separator."""
    return [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines[:HEADER_WITHIN], start=1)
        for separator in separators
        if line.strip()
    ]


def _find_header(top: list[str], place: str, key: str, is_tsv: bool) -> tuple[int, str, list[str]]:
    """The first line that names the column. How it is separated tells how the rows are."""
    separators = "\t" + SEPARATORS if is_tsv else SEPARATORS
    candidates = header_candidates(top, separators)
    for number, separator, names in candidates:
        if (found := find_key(names, key)) is not None:
            if names.count(found) > 1:
                raise UserError(f"{place} {number}: several columns are named {found!r}. Rename the others.")
            return number, separator, names
    number, _, names = max(candidates[: len(separators)], key=lambda candidate: len(candidate[2]))
    undecodable = records.check_decoding(top[number - 1])
    raise UserError(f"{place} {number}: {undecodable.problem if undecodable else missing_key(names, key)}.")


def _cell(row: list[str], column: int, width: int, doubt_quotes: bool) -> str | Skip:
    if undecodable := records.check_decoding("".join(row)):
        return undecodable
    if len(row) != width:
        problem = f"the row has {len(row)} fields where the header has {width}. Check its separators and quotes"
        return Skip("wrong number of fields", problem)
    if doubt_quotes and CSV_QUOTED.fullmatch(row[column]):
        problem = "the text is quoted as in CSV. Pass --format csv to undo that or --format tsv to keep the quotes"
        return Skip("ambiguous quotes", problem)
    return row[column]


class ParquetColumn:
    def __init__(self, source: TextFile, key: str) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise UserError(f"Reading {source} needs pyarrow: pip install pyarrow.") from None
        if source.size is None:
            raise UserError(f"Parquet can't be read from a pipe. Save {source} to a file first.")
        self.source, self.key, self.size = source, key, source.size
        self.arrow: Any = pyarrow
        self.share_read = 0.0

    def position(self) -> int:
        return int(self.share_read * self.size)

    def __iter__(self) -> Iterator[Record]:
        try:
            with self.arrow.parquet.ParquetFile(self.source.name, buffer_size=BUFFER, pre_buffer=False) as file:
                names, rows = file.schema_arrow.names, file.metadata.num_rows
                if (column := find_key(names, self.key)) is None:
                    raise UserError(f"{self.source}: {missing_key(names, self.key)}.")
                batches = file.iter_batches(batch_size=128, columns=[column], use_threads=False)
                cells = chain.from_iterable(batch.column(0) for batch in batches)
                for number, cell in enumerate(cells, start=1):
                    self.share_read = number / rows
                    yield _parquet_record(number, cell)
        except (self.arrow.ArrowException, OSError) as error:
            raise UserError(f"{self.source} is not a whole Parquet file ({error}). Copy it again.") from None


def _parquet_record(number: int, cell: Any) -> Record:
    try:
        value = cell.as_py()
    except UnicodeDecodeError:
        return Record(number, 1, Skip("invalid encoding", "the text is not valid UTF-8. Correct it"))
    size = len(value if isinstance(value, str) else str(value)) + 1
    return Record(number, size, records.too_long() if size > records.MAX_RECORD else value)
