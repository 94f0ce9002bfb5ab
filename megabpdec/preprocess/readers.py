"""Reading users' files (text, JSON, JSON Lines, CSV, TSV, Parquet) as documents. `finetune` shares some of this.

A *record* is a line, a JSON value or a table's row, and gives one document or a counted skip. A *chunk* is a numbered
run of records: the unit of work for workers, shards and resuming. The file goes from records, through each format,
to chunks and the whole `Corpus`.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megabpdec.errors import UserError
from megabpdec.preprocess import MAX_SHARDS, DocumentUnit, Format, ReadOptions
from megabpdec.preprocess.sources import BUFFER, UNDECODABLE, TextFile, TextStream, open_text, require_known

MAX_RECORD = 128_000_000  # characters

Document = str | list[str]  # a text, or its sentences


class SkipRecord(Exception):
    """A record that gives no document. One with a `problem` is bad, and stops the job unless --skip-bad."""

    def __init__(self, reason: str, problem: str = "") -> None:
        self.reason, self.problem = reason, problem


class JsonLine(NamedTuple):
    """A line that is parsed only when needed, so that a task skips quickly over other shards' lines."""

    text: str


class Record(NamedTuple):
    line: int  # the row, in a Parquet file
    size: int  # in characters, roughly
    content: Any  # a `SkipRecord`, a `JsonLine`, or a value as JSON has them


def too_long() -> SkipRecord:
    return SkipRecord("too long", f"the record is over the limit of {MAX_RECORD:,} characters. Split it up")


def read_lines(text: TextIO) -> Iterator[Record]:
    """Every line with its line break, or a `SkipRecord` in its place."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            yield Record(number, MAX_RECORD, too_long())
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
        else:  # files joined with `cat` keep their byte-order marks
            yield Record(number, len(line), check_decoding(line) or line.removeprefix("\ufeff"))


def check_decoding(text: str) -> SkipRecord | None:
    if "\0" in text:
        problem = "it holds NUL bytes, so it is binary or UTF-16. For UTF-16, pass --encoding utf-16-le"
        return SkipRecord("invalid encoding", problem)
    if UNDECODABLE in text:
        problem = "it is not valid UTF-8, or not in the --encoding given. Name the right one (such as cp1252)"
        return SkipRecord("invalid encoding", problem)
    return None


def find_key(keys: Iterable[str], wanted: str) -> str | None:
    """The wanted key, or the only one that differs from it just in letter case and outer spaces."""
    if wanted in keys:
        return wanted
    alike = [key for key in keys if key.strip().casefold() == wanted.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def missing_key(keys: Iterable[str], wanted: str) -> str:
    found = ", ".join(repr(key[:40]) for key in list(keys)[:30]) or "none"
    return f"there is no {wanted!r}; found: {found}. Choose one with --json-key"


def _document(value: Any, key: str) -> Document:
    if isinstance(value, SkipRecord):
        raise value
    if isinstance(value, JsonLine):
        value = _parse(value.text)
    if isinstance(value, dict):
        found = find_key(value, key)
        if found is None:
            raise SkipRecord("missing key", missing_key(value, key))
        value = value[found]
    if value is None:
        raise SkipRecord("null")

    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise SkipRecord("not text", f"expected a string or a list of strings, not {repr(text)[:60]}. Correct it")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SkipRecord("invalid encoding", "the text holds half of a surrogate pair. Correct it") from None
    if not any(text and not text.isspace() for text in texts):
        raise SkipRecord("empty")
    return value


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (RecursionError, ValueError) as error:  # nested, or a number, beyond Python's limits
        problem = str(error)
    raise SkipRecord("invalid JSON", f"the line is not one whole JSON value ({problem}). Correct it")


NON_SPACE = re.compile(r"\S")
DECODER = json.JSONDecoder()


def read_json_values(text: TextIO, location: str) -> Iterator[Record]:
    """Stream the values of a JSON array, or of indented objects that follow one another."""
    window = _JsonBuffer(text, location)
    if not window.take("["):
        while window.next_character():
            yield window.value()
    elif not window.take("]"):
        yield window.value()
        while window.take(","):
            yield window.value()
        if not window.take("]"):
            raise window.invalid("Expecting ',' or ']'", window.start)
    if window.next_character():
        raise UserError(f"{location} {window.line}: more follows the array. For JSON Lines, pass --format jsonl.")


class _JsonBuffer:
    """A sliding buffer over a JSON file, from which `json` parses one value at a time."""

    def __init__(self, text: TextIO, location: str) -> None:
        self.text, self.location = text, location
        self.buffer = ""
        self.start = 0  # of what is still unread in `buffer`
        self.line = 1  # at `start`

    def next_character(self) -> str:
        """Move to the next visible character and return it, or "" at the end."""
        while not (match := NON_SPACE.search(self.buffer, self.start)):
            self._advance(len(self.buffer))
            if not self._grow():
                return ""
        self._advance(match.start())
        return match.group()

    def take(self, punctuation: str) -> bool:
        found = self.next_character() == punctuation
        self.start += found
        return found

    def value(self) -> Record:
        self.next_character()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.start)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (may_be_cut and self._grow()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self.invalid(str(error), self.start) from None
            else:
                if not self._near_end(end) or not self._grow():
                    break
        raw = self.buffer[self.start : end]
        record = Record(self.line, len(raw), check_decoding(raw) or value)
        self._advance(end)
        return record

    def invalid(self, cause: str, position: int) -> UserError:
        line = self.line + self.buffer.count("\n", self.start, position)
        if any(mark in self.buffer[position : position + 2] for mark in ("\0", UNDECODABLE)):
            cause = "binary data, or text that needs --encoding"
        return UserError(f"{self.location} {line}: invalid or cut-off JSON ({cause}). Correct the file.")

    def _near_end(self, position: int) -> bool:
        """Whether a number, keyword or escape here may go on in the text that is not yet read."""
        return position > len(self.buffer) - len("-Infinity")

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.start, position)
        self.start = position

    def _grow(self) -> bool:
        unread = len(self.buffer) - self.start
        if unread > MAX_RECORD:
            raise UserError(f"{self.location} {self.line}: {too_long().problem}.")
        more = self.text.read(min(max(BUFFER, unread), MAX_RECORD + 1 - unread))
        if more:
            self.buffer, self.start = self.buffer[self.start :] + more, 0
        return bool(more)


SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 20
CSV_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')


def read_table(text: TextIO, location: str, options: ReadOptions, is_tsv: bool) -> Iterator[Record]:
    """One column of a CSV or TSV file."""
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(text, location)
    top = list(islice(lines, MAX_HEADER_LINE))
    if not "".join(top).strip():
        return
    header_line, separator, header = _find_header(top, location, options.key, is_tsv)
    for number, line in enumerate(top[: header_line - 1], start=1):
        if line.strip(f"{separator} \n"):
            yield Record(number, len(line), SkipRecord("above the header"))

    # In TSV a quote is an ordinary character: one that opens a sentence must not swallow the rows after it.
    raw = top[header_line - 1]
    literal = is_tsv and separator == "\t" and '"' not in raw
    rows = csv.reader(
        chain(top[header_line:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{separator} " in raw,
        strict=True,
    )
    column = header.index(find_key(header, options.key) or "")
    number = header_line + 1
    try:
        for row in rows:
            if len(row) == len(header) or "".join(row).strip():
                cell = _cell(row, column, len(header), doubt_quotes=literal and options.format is None)
                yield Record(number, sum(map(len, row)) + 1, cell)
            number = header_line + rows.line_num + 1
    except csv.Error as error:  # never skipped: there is no telling where the next row starts
        raise UserError(f"{location} {number}: invalid CSV ({error}). Look for an unclosed quote.") from None


def _lines(text: TextIO, location: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{location} {number}: {too_long().problem}.")
        yield line


def header_candidates(lines: list[str], separators: str) -> list[tuple[int, str, list[str]]]:
    """The number and the cells of each line that could be the header, under each separator."""
    return [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines[:MAX_HEADER_LINE], start=1)
        for separator in separators
        if line.strip()
    ]


def _find_header(top: list[str], location: str, key: str, is_tsv: bool) -> tuple[int, str, list[str]]:
    """The first line that names the column: its number, its separator (which the rows share) and its cells."""
    separators = "\t" + SEPARATORS if is_tsv else SEPARATORS
    candidates = header_candidates(top, separators)
    for number, separator, names in candidates:
        found = find_key(names, key)
        if found is not None:
            if names.count(found) > 1:
                raise UserError(f"{location} {number}: several columns are named {found!r}. Rename the others.")
            return number, separator, names
    number, _, names = max(candidates[: len(separators)], key=lambda candidate: len(candidate[2]))
    undecodable = check_decoding(top[number - 1])
    raise UserError(f"{location} {number}: {undecodable.problem if undecodable else missing_key(names, key)}.")


def _cell(row: list[str], column: int, width: int, doubt_quotes: bool) -> str | SkipRecord:
    if undecodable := check_decoding("".join(row)):
        return undecodable
    if len(row) != width:
        problem = f"the row has {len(row)} fields where the header has {width}. Check its separators and quotes"
        return SkipRecord("wrong number of fields", problem)
    if doubt_quotes and CSV_QUOTED.fullmatch(row[column]):
        problem = "the text is quoted as in CSV. Pass --format csv to undo that or --format tsv to keep the quotes"
        return SkipRecord("ambiguous quotes", problem)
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
                column = find_key(names, self.key)
                if column is None:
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
        return Record(number, 1, SkipRecord("invalid encoding", "the text is not valid UTF-8. Correct it"))
    size = len(value if isinstance(value, str) else str(value)) + 1
    return Record(number, size, too_long() if size > MAX_RECORD else value)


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
    location: str  # such as "a.txt, line": goes before a record's number in an error
    read_as: str  # the format, in words

    def documents(self, options: ReadOptions, skipped: Counter[str]) -> Iterator[Document]:
        for record in self.records:
            try:
                yield _document(record.content, options.key)
            except SkipRecord as skip:
                if skip.problem and not options.skip_bad:
                    where = f"{self.location} {record.line}"
                    raise UserError(f"{where}: {skip.problem}, or pass --skip-bad to skip and count it.") from None
                skipped[skip.reason] += 1


def read_chunks(source: TextFile, options: ReadOptions) -> Generator[Chunk, None, None]:
    """A file gives the same chunks on every reading, which shards and resuming rely on."""
    require_known(options.encoding, "--encoding ")
    if (options.format or source.named_format) == "parquet":
        column = ParquetColumn(source, options.key)
        yield from _chunks(column, column.position, f"{source}, row", "Parquet")
        return
    with open_text(source, options.encoding) as stream:
        location = f"{source}, line"
        found, read_as = _read(stream, location, options.format or source.named_format, options)
        yield from _chunks(found, stream.position, location, read_as)


def _read(
    stream: TextStream, location: str, format: Format | None, options: ReadOptions
) -> tuple[Iterator[Record], str]:
    if format is None and options.documents is None and JSON_OPENING.match(stream.opening):
        format = "json"
    if format == "jsonl" and options.format is None and ARRAY_OF_OBJECTS.match(stream.opening):
        format = "json"
    if format in ("csv", "tsv"):
        return read_table(stream.text, location, options, is_tsv=format == "tsv"), format.upper()
    if format == "json" and SEVERAL_LINES_OF_JSON.match(stream.opening):
        return read_json_values(stream.text, location), "JSON"
    if format in ("json", "jsonl"):  # JSON Lines is often named .json
        return _json_lines(read_lines(stream.text)), "JSON Lines"
    unit = options.documents or "line"
    assumed = "" if options.documents else " (assumed; see --documents)"
    return _plain_text(read_lines(stream.text), unit), f"plain text, a document per {unit}{assumed}"


def _json_lines(lines: Iterator[Record]) -> Iterator[Record]:
    for line in lines:
        if isinstance(line.content, SkipRecord):
            yield line
        elif not _is_blank(line):
            yield Record(line.line, line.size, JsonLine(line.content))


def _plain_text(lines: Iterator[Record], unit: DocumentUnit) -> Iterator[Record]:
    if unit == "line":
        for line in lines:
            is_skipped = isinstance(line.content, SkipRecord)
            yield line if is_skipped else Record(line.line, line.size, line.content.rstrip("\n"))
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
        if isinstance(line.content, SkipRecord):
            return line
        if size > MAX_RECORD:
            return Record(first, size, too_long())
        texts.append(line.content)
    return Record(first, size, "".join(texts).strip("\n"))


def _chunks(found: Iterable[Record], position: Callable[[], int], location: str, read_as: str) -> Iterator[Chunk]:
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
        yield Chunk(number, start, end, size, batch, location, read_as)
        start = end


class Shard(NamedTuple):
    """Part `number` of `of`, counted from 0. PREFIX.json stores these two names."""

    number: int
    of: int

    def prefix(self, output: Path) -> Path:
        return Path(f"{output}-{self.number:05}-of-{self.of:05}")


def parse_shard(text: str) -> Shard:
    number, _, of = text.partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) <= MAX_SHARDS):
        raise UserError(f"--shard {text} should be I/N with I from 0 to N - 1 and N up to {MAX_SHARDS}, such as 0/8.")
    return Shard(int(number), int(of))


class CorpusChunk(NamedTuple):
    source: int  # the file's index in the corpus
    chunk: Chunk
    megabytes_read: float  # of the shard, by the end of this chunk

    @property
    def address(self) -> tuple[int, int]:
        return self.source, self.chunk.number


@dataclass(frozen=True)
class Corpus:
    """Text files laid end to end. Shard i of n takes the chunks that start in the i-th of n equal byte ranges."""

    sources: Sequence[TextFile]
    options: ReadOptions
    shard: Shard = Shard(0, 1)  # noqa: RUF009 (it is immutable)

    def __post_init__(self) -> None:
        if self.shard.of > 1 and self.has_pipe:
            raise UserError("Standard input and pipes can't be shared between tasks. Save the text to a file.")

    @property
    def has_pipe(self) -> bool:
        return any(source.size is None for source in self.sources)

    @property
    def megabytes(self) -> float | None:
        """The size of the shard on disk, if it is known."""
        return None if self.has_pipe else len(self._byte_range()) / 1e6

    def chunks(self, after: tuple[int, int] = (0, -1)) -> Iterator[CorpusChunk]:
        """The shard's chunks whose address is greater than `after`. Files outside the shard are never opened."""
        byte_range, end, piped = self._byte_range(), 0, 0
        for index, source in enumerate(self.sources):
            start, end = end, end + source.extent
            if index < after[0] or end <= byte_range.start or start >= byte_range.stop:
                continue
            with closing(read_chunks(source, self.options)) as chunks:
                for chunk in chunks:
                    position = min(start + chunk.start, end - 1)
                    if position >= byte_range.stop:
                        return
                    piped += chunk.size if source.size is None else 0
                    if position >= byte_range.start and (index, chunk.number) > after:
                        yield CorpusChunk(index, chunk, (piped + start + chunk.end - byte_range.start) / 1e6)

    def _byte_range(self) -> range:
        total = sum(source.extent for source in self.sources)
        return range(total * self.shard.number // self.shard.of, total * (self.shard.number + 1) // self.shard.of)
