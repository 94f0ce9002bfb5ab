"""Cutting a source of any format into numbered chunks of records: the unit of work, sharing and resuming."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, groupby

from megabpdec.text import records
from megabpdec.text.json_array import read_json_values
from megabpdec.text.options import Format, ReadOptions, Unit
from megabpdec.text.records import Document, JsonLine, Record, Skip, read_lines
from megabpdec.text.sources import TextFile, TextStream, open_text, require_known
from megabpdec.text.tables import ParquetColumn, read_table

CHUNK_SIZE = 1 << 17  # characters
JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')
ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
SEVERAL_LINES_OF_JSON = re.compile(r"\s*(\[|\{\s*\n)")


@dataclass(frozen=True)
class Chunk:
    number: int  # within its source
    start: int  # roughly where it lies in the file as stored, in bytes
    end: int
    size: int  # in characters
    records: list[Record]
    place: str  # what a message puts before a record's number
    read_as: str  # the format, in words

    def documents(self, reading: ReadOptions, skipped: Counter[str]) -> Iterator[Document]:
        return records.documents_in(self.records, self.place, reading, skipped)


def read_chunks(source: TextFile, reading: ReadOptions) -> Generator[Chunk, None, None]:
    """The same chunks whenever, and by whichever task, the source is read."""
    require_known(reading.encoding, "--encoding ")
    if (reading.format or source.named_format) == "parquet":
        column = ParquetColumn(source, reading.key)
        yield from _chunks(column, column.position, f"{source}, row", "Parquet")
        return
    with open_text(source, reading.encoding) as stream:
        place = f"{source}, line"
        found, read_as = _read(stream, place, reading.format or source.named_format, reading)
        yield from _chunks(found, stream.position, place, read_as)


def _read(stream: TextStream, place: str, format: Format | None, reading: ReadOptions) -> tuple[Iterator[Record], str]:
    if format is None and reading.documents is None and JSON_OPENING.match(stream.opening):
        format = "json"
    if format == "jsonl" and reading.format is None and ARRAY_OF_OBJECTS.match(stream.opening):
        format = "json"
    if format in ("csv", "tsv"):
        return read_table(stream.text, place, reading, is_tsv=format == "tsv"), format.upper()
    if format == "json" and SEVERAL_LINES_OF_JSON.match(stream.opening):
        return read_json_values(stream.text, place), "JSON"
    if format in ("json", "jsonl"):  # JSON Lines is often named .json
        return _json_lines(read_lines(stream.text)), "JSON Lines"
    unit = reading.documents or "line"
    assumed = "" if reading.documents else " (assumed; see --documents)"
    return _plain_text(read_lines(stream.text), unit), f"plain text, a document per {unit}{assumed}"


def _json_lines(lines: Iterator[Record]) -> Iterator[Record]:
    for line in lines:
        if isinstance(line.content, Skip):
            yield line
        elif not _is_blank(line):
            yield Record(line.line, line.size, JsonLine(line.content))


def _plain_text(lines: Iterator[Record], unit: Unit) -> Iterator[Record]:
    if unit == "line":
        for line in lines:
            yield (line if isinstance(line.content, Skip) else Record(line.line, line.size, line.content.rstrip("\n")))
    elif unit == "block":
        yield from (_join(block) for blank, block in groupby(lines, _is_blank) if not blank)
    else:
        yield _join(lines)


def _is_blank(line: Record) -> bool:
    return isinstance(line.content, str) and (not line.content or line.content.isspace())


def _join(lines: Iterable[Record]) -> Record:
    """The lines as one record, which is bad if any of them is."""
    texts: list[str] = []
    first, size = 1, 0
    for line in lines:
        first = first if texts else line.line
        size += line.size
        if isinstance(line.content, Skip):
            return line
        if size > records.MAX_RECORD:
            return Record(first, size, records.too_long())
        texts.append(line.content)
    return Record(first, size, "".join(texts).strip("\n"))


def _chunks(found: Iterable[Record], position: Callable[[], int], place: str, read_as: str) -> Iterator[Chunk]:
    remaining, start = iter(found), 0
    for number in count():
        batch, size = [], 0
        for record in remaining:
            batch.append(record)
            size += record.size
            if size >= CHUNK_SIZE:
                break
        if not batch:
            return
        end = position()
        yield Chunk(number, start, end, size, batch, place, read_as)
        start = end
