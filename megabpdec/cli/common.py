"""The arguments and options that commands share, so that each means the same wherever it stands.

How every command prints: results on standard output, everything else on standard error.

What commands share when a launcher may have started several of them.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from megabpdec.utils.logging import fact_lines, log_to_screen

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as tiny or bpdec-base.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings that replace the config's.")]
NewFolder = Annotated[Path, Option("--output", metavar="DIR", help="A new folder for the result.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]


def examples(*commands: str) -> str:
    """The end of a command's help. `\\b` keeps the lines unwrapped, so that they can be pasted."""
    return "\n".join(["\b", "Examples:" if len(commands) > 1 else "Example:", *(f"  {line}" for line in commands)])


def print_error(error: Exception | str) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def print_result(result: Any, as_json: bool, lines: Iterable[str] | None = None) -> None:
    """People get `lines`, which by default list the result's facts."""
    print(json.dumps(result) if as_json else "\n".join(fact_lines(result) if lines is None else lines))


if TYPE_CHECKING:
    from megabpdec.distributed.context import DistContext


@contextmanager
def on_every_rank() -> Iterator["DistContext"]:
    """An error that all ranks have is printed by one."""
    from megabpdec.distributed.context import SharedError, init_distributed

    with init_distributed() as dist_ctx:
        log_to_screen(dist_ctx.is_main)
        try:
            yield dist_ctx
            return
        except SharedError as error:
            if dist_ctx.is_main:
                print_error(error)
            dist_ctx.barrier()  # launchers kill the other ranks as soon as one exits
    raise typer.Exit(1)
