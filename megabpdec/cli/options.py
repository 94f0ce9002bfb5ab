"""The arguments and options that commands share, so that each means the same wherever it stands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as tiny or bpdec-base.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings that replace the config's.")]
NewFolder = Annotated[Path, Option("--output", metavar="DIR", help="A new folder for the result.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]


def examples(*commands: str) -> str:
    """The end of a command's help. `\\b` keeps the lines unwrapped, so that they can be pasted."""
    return "\n".join(["\b", "Examples:" if len(commands) > 1 else "Example:", *(f"  {line}" for line in commands)])
