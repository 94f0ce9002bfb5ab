"""Finding the input files, and opening them as decompressed, decoded streams."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megabpdec.data.indexed_dataset import read_metadata
from megabpdec.errors import UserError
from megabpdec.preprocess import Format

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STANDARD_INPUT = "-"
BUFFER = 1 << 16  # not left to the file system, because all shards' tasks must see the same file positions
FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# Undecodable bytes become a character that no valid text holds, so that the error can name their record.
UNDECODABLE = "\udcff"
codecs.register_error("megabpdec.mark", lambda error: (UNDECODABLE, error.end))


@dataclass(frozen=True)
class TextFile:
    name: str
    argument: str  # the file, folder or glob that named it
    size: int | None  # None for standard input and pipes, which can be read only once

    def __str__(self) -> str:
        return "standard input" if self.name == STANDARD_INPUT else self.name

    @property
    def extent(self) -> int:
        return self.size or 1  # so that pipes and empty files belong to a shard too

    @property
    def named_format(self) -> Format | None:
        path = Path(self.name.lower())
        return FORMATS.get(Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix)


def find_sources(arguments: Sequence[str]) -> list[TextFile]:
    """Arguments in the order given, and the files of each folder or glob in the order of their names."""
    sources = []
    for argument in arguments:
        if argument == STANDARD_INPUT:
            sources.append(TextFile(argument, argument, None))
            continue
        matches = [argument] if Path(argument).exists() else sorted(glob.glob(argument, recursive=True))  # noqa: PTH207
        if not matches:
            raise UserError(f"{argument} doesn't exist. Give files, folders, globs, or - for standard input.")
        files = dict.fromkeys(file for match in matches for file in _files_at(Path(match)))
        if not files:
            raise UserError(f"{argument} holds no text files.")
        sources += [TextFile(str(file), argument, file.stat().st_size if file.is_file() else None) for file in files]
    return sources


def _files_at(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if not entry.name.startswith(".") and not _belongs_to_a_dataset(entry):
            yield from _files_at(entry)


def _belongs_to_a_dataset(path: Path) -> bool:
    """Such files are not input. They are there when the output is written into the corpus's folder."""
    if path.suffix not in (".bin", ".idx", ".json") or not path.with_suffix(".bin").is_file():
        return False
    return path.suffix != ".json" or bool(read_metadata(path.with_suffix("")))


@dataclass(frozen=True)
class TextStream:
    text: io.TextIOWrapper
    opening: str  # the first characters, which reading `text` will give again
    position: Callable[[], int]  # bytes read from the disk so far


@contextmanager
def open_text(source: TextFile, encoding: str) -> Iterator[TextStream]:
    file = os.dup(sys.stdin.fileno()) if source.name == STANDARD_INPUT else source.name
    with open(file, "rb", buffering=BUFFER) as raw:  # noqa: PTH123
        try:
            data: Any = next((open_(raw) for magic, open_ in DECOMPRESSORS.items() if _starts(raw, magic)), raw)
            encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if _starts(data, mark)), encoding)
            opening = data.peek(BUFFER)[:1024].decode(encoding, "replace")
            with io.TextIOWrapper(data, encoding, "megabpdec.mark") as text:
                yield TextStream(text, opening, raw.tell if source.size is not None else lambda: 0)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(f"{source} is truncated or damaged ({error}). Copy it again.") from None
        except UnicodeError as error:  # UTF-16 or UTF-32 of unknown byte order
            raise UserError(f"{source} can't be decoded ({error}). Try --encoding {encoding}-le.") from None


def _starts(stream: Any, prefix: bytes) -> bool:
    return bool(stream.peek(len(prefix)).startswith(prefix))


def require_known(encoding: str, given_as: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"{given_as}{encoding} is unknown. Use a name such as utf-8 or cp1252.") from None
