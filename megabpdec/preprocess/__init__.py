"""From raw text to tokenizers and tokenized datasets. Start reading at job.py.

This file has the commands' options. It imports nothing slow, so that `--help` can use it.
"""

from dataclasses import dataclass
from typing import Literal

from megabpdec.readers import Format

TokenizerKind = Literal["wordpiece", "bpe", "sentencepiece"]
DocumentUnit = Literal["line", "block", "file"]

MAX_VOCAB_SIZE = 1 << 22  # the trainers allocate memory for every entry before they look at the text
MAX_SENTINELS = 1 << 16
MAX_SHARDS = 99_999  # a shard's name has five digits
MAX_LOST = 0.1  # of the text. Tweets with emoji pass with an English tokenizer, and Hindi without vowel signs doesn't


@dataclass(frozen=True)
class ReadOptions:
    """How files become documents."""

    format: Format | None = None  # None: go by each file's name
    key: str = "text"  # the JSON key or table column that holds the text
    documents: DocumentUnit | None = None  # what a document is in plain text. None: assume a line
    encoding: str = "utf-8"  # of files without a byte-order mark
    skip_bad: bool = False
