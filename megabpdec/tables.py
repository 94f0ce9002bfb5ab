"""Tables that read well both in a terminal and in a document."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any


def table_lines(head: Sequence[str], body: Iterable[Sequence[object]]) -> Iterator[str]:
    rows = [list(map(str, row)) for row in body]
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for line in (head, ["-" * width for width in widths], *rows):
        yield "| " + " | ".join(map(str.ljust, line, widths)) + " |"


def in_units(value: float) -> str:
    """Three digits and an SI prefix, such as 5.12M."""
    for prefix in ("", *"kMGTPEZ"):  # noqa: B007
        if abs(value) < 999.5:
            break
        value /= 1000
    return f"{value:.3g}{prefix}"


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    width = max(map(len, facts))
    for name, value in facts.items():
        yield f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}"
