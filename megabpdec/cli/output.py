"""How every command prints: results on standard output, everything else on standard error."""

import json
import sys
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else.")]


def print_error(error: Exception) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def print_facts(facts: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}")
