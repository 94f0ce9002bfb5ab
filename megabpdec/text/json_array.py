"""Streaming the values of a JSON array, or of indented objects one after another, with their line numbers."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from megabpdec.errors import UserError
from megabpdec.text import records
from megabpdec.text.records import Record
from megabpdec.text.sources import BUFFER, UNDECODABLE

VISIBLE = re.compile(r"\S")
DECODER = json.JSONDecoder()


def read_json_values(text: TextIO, place: str) -> Iterator[Record]:
    window = _Window(text, place)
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
        raise UserError(f"{place} {window.line}: more follows the array. For JSON Lines, pass --format jsonl.")


class _Window:
    """The part of the text that is in memory. `json` does the parsing; this only keeps it fed."""

    def __init__(self, text: TextIO, place: str) -> None:
        self.text, self.place = text, place
        self.held = ""
        self.start = 0  # of what is still unread in `held`
        self.line = 1  # at `start`

    def next_character(self) -> str:
        """Move to the next visible character and return it, or "" at the end."""
        while not (match := VISIBLE.search(self.held, self.start)):
            self._advance(len(self.held))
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
                value, end = DECODER.raw_decode(self.held, self.start)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (may_be_cut and self._grow()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self.invalid(str(error), self.start) from None
            else:
                if not self._near_end(end) or not self._grow():
                    break
        written = self.held[self.start : end]
        record = Record(self.line, len(written), records.check_decoding(written) or value)
        self._advance(end)
        return record

    def invalid(self, cause: str, position: int) -> UserError:
        line = self.line + self.held.count("\n", self.start, position)
        if any(mark in self.held[position : position + 2] for mark in ("\0", UNDECODABLE)):
            cause = "binary data, or text that needs --encoding"
        return UserError(f"{self.place} {line}: invalid or cut-off JSON ({cause}). Correct the file.")

    def _near_end(self, position: int) -> bool:
        """Whether a number, keyword or escape here may go on in the text that is not yet read."""
        return position > len(self.held) - len("-Infinity")

    def _advance(self, position: int) -> None:
        self.line += self.held.count("\n", self.start, position)
        self.start = position

    def _grow(self) -> bool:
        unread = len(self.held) - self.start
        if unread > records.MAX_RECORD:
            raise UserError(f"{self.place} {self.line}: {records.too_long().problem}.")
        if more := self.text.read(min(max(BUFFER, unread), records.MAX_RECORD + 1 - unread)):
            self.held, self.start = self.held[self.start :] + more, 0
        return bool(more)
