# TEMP-SHIM
# ruff: noqa
import csv
from megabpdec.preprocess.chunks import CHUNK_SIZE, Chunk
from megabpdec.preprocess.corpus import Corpus, CorpusChunk, Shard, parse_shard
from megabpdec.readers.records import Record, SkipRecord, find_key
from megabpdec.readers.text import MAX_RECORD
from megabpdec.readers.delimited import SEPARATORS
from typing import Any


def read_lines(text: Any) -> Any:
    for r in text.records():
        yield r._replace(content=r.content + "\n") if isinstance(r.content, str) else r


def header_candidates(lines: list[str], separators: str) -> list[tuple[int, str, list[str]]]:
    return [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines[:20], start=1)
        for separator in separators
        if line.strip()
    ]
