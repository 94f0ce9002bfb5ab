"""The JSON reader: JSON Lines, an array, or values that follow one another.

Every layout is parsed by Python's `json`, so that they agree on every value. `ijson` could stream an array, but it
refuses NaN, changes half of a surrogate pair in silence, and gives no line in its errors.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from megabpdec.errors import UserError
from megabpdec.readers.records import Record, SkipRecord
from megabpdec.readers.text_stream import MAX_RECORD, TextStream, too_long

VISIBLE = re.compile(r"[^\s\ufeff]")
DECODER = json.JSONDecoder()
JSON_STRING = r'"(\\.|[^"\\\n])*+"\s*'
JSON_OPENING = re.compile(
    rf"\s*(\[\s*)?\{{\s*{JSON_STRING}:"  # an object, or an array of them
    rf'|\s*(\[\s*){{1,2}}{JSON_STRING}(,\s*"|\][ \],]*(\n|$))'  # an array of strings, or of lists of them
)


def starts_as_json(opening: str, expects_text: bool) -> bool:
    """Whether the text starts with JSON, and doesn't go on in words."""
    if not JSON_OPENING.match(opening):
        return False
    opening = opening.lstrip()
    try:
        value, end = DECODER.raw_decode(opening)
    except (RecursionError, ValueError):  # longer than the opening, or damaged
        return True
    may_be_json_lines = isinstance(value, dict) and not expects_text  # whose second line may be a bad record
    return not opening[end:].lstrip(" " if may_be_json_lines else None)[:1].isalnum()


def is_json_lines(opening: str, named_jsonl: bool) -> bool:
    """Whether JSON that starts like this has a value on each line. Both kinds are often given the other's suffix."""
    first, _, rest = opening.lstrip().partition("\n")
    first, second = first.strip(), rest.lstrip().partition("\n")[0]
    if first.startswith("[") and (not named_jsonl or first[1:].lstrip()[:1] in ("", "{")):
        return False
    has_record_below = isinstance(parse_line(second), dict)  # then the first line may be just a bad record
    try:
        _, end = DECODER.raw_decode(first)
    except (RecursionError, ValueError):
        goes_on = first == "{" if named_jsonl else first.endswith(("{", "[", ",", ":"))
        return has_record_below or not (goes_on and second)
    return (named_jsonl and has_record_below) or not first[end:].lstrip().startswith("{")


def json_lines(text: TextStream) -> Iterator[Record]:
    """The lines that aren't blank, not yet parsed, so that a task can skip quickly over other shards' lines."""
    for record in text.records():
        if record.content and not (isinstance(record.content, str) and record.content.isspace()):
            yield record


def parse_line(line: str | SkipRecord) -> Any:
    """The value of one of `json_lines`, or a `SkipRecord`."""
    if isinstance(line, SkipRecord):
        return line
    try:
        return DECODER.decode(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (RecursionError, ValueError) as error:  # nested, or a number, beyond Python's limits
        problem = str(error)
    return SkipRecord("invalid JSON", f"the line is not one whole JSON value ({problem}). Correct it")


def check_surrogates(text: str) -> SkipRecord | None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return SkipRecord("invalid encoding", "the text holds half of a surrogate pair. Correct it")
    return None


def json_values(text: TextStream) -> Iterator[Record]:
    """The items of an array, or values that follow one another. After a syntax error, no next one can be found."""
    window = _Window(text)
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
        advice = "If it is JSON Lines, name it .jsonl, or for a corpus pass --format jsonl"
        raise UserError(f"{text.location(window.line)}: more follows the array. {advice}.")


class _Window:
    """A sliding buffer over the text, from which `json` parses one value at a time."""

    def __init__(self, text: TextStream) -> None:
        self.text = text
        self.buffer = ""
        self.start = 0  # of what is still unread in `buffer`
        self.line = 1  # at `start`

    def next_character(self) -> str:
        """Move to the next visible character and return it, or "" at the end."""
        while not (match := VISIBLE.search(self.buffer, self.start)):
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
        record = Record(self.line, len(raw), self.text.check(raw) or value)
        self._advance(end)
        return record

    def invalid(self, cause: str, position: int) -> UserError:
        location = self.text.location(self.line + self.buffer.count("\n", self.start, position))
        undecodable = self.text.check(self.buffer[position : position + 2])
        problem = undecodable.problem if undecodable else f"invalid or cut-off JSON ({cause}). Correct the file"
        return UserError(f"{location}: {problem}.")

    def _near_end(self, position: int) -> bool:
        """Whether a number, keyword or escape here may go on in the text that is not yet read."""
        return position > len(self.buffer) - len("-Infinity")

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.start, position)
        self.start = position

    def _grow(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        unread = self.buffer[self.start :]
        if len(unread) > MAX_RECORD:
            raise UserError(f"{self.text.location(self.line)}: {too_long().problem}.")
        blocks, size = [], len(unread)
        for block in self.text.blocks:
            blocks.append(block)
            size += len(block)
            if size > min(2 * len(unread), MAX_RECORD):
                break
        if blocks:
            self.buffer, self.start = "".join([unread, *blocks]), 0
        return bool(blocks)
