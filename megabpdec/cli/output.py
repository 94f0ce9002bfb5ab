"""How every command prints: results on standard output, everything else on standard error."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def print_error(error: Exception | str) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def print_result(result: Any, as_json: bool, lines: Iterable[str] | None = None) -> None:
    """People get `lines`, which by default list the result's facts."""
    print(json.dumps(result) if as_json else "\n".join(fact_lines(result) if lines is None else lines))


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    width = max(map(len, facts))
    for name, value in facts.items():
        yield f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}"
