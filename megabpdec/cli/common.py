"""What the commands share: arguments, printing (results to stdout, errors to stderr) and starting the ranks."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from megabpdec.errors import SharedError
from megabpdec.utils.logging import fact_lines, log_to_screen

if TYPE_CHECKING:
    from megabpdec.distributed.context import DistContext

ConfigName = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file, or the name of a preset such as tiny or bpdec-base.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Settings that override the config, such as train.steps=100.")
]
NewFolder = Annotated[Path, Option("--output", metavar="DIR", help="The folder to write. It must be new or empty.")]
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON, with nothing else on stdout.")]


def examples(*commands: str) -> str:
    """The end of a command's help. `\\b` keeps the lines unwrapped, so that they can be pasted."""
    return "\n".join(["\b", "Examples:" if len(commands) > 1 else "Example:", *(f"  {line}" for line in commands)])


def print_error(error: Exception | str) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def print_result(result: Any, as_json: bool, lines: Iterable[str] | None = None) -> None:
    """Print `result` as JSON, or else print `lines`, which by default list its names and values."""
    print(json.dumps(result) if as_json else "\n".join(fact_lines(result) if lines is None else lines))


@contextmanager
def on_every_rank() -> Iterator["DistContext"]:
    """Join the job's other ranks. If all of them fail with the same error, only rank 0 prints it."""
    from megabpdec.distributed.context import init_distributed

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
