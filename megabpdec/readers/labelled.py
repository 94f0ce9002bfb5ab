"""Reading a labelled file, which may be compressed, as lines, JSON values or a table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megabpdec.readers import named_format
from megabpdec.readers.arrow import ArrowFile
from megabpdec.readers.delimited import TableDialect, read_delimited
from megabpdec.readers.json_values import (
    check_surrogates,
    is_json_lines,
    json_lines,
    json_values,
    parse_line,
)
from megabpdec.readers.records import Column, Record, SkipRecord, Table
from megabpdec.readers.streams import ByteStream, open_bytes, seekable
from megabpdec.readers.text_stream import TextStream

ENCODING_SETTING = "data.encoding="


@contextmanager
def _open(path: Path) -> Iterator[ByteStream]:
    with path.open("rb") as file, open_bytes(file, str(path), path.is_file()) as stream:
        yield stream


def read_lines(path: Path, encoding: str) -> Iterator[Record]:
    """Every line, without its line break."""
    with _open(path) as stream:
        yield from TextStream(stream, encoding, ENCODING_SETTING).records()


def read_json_records(path: Path, encoding: str) -> Iterator[Record]:
    """The values of JSON Lines, the items of an array, or the file's one or more indented values."""
    with _open(path) as stream:
        text = TextStream(stream, encoding, ENCODING_SETTING)
        if is_json_lines(text.opening, named_jsonl=named_format(path) == "jsonl"):
            for line, size, content in json_lines(text):
                yield Record(line, size, parse_line(content))
        else:
            yield from json_values(text)


def read_table(path: Path, columns: Sequence[Column], encoding: str, dialect: TableDialect) -> Table:
    """The whole file's rows. A file whose suffix names no format is read as TSV or CSV."""
    format = named_format(path)
    if format in ("json", "jsonl"):
        return _json_table(list(read_json_records(path, encoding)), columns)
    with _open(path) as stream:
        kind = stream.kind or format
        if kind in ("parquet", "arrow"):
            with seekable(stream) as file:
                return _in_memory(ArrowFile(file, str(path), kind == "parquet").table(columns))
        text = TextStream(stream, encoding, ENCODING_SETTING)
        return _in_memory(read_delimited(text, columns, dialect, is_csv=format == "csv"))


def _in_memory(table: Table) -> Table:
    return replace(table, rows=iter(list(table.rows)))


def _json_table(records: list[Record], columns: Sequence[Column]) -> Table:
    header = list({key: None for record in records if isinstance(record.content, dict) for key in record.content})
    rows = [record._replace(content=json_cells(record.content, columns)) for record in records]
    if len(records) > 1 and records[0].line == records[1].line:  # an array on one line
        numbered = (row._replace(line=number) for number, row in enumerate(rows, start=1))
        return Table(numbered, header, _names_in(header, columns), "item")
    return Table(iter(rows), header, _names_in(header, columns))


def _names_in(keys: Sequence[str], columns: Sequence[Column]) -> dict[str, str]:
    names = {column.role: column.find_in(keys) for column in columns}
    return {role: name for role, name in names.items() if name is not None}


def json_cells(value: object, columns: Sequence[Column]) -> dict[str, object] | SkipRecord:
    if isinstance(value, SkipRecord):
        return value
    if not isinstance(value, dict):
        return SkipRecord("not an object", "it should be a JSON object, with a key for each column. Correct it")
    names = _names_in(list(value), columns)
    for column in columns:
        if column.is_required and column.role not in names:
            return SkipRecord("missing key", column.missing_from(value))
    cells = {role: value[name] for role, name in names.items()}
    for cell in cells.values():
        for text in cell if isinstance(cell, list) else [cell]:
            if isinstance(text, str) and (skip := check_surrogates(text)):
                return skip
    return cells
