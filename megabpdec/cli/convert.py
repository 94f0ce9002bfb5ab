"""The `export` and `import` commands: converting models to and from Hugging Face's and Megatron-LM's formats."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, NewFolder, examples, print_result
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

commands = Typer()


@commands.command(
    epilog=examples(
        "megabpdec export runs/wiki --output models/wiki",
        "megabpdec export runs/wiki --average best,last --output models/wiki",
    )
)
def export(
    source: Annotated[Path, Argument(metavar="RUN|CHECKPOINT", help="A run, a checkpoint, or an imported model.")],
    output: NewFolder,
    step: Annotated[str | None, Option(metavar="N|best", help="Step to export. Default: the newest.")] = None,
    average: Annotated[
        str | None,
        Option(metavar="STEPS", help="Export the mean of these checkpoints: steps, best, last or last:N, with commas."),
    ] = None,
    format: Annotated[Literal["hf", "megatron"], Option(help="Hugging Face's format, or Megatron-LM's.")] = "hf",
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="Precision of the exported weights.")] = "fp32",
    with_decoder: Annotated[bool, Option("--with-decoder", help="For hf: add decoder.safetensors.")] = False,
    with_generator: Annotated[
        bool, Option("--with-generator", help="For hf: add generator/, the generator of replaced-token detection.")
    ] = False,
    as_encoder: Annotated[
        bool, Option("--as-encoder", help="For hf: export a masked LM even if the model could generate text.")
    ] = False,
    tensor: Annotated[int, Option(min=1, metavar="N", help="For megatron: the tensor-parallel size.")] = 1,
    pipeline: Annotated[int, Option(min=1, metavar="N", help="For megatron: the number of pipeline stages.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Export a model for Hugging Face or Megatron-LM. Its head and its tokenizer are included."""
    if step is not None and average is not None:
        raise UserError("--step and --average both choose checkpoints. Give one of them.")
    if format == "hf" and tensor * pipeline > 1:
        raise UserError("--tensor and --pipeline apply only to Megatron checkpoints. Add --format megatron.")
    for part, is_wanted in (("decoder", with_decoder), ("generator", with_generator)):
        if format == "megatron" and is_wanted:
            raise UserError(f"Megatron's BERT has no {part}. Leave out --with-{part}.")
    if format == "megatron" and as_encoder:
        log.warning("--as-encoder has no effect: a Megatron checkpoint always holds the encoder.")
    from megabpdec.convert.average import parse_step
    from megabpdec.convert.export import export, export_megatron
    from megabpdec.convert.megatron.checkpoint import MegatronLayout

    chosen = None if step is None else parse_step(step)
    if format == "megatron":
        print_result(export_megatron(source, output, chosen, MegatronLayout(tensor, pipeline), dtype, average), as_json)
    else:
        print_result(export(source, output, chosen, with_decoder, dtype, as_encoder, average, with_generator), as_json)


@commands.command("import", epilog=examples("megabpdec import google-bert/bert-base-uncased --output models/bert"))
def import_(
    source: Annotated[str, Argument(metavar="SOURCE", help="A Hugging Face name or folder, or a Megatron checkpoint.")],
    output: NewFolder,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="Arguments that a Megatron checkpoint lacks, e.g. num_attention_heads=16."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME_OR_DIR", help="The model's tokenizer, or an extension of it."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Import and verify a Hugging Face or Megatron-LM model. The result is a Hugging Face folder."""
    from megabpdec.convert.export import import_model

    print_result(import_model(source, output, tokenizer, arguments or []), as_json)
