"""A stream of bytes as text: its blocks or its lines, with a check for what could not be decoded."""

import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from megabpdec.errors import UserError
from megabpdec.readers.records import Record, SkipRecord
from megabpdec.readers.streams import BUFFER, ByteStream
from megabpdec.utils.text import UNDECODABLE, decode, require_known_encoding

log = logging.getLogger(__name__)

MAX_RECORD = 128_000_000  # characters
CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x1a]+")
MAX_CONTROL_SHARE = 0.02  # random bytes have 0.08


def too_long() -> SkipRecord:
    return SkipRecord("too long", f"the record is over the limit of {MAX_RECORD:,} characters. Split it up")


class TextStream:
    """Can be read once, through `blocks`, `lines` or `records`. Every line break has become LF."""

    def __init__(self, stream: ByteStream, encoding: str, setting: str) -> None:
        """`setting` is what the user writes before an encoding's name, such as "data.encoding="."""
        require_known_encoding(encoding, setting)
        self.name, self.setting = stream.name, setting
        if stream.kind is not None:
            raise UserError(f"{self.name} is not text, but {stream.kind} data. Unpack it, or correct its suffix.")
        blocks = filter(None, decode(iter(partial(stream.read, BUFFER), b""), encoding))
        try:
            self.opening = next(blocks, "")  # the first block, which reading will give again
        except UnicodeError as error:  # UTF-16 or UTF-32 of unknown byte order
            raise UserError(f"{self.name} can't be decoded ({error}). Try {setting}{encoding}-le.") from None
        self.blocks = chain([self.opening], blocks)
        if self._is_binary():
            advice = f"Convert it or leave it out. If it is UTF-16 without a byte-order mark, use {setting}utf-16-le"
            raise UserError(f"{self.location(1)}: the file is binary, not text. {advice}.")
        if _garbles_utf8(stream.opening, self.opening):
            log.warning(f"{self.name} looks like UTF-8, so {setting}{encoding} may garble its letters.")

    def _is_binary(self) -> bool:
        sample = self.opening[:8192]
        if self.check(sample) is None:
            return False
        # A format that stores its texts as they are, such as TFRecord or MessagePack, puts numbers before the first.
        start = sample.lstrip("\0\n").partition("\n")[0][:32]
        if "\0\0" in start or (UNDECODABLE in start and CONTROL_CHARACTERS.search(start)):
            return True
        rest, runs = CONTROL_CHARACTERS.subn("", sample)  # a run counts once, as a crash may leave zeros in a text
        return runs > max(4, MAX_CONTROL_SHARE * len(rest))

    def location(self, line: int) -> str:
        return f"{self.name} line {line}"

    def check(self, text: str) -> SkipRecord | None:
        """What is wrong with a part of this file, if it was not decoded properly."""
        if "\0" in text:
            problem = f"it holds NUL bytes, so it is binary or UTF-16. For UTF-16, use {self.setting}utf-16-le"
            return SkipRecord("invalid encoding", problem)
        if UNDECODABLE in text:
            problem = f"it is not valid UTF-8, or not in the encoding given. Name the right one: {self.setting}cp1252"
            return SkipRecord("invalid encoding", problem)
        return None

    def records(self) -> Iterator[Record]:
        """Every line without its line break, or a `SkipRecord` in its place."""
        for number, line in enumerate(self._split(), start=1):
            if line is None:
                yield Record(number, MAX_RECORD, too_long())
            else:
                yield Record(number, len(line) + 1, self.check(line) or line)

    def lines(self) -> Iterator[str]:
        """Every line with its line break. The caller must `check` them."""
        for number, line in enumerate(self._split(), start=1):
            if line is None:
                raise UserError(f"{self.location(number)}: {too_long().problem}.")
            yield line + "\n"

    def _split(self) -> Iterator[str | None]:
        """The lines, with None for one that is too long to keep."""
        pieces: list[str] = []  # of the line that the last block left unfinished
        size = 0
        for block in self.blocks:
            first, *others = block.split("\n")
            size += len(first)
            if size <= MAX_RECORD:
                pieces.append(first)
            if others:
                yield _finish(pieces, size)
                pieces = [others.pop()]
                size = len(pieces[0])
                # Files that were joined with `cat` keep their byte-order marks.
                yield from (line.removeprefix("\ufeff") for line in others) if "\ufeff" in block else others
        if size:
            yield _finish(pieces, size)


def _garbles_utf8(data: bytes, text: str) -> bool:
    """Whether `data` is UTF-8 with letters beyond ASCII, and `text` is something else."""
    as_utf8 = next(decode([data]))
    return not (as_utf8.isascii() or UNDECODABLE in as_utf8 or "\0" in as_utf8 or as_utf8 == text)


def _finish(pieces: list[str], size: int) -> str | None:
    return "".join(pieces).removeprefix("\ufeff") if size <= MAX_RECORD else None
