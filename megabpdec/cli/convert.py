"""Commands that take models in and out."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.errors import UserError
from megabpdec.logs import log_to_screen

commands = typer.Typer()


class ExportFormat(StrEnum):
    hf = "hf"
    megatron = "megatron"


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


Output = Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")]


@commands.command(epilog="Example: megabpdec export runs/wiki --output models/wiki")
def export(
    source: Annotated[
        Path, typer.Argument(metavar="RUN|CHECKPOINT", help="A run's folder, one checkpoint, or an imported model.")
    ],
    output: Output,
    step: Annotated[int | None, typer.Option(min=1, help="A kept step of the run. By default its last.")] = None,
    format: Annotated[ExportFormat, typer.Option(help="hf is Hugging Face's.")] = ExportFormat.hf,
    dtype: Annotated[Dtype, typer.Option(help="Of the written weights.")] = Dtype.fp32,
    with_decoder: Annotated[bool, typer.Option("--with-decoder", help="For hf: add decoder.safetensors.")] = False,
    as_encoder: Annotated[
        bool, typer.Option("--as-encoder", help="For hf: write a masked-LM class even if the run can generate.")
    ] = False,
    tensor: Annotated[int, typer.Option(min=1, help="For megatron: tensor-parallel ranks.")] = 1,
    pipeline: Annotated[int, typer.Option(min=1, help="For megatron: pipeline stages.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Write the model, its head and its tokenizer, for stock transformers or for Megatron-LM."""
    if format == ExportFormat.hf and tensor * pipeline > 1:
        raise UserError("Only a Megatron checkpoint is split. Add --format megatron, or drop --tensor and --pipeline.")
    if format == ExportFormat.megatron and with_decoder:
        raise UserError("Megatron's BERT has no decoder. Leave out --with-decoder.")
    from megabpdec.convert.export import export, export_megatron
    from megabpdec.convert.megatron.writing import Grid

    log_to_screen()
    if format == ExportFormat.megatron:
        print_facts(export_megatron(source, output, step, Grid(tensor, pipeline), dtype), as_json)
    else:
        print_facts(export(source, output, step, with_decoder, dtype, as_encoder), as_json)


@commands.command("import", epilog="Example: megabpdec import google-bert/bert-base-uncased --output models/bert")
def import_(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A Hugging Face name or folder, or a Megatron checkpoint.")
    ],
    output: Output,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="What a Megatron checkpoint omits, as num_attention_heads=16."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="The model's tokenizer, if the source has none.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that we reproduce a model, and write it as a folder for model.init_from, finetune and export."""
    from megabpdec.convert.export import import_model

    log_to_screen()
    print_facts(import_model(source, output, tokenizer, arguments or []), as_json)
