"""What every reader yields, and how a record becomes a document or a counted skip."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from megabpdec.errors import UserError
from megabpdec.text.options import ReadOptions
from megabpdec.text.sources import UNDECODABLE

MAX_RECORD = 128_000_000  # characters

Document = str | list[str]  # a text, or its sentences


class Skip(Exception):
    """A record that gives no document. One with a `problem` is bad, and stops the job unless --skip-bad."""

    def __init__(self, reason: str, problem: str = "") -> None:
        self.reason = reason
        self.problem = problem


class JsonLine(NamedTuple):
    """Parsed only when needed, so that a task passes quickly over the lines of other tasks."""

    text: str


class Record(NamedTuple):
    line: int  # the row, in a Parquet file
    size: int  # in characters, roughly
    content: Any  # a Skip, a JsonLine, or a value as JSON has them


def too_long() -> Skip:
    return Skip("too long", f"the record is over the limit of {MAX_RECORD:,} characters. Split it up")


def read_lines(text: TextIO) -> Iterator[Record]:
    """Every line with its line break, or a Skip in its place."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            yield Record(number, MAX_RECORD, too_long())
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
        else:  # files joined with `cat` keep their byte-order marks
            yield Record(number, len(line), check_decoding(line) or line.removeprefix("\ufeff"))


def check_decoding(text: str) -> Skip | None:
    if "\0" in text:
        problem = "it holds NUL bytes, so it is binary or UTF-16. For UTF-16, pass --encoding utf-16-le"
        return Skip("invalid encoding", problem)
    if UNDECODABLE in text:
        problem = "it is not valid UTF-8, or not in the --encoding given. Name the right one (such as cp1252)"
        return Skip("invalid encoding", problem)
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


def documents_in(
    records: Iterable[Record], place: str, reading: ReadOptions, skipped: Counter[str]
) -> Iterator[Document]:
    """The records' documents. `place` is what a message puts before a record's number."""
    for record in records:
        try:
            yield _document(record.content, reading.key)
        except Skip as skip:
            if skip.problem and not reading.skip_bad:
                raise UserError(
                    f"{place} {record.line}: {skip.problem}, or pass --skip-bad to skip and count it."
                ) from None
            skipped[skip.reason] += 1


def _document(value: Any, key: str) -> Document:
    if isinstance(value, Skip):
        raise value
    if isinstance(value, JsonLine):
        value = _parse(value.text)
    if isinstance(value, dict):
        if (found := find_key(value, key)) is None:
            raise Skip("missing key", missing_key(value, key))
        value = value[found]
    if value is None:
        raise Skip("null")

    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise Skip("not text", f"expected a string or a list of strings, not {repr(text)[:60]}. Correct it")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Skip("invalid encoding", "the text holds half of a surrogate pair. Correct it") from None
    if not any(text and not text.isspace() for text in texts):
        raise Skip("empty")
    return value


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (RecursionError, ValueError) as error:  # nested, or a number, beyond Python's limits
        problem = str(error)
    raise Skip("invalid JSON", f"the line is not one whole JSON value ({problem}). Correct it")
