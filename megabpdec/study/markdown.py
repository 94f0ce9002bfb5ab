"""Tables that read well both in a terminal and in a document."""

from collections.abc import Iterator, Sequence


def table_lines(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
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
