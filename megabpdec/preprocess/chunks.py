"""A file as *chunks*: numbered runs of records, which are the unit of work for workers, shards and resuming.

Each record gives one document, or a skip that is counted.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.formats import JSON_LINES, FileRecords, key_column, read_file
from megabpdec.preprocess.sources import STANDARD_INPUT, TextFile
from megabpdec.readers.json_values import check_surrogates, parse_line
from megabpdec.readers.records import Record, SkipRecord, find_key
from megabpdec.readers.streams import BUFFER
from megabpdec.utils.text import require_known_encoding

CHUNK_SIZE = 1 << 17  # characters
CHUNKING_VERSION = 2  # raise it when a file would give other chunks, so that no stopped job resumes at a wrong place

Document = str | list[str]  # a text, or its sentences


@dataclass
class Chunk:
    number: int  # within its source
    start: int  # roughly where it lies in the file as stored, in bytes
    read_as: str  # the format, in words
    end: int = 0
    size: int = 0  # in characters
    parts: list[tuple[str, list[Record]]] = field(default_factory=list)  # records by location: an archive has several

    def documents(self, options: ReadOptions, skipped: Counter[str]) -> Iterator[Document]:
        is_unparsed = self.read_as == JSON_LINES
        for location, records in self.parts:
            for line, _, content in records:
                try:
                    yield _document(parse_line(content) if is_unparsed else content, options.key)
                except SkipRecord as skip:
                    if skip.problem and not options.skip_bad:
                        advice = "or pass --skip-bad to skip and count it"
                        raise UserError(f"{location} {line}: {skip.problem}, {advice}.") from None
                    skipped[skip.reason] += 1


def _document(value: Any, key: str) -> Document:
    if isinstance(value, SkipRecord):
        raise value
    if isinstance(value, dict):
        found = find_key(value, key)
        if found is None:
            raise SkipRecord("missing key", key_column(key).missing_from(value))
        value = value[found]
    if value is None:
        raise SkipRecord("null")

    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise SkipRecord("not text", f"expected a string or a list of strings, not {repr(text)[:60]}. Correct it")
        if skip := check_surrogates(text):
            raise skip
    if not any(text and not text.isspace() for text in texts):
        raise SkipRecord("empty")
    return value


def read_chunks(source: TextFile, options: ReadOptions) -> Generator[Chunk, None, None]:
    """A file gives the same chunks on every reading, which shards and resuming rely on."""
    require_known_encoding(options.encoding, "--encoding ")
    is_on_disk = source.size is not None
    path = os.dup(sys.stdin.fileno()) if source.name == STANDARD_INPUT else source.name
    with (
        open(path, "rb", buffering=BUFFER) as file,  # noqa: PTH123
        closing(read_file(file, str(source), options, is_on_disk)) as files,
    ):
        yield from _chunks(files, file.tell if is_on_disk else lambda: 0)


def _chunks(files: Iterator[FileRecords], file_position: Callable[[], int]) -> Iterator[Chunk]:
    """The small files of an archive share chunks, as long as they are of one format."""
    chunk = Chunk(0, 0, "")
    for location, read_as, records, position in files:
        while True:
            if chunk.size >= CHUNK_SIZE or (chunk.parts and chunk.read_as != read_as):
                yield chunk
                chunk = Chunk(chunk.number + 1, chunk.end, read_as)
            taken, size = _take(records, CHUNK_SIZE - chunk.size)
            if not taken:
                break
            chunk.parts.append((location, taken))
            chunk.read_as, chunk.size = read_as, chunk.size + size
            chunk.end = max(chunk.start, (position or file_position)())
    if chunk.parts:
        yield chunk


def _take(records: Iterator[Record], wanted_size: int) -> tuple[list[Record], int]:
    taken, size = [], 0
    for record in records:
        taken.append(record)
        size += record.size
        if size >= wanted_size:
            break
    return taken, size
