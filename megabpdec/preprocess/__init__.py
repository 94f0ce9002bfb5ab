"""The choices that the text commands offer. Nothing heavy is imported here, so `--help` can use it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["wordpiece", "bpe", "sentencepiece"]
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
Unit = Literal["line", "block", "file"]

MAX_VOCAB_SIZE = 1 << 22  # the trainers set aside memory for every entry before they look at the text
MAX_SENTINELS = 1 << 16
MAX_SHARDS = 99_999  # a shard's name has five digits


@dataclass(frozen=True)
class ReadOptions:
    """How files become documents."""

    format: Format | None = None  # None: by each file's name
    key: str = "text"  # the JSON key or table column
    documents: Unit | None = None  # in plain text. None: a line is assumed
    encoding: str = "utf-8"  # of files without a byte-order mark
    skip_bad: bool = False
