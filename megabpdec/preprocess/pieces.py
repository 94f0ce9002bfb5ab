"""Cutting a long text into pieces that can be tokenized one by one."""

from collections.abc import Iterator

import regex

LAST_WORD_BREAK = regex.compile(r"(?r)(?<=[\p{L}\p{M}!-~]) ")
LAST_PAUSE = regex.compile(r"(?r)(?<=\p{L})[\s\p{P}]")


def bounded_pieces(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters, cut after a word, or before punctuation in text without spaces."""
    start = 0
    while len(text) - start > limit:
        window = (text, start + 1, start + limit)
        found = LAST_WORD_BREAK.search(*window) or LAST_PAUSE.search(*window)
        cut = found.start() if found else start + limit
        yield text[start:cut]
        start = cut
    yield text[start:]
