"""Which reader a corpus's file gets, and each file in an archive. Also, which reading options had no effect."""

import io
import logging
import re
from collections.abc import Callable, Collection, Generator, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from megabpdec.errors import UserError
from megabpdec.preprocess import DocumentUnit, ReadOptions, plain_text
from megabpdec.preprocess.sources import SplitNames
from megabpdec.readers import Format, hf_datasets, named_format
from megabpdec.readers.archives import Member, members
from megabpdec.readers.arrow import ArrowFile
from megabpdec.readers.delimited import TableDialect, read_delimited
from megabpdec.readers.json_values import is_json_lines, json_lines, json_values, starts_as_json
from megabpdec.readers.records import Column, Record
from megabpdec.readers.streams import MAX_LAYERS, ByteStream, open_bytes, seekable
from megabpdec.readers.text_stream import TextStream

log = logging.getLogger(__name__)

MAX_ARCHIVED_DOCUMENT = 4_000_000  # bytes. A text file in an archive that is longer than a book is a corpus itself
QUOTES_LOOKAHEAD = 1 << 20  # characters
PACKING_SUFFIXES = re.compile(r"(\.(tar|zip|gz|bz2|xz|zstd?))+$")  # pandas names the table in a.csv.tar.gz the same

PLAIN_TEXT, WIKIEXTRACTOR, JSON_LINES = "plain text", "WikiExtractor's articles", "JSON Lines"

# Text that starts like this is not plain, whatever its name. Only --format overrules that.
WIKIEXTRACTOR_OPENING = re.compile(r'\s*<doc id=".* url=".* title=".*>\s*\n')
TAG_END = r"(\s[^>]*)?>(?! \w)"  # but not in a sentence, such as "<html> opens a page"
MARKUP = {
    re.compile(rf"\s*(<\?xml[^>]*>\s*)?<mediawiki{TAG_END}"): "a MediaWiki dump. Extract its text with WikiExtractor",
    re.compile(r"\s*WARC/\d\.\d+\n"): "a WARC or WET archive. Extract its text",
    re.compile(rf"\s*<(!doctype html|html){TAG_END}", re.IGNORECASE): "HTML. Extract its text",
    re.compile(rf"\s*<(\?xml|!doctype|doc){TAG_END}", re.IGNORECASE): "XML. Extract its text",
    re.compile(r"\{\\rtf\d?\s*[\\{]"): "an RTF document. Save it as plain text",
}
KEEP_MARKUP = "or pass --format text to keep the markup as text"
MARKUP_SUFFIXES = (".xml", ".html", ".htm", ".xhtml", ".sgm", ".sgml")  # such a file may start with any tag


class FileRecords(NamedTuple):
    """The records of one file, which must be read before the next file's."""

    location: str  # such as "a.txt line": goes before a record's number in an error
    read_as: str  # the format, in words
    records: Iterator[Record]
    position: Callable[[], int] | None = None  # in the file on disk, if the file's own position doesn't show it


def key_column(key: str) -> Column:
    return Column(key, [key], "--json-key")


def read_file(file: IO[bytes], name: str, options: ReadOptions, is_on_disk: bool) -> Generator[FileRecords, None, None]:
    with open_bytes(file, name, is_on_disk) as stream:
        yield from _read(stream, options, "line", depth=0)


def _read(stream: ByteStream, options: ReadOptions, default_unit: DocumentUnit, depth: int) -> Iterator[FileRecords]:
    format = options.format or named_format(_unpacked_name(stream.name))
    kind = stream.kind or format
    if kind in ("tar", "zip"):
        yield from _read_archive(stream, options, depth + 1)
    elif kind in ("parquet", "arrow"):
        with seekable(stream) as file:
            arrow = ArrowFile(file, stream.name, is_parquet=kind == "parquet")
            rows = arrow.table([key_column(options.key)]).rows
            position = arrow.position if stream.is_on_disk else None
            yield FileRecords(f"{stream.name} row", arrow.format_name, rows, position)
    else:
        text = TextStream(stream, options.encoding, "--encoding ")
        yield FileRecords(f"{stream.name} line", *_read_text(text, format, options, default_unit))


def _unpacked_name(name: str) -> str:
    return PACKING_SUFFIXES.sub("", name.lower())


def _read_archive(archive: ByteStream, options: ReadOptions, depth: int) -> Iterator[FileRecords]:
    if depth > MAX_LAYERS:
        raise UserError(f"{archive.name} lies inside more than {MAX_LAYERS} archives. Unpack them first.")
    splits = SplitNames()
    for member, is_document in _with_is_document(members(archive)):
        if member.name.rpartition("/")[2] in hf_datasets.INFO_FILES:
            raise UserError(f"{archive.name} holds a folder of Hugging Face `datasets`. Unpack it first.")
        splits.add(member.name)
        with open_bytes(member.file, f"{archive.name}/{member.name}") as stream:
            yield from _read(stream, options, "file" if is_document else "line", depth)
    splits.warn_if_mixed(archive.name)


def _with_is_document(files: Iterator[Member]) -> Iterator[tuple[Member, bool]]:
    """Archives such as OpenWebText's have a file for each document. An archive of one file only compresses it."""
    first = next(files, None)
    if first is None:
        return
    if first.size > MAX_ARCHIVED_DOCUMENT:
        yield first, False
    else:
        first = first._replace(file=io.BytesIO(first.file.read()))
        second = list(islice(files, 1))
        yield first, bool(second)
        files = chain(second, files)
    for member in files:
        yield member, member.size <= MAX_ARCHIVED_DOCUMENT


def _read_text(
    text: TextStream, format: Format | None, options: ReadOptions, default_unit: DocumentUnit
) -> tuple[str, Iterator[Record]]:
    """The format in words, and the records."""
    if options.format is None:
        if WIKIEXTRACTOR_OPENING.match(text.opening):
            return WIKIEXTRACTOR, plain_text.wiki_articles(text.records())
        for opening, what in MARKUP.items():
            if opening.match(text.opening):
                raise UserError(f"{text.name} is {what}, {KEEP_MARKUP}.")
        if _unpacked_name(text.name).endswith(MARKUP_SUFFIXES) and text.opening.lstrip().startswith("<"):
            raise UserError(f"{text.name} is HTML or XML. Extract its text, {KEEP_MARKUP}.")
        if format is None and starts_as_json(text.opening, expects_text=bool(options.documents)):
            format = "json"
    if format in ("csv", "tsv"):
        return format.upper(), _read_table(text, options, is_csv=format == "csv")
    if format in ("json", "jsonl"):
        if options.format == "jsonl" or is_json_lines(text.opening, named_jsonl=format == "jsonl"):
            return JSON_LINES, json_lines(text)
        return "JSON", json_values(text)
    return _read_plain_text(text.records(), options.documents, default_unit)


def _read_table(text: TextStream, options: ReadOptions, is_csv: bool) -> Iterator[Record]:
    dialect = TableDialect(
        quotes="csv" if is_csv else "auto",
        csv_setting="--format csv",
        literal_setting=None if is_csv else "--format tsv",
        literal_quotes=options.format == "tsv",
        lookahead=QUOTES_LOOKAHEAD,
    )
    table = read_delimited(text, [key_column(options.key)], dialect, is_csv)
    if table.doubtful_quotes:
        line, _, cell = table.doubtful_quotes
        log.warning(
            f"{text.location(line)}: the quotes in {cell[:60]!r} are kept as text. If a spreadsheet added them, "
            "pass --format csv, and if not, --format tsv."
        )
    return table.rows


def _read_plain_text(
    lines: Iterator[Record], chosen: DocumentUnit | None, default: DocumentUnit
) -> tuple[str, Iterator[Record]]:
    unit = chosen or default
    read_as = f"{PLAIN_TEXT}, a document per {unit}" + ("" if chosen else " (assumed; see --documents)")
    if unit == "line":
        return read_as, lines
    if unit == "file":
        return read_as, iter([plain_text.join(lines)])
    blocks = plain_text.blocks(lines)
    first_two = list(islice(blocks, 2))
    if len(first_two) < 2:
        read_as = f"{PLAIN_TEXT}, a document per file (no blank line divides it)"
    return read_as, chain(first_two, blocks)


def warn_of_unused_options(options: ReadOptions, read_as: Collection[str]) -> None:
    """`read_as` has the formats of everything that was read, since an option may be meant for only some files."""
    formats = {words.partition(",")[0] for words in read_as}
    if not formats:
        return
    is_columnar = formats <= {"Parquet", "Arrow"}
    is_unused = {
        f"--json-key {options.key}": options.key != ReadOptions.key and formats <= {PLAIN_TEXT, WIKIEXTRACTOR},
        f"--documents {options.documents}": options.documents and PLAIN_TEXT not in formats,
        f"--encoding {options.encoding}": options.encoding != ReadOptions.encoding and is_columnar,
        f"--format {options.format}": options.format and is_columnar and options.format.title() not in formats,
    }
    for option in filter(is_unused.get, is_unused):
        log.warning(f"{option} had no effect, because the input was read as {' and '.join(sorted(formats))}.")
    if options.documents == "block" and PLAIN_TEXT in formats and not any("per block" in words for words in read_as):
        log.warning("--documents block found no blank line between two texts, so each file is one document.")
