"""A labelled file as decoded lines."""

from collections.abc import Iterator
from pathlib import Path

from megabpdec.errors import UserError
from megabpdec.text import records
from megabpdec.text.sources import TextFile, open_text, require_known


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its line break. The file may be compressed, and a byte-order mark overrides the encoding."""
    require_known(encoding, "data.encoding=")
    with open_text(TextFile(str(path), str(path), None), encoding) as stream:
        for number, _, line in records.read_lines(stream.text):
            if not isinstance(line, records.Skip):
                yield line
            elif line.reason == "too long":
                raise UserError(f"{path} line {number}: {line.problem}.")
            else:
                raise UserError(
                    f"{path} line {number} is not {encoding} text. Save the file as UTF-8, "
                    "or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16-le."
                )
