"""Commands that take models in and out."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.logs import log_to_screen

commands = typer.Typer()


class ExportFormat(StrEnum):
    hf = "hf"


@commands.command(epilog="Example: megabpdec export runs/wiki --output models/wiki")
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN|CHECKPOINT", help="A run's folder, or one checkpoint.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")],
    step: Annotated[int | None, typer.Option(min=1, help="A kept step of the run. By default its last.")] = None,
    format: Annotated[ExportFormat, typer.Option(help="hf is Hugging Face's.")] = ExportFormat.hf,
    with_decoder: Annotated[bool, typer.Option("--with-decoder", help="Add decoder.safetensors.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the encoder, its MLM head, its tokenizer and a model card, for stock transformers."""
    from megabpdec.convert.export import export

    log_to_screen()
    print_facts(export(source, output, step, with_decoder), as_json)
