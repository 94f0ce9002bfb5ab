"""Reading users' data files, for both corpora and labelled data.

streams.py decompresses a file and text_stream.py decodes it. Then json_values.py or delimited.py parses it.

A *record* is a line, a JSON value or a table's row. Readers yield a bad record in its place and go on, so that the
caller can stop, list it or skip it. This file imports nothing slow, so that `--help` can use it.
"""

import posixpath
from pathlib import PurePath
from typing import Literal

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]

FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bgz", ".bz2", ".xz", ".zst", ".zstd")


def plain_name(name: str | PurePath) -> PurePath:
    """A file's name in lower case, without its folder or a suffix of compression."""
    path = PurePath(PurePath(name).name.lower())
    return PurePath(path.stem) if path.suffix in COMPRESSED_SUFFIXES else path


def named_format(name: str | PurePath) -> Format | None:
    # Not with `pathlib`, which interns every name that it sees: an archive may have millions.
    stem, suffix = posixpath.splitext(str(name).lower())
    return FORMATS.get(posixpath.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix)
