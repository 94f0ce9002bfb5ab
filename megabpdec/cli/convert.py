"""Commands that take models in and out."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, NewFolder, examples, print_result
from megabpdec.errors import UserError

commands = Typer()


@commands.command(epilog=examples("megabpdec export runs/wiki --output models/wiki"))
def export(
    source: Annotated[
        Path, Argument(metavar="RUN|CHECKPOINT", help="A run's folder, one checkpoint, or an imported model.")
    ],
    output: NewFolder,
    step: Annotated[int | None, Option(min=1, metavar="N", help="A kept step of the run. By default its last.")] = None,
    format: Annotated[Literal["hf", "megatron"], Option(help="hf is Hugging Face's.")] = "hf",
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="Of the written weights.")] = "fp32",
    with_decoder: Annotated[bool, Option("--with-decoder", help="For hf: add decoder.safetensors.")] = False,
    as_encoder: Annotated[
        bool, Option("--as-encoder", help="For hf: write a masked-LM class even if the run can generate.")
    ] = False,
    tensor: Annotated[int, Option(min=1, metavar="N", help="For megatron: tensor-parallel ranks.")] = 1,
    pipeline: Annotated[int, Option(min=1, metavar="N", help="For megatron: pipeline stages.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Write a model for stock transformers or Megatron-LM. Its head and its tokenizer go with it."""
    if format == "hf" and tensor * pipeline > 1:
        raise UserError("Only a Megatron checkpoint is split. Add --format megatron, or drop --tensor and --pipeline.")
    if format == "megatron" and with_decoder:
        raise UserError("Megatron's BERT has no decoder. Leave out --with-decoder.")
    from megabpdec.convert.export import export, export_megatron
    from megabpdec.convert.megatron.checkpoint import Grid

    if format == "megatron":
        print_result(export_megatron(source, output, step, Grid(tensor, pipeline), dtype), as_json)
    else:
        print_result(export(source, output, step, with_decoder, dtype, as_encoder), as_json)


@commands.command("import", epilog=examples("megabpdec import google-bert/bert-base-uncased --output models/bert"))
def import_(
    source: Annotated[str, Argument(metavar="SOURCE", help="A Hugging Face name or folder, or a Megatron checkpoint.")],
    output: NewFolder,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="What a Megatron checkpoint omits, as num_attention_heads=16."),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="The model's tokenizer, if the source has none.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Read a model, and check that we reproduce it. model.init_from, finetune and export all take the result."""
    from megabpdec.convert.export import import_model

    print_result(import_model(source, output, tokenizer, arguments or []), as_json)
