"""Turning bytes into text. Every text file that a user gives us is decoded here."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import webencodings

from megabpdec.errors import UserError

# Undecodable bytes become a character that no valid text holds, so that an error can name their line.
UNDECODABLE = "\udcff"
codecs.register_error("megabpdec.mark", lambda error: (UNDECODABLE, error.end))

UTF32_MARKS = {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"}


def decode(blocks: Iterable[bytes], encoding: str = "utf-8") -> Iterator[str]:
    """Decode by the byte-order mark, or else by `encoding`. CRLF and CR become LF."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    if first[:4] in UTF32_MARKS:  # webencodings would take it for UTF-16's
        first, encoding = first[4:], UTF32_MARKS[first[:4]]
    # Python's codec, since on the web names such as latin-1 and ascii mean cp1252.
    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    texts, _ = webencodings.iter_decode(chain([first], blocks), fallback, errors="megabpdec.mark")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, texts)
    yield newlines.decode("", final=True)


def read_text(path: Path, lenient: bool = False) -> str:
    """A small file's text. Bytes that can't be decoded are an error, or become U+FFFD if `lenient`."""
    text = "".join(decode([path.read_bytes()]))
    if UNDECODABLE in text and not lenient:
        line = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise UserError(f"{path} line {line} is not UTF-8 text. Save the file as UTF-8.")
    return text.replace(UNDECODABLE, "\ufffd")


def require_known_encoding(encoding: str, given_as: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"{given_as}{encoding} is unknown. Use a name such as utf-8 or cp1252.") from None
