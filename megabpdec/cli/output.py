"""How every command prints: results on standard output, everything else on standard error."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from megabpdec.tables import fact_lines


def print_error(error: Exception | str) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def print_result(result: Any, as_json: bool, lines: Iterable[str] | None = None) -> None:
    """People get `lines`, which by default list the result's facts."""
    print(json.dumps(result) if as_json else "\n".join(fact_lines(result) if lines is None else lines))
