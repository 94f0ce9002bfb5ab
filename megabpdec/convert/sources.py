"""Opening a pretrained model in any format."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megabpdec.checkpoint.manager import is_run_or_checkpoint, open_checkpoint
from megabpdec.config.schema import ModelConfig
from megabpdec.convert.adapt import with_original_tokenizer
from megabpdec.convert.hf.reading import read_hf
from megabpdec.convert.megatron.checkpoint import read_megatron
from megabpdec.convert.megatron.files import is_megatron
from megabpdec.convert.pretrained import GENERATOR_FOLDER, Pretrained
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError

log = logging.getLogger(__name__)


def open_model(name: str, step: int | None = None, megatron_arguments: Sequence[str] = ()) -> Pretrained:
    """Opens one of our runs or checkpoints, a Megatron checkpoint, or a Hugging Face folder or Hub name."""
    path = Path(name)
    if megatron_arguments and not is_megatron(path):
        raise UserError(f"`{megatron_arguments[0]}` is for a Megatron checkpoint, and {name} isn't one.")
    if is_run_or_checkpoint(path):
        return Pretrained.from_checkpoint(open_checkpoint(path, step, DistContext()))
    if step:
        raise UserError(f"--step is for a MegaBPDec run, and {name} isn't one.")
    if is_megatron(path):
        model = read_megatron(path, megatron_arguments)
        return with_original_tokenizer(model, model.tokenizer, user_confirmed=True) if model.tokenizer else model
    return read_hf(name)


def exported_generator(source: Pretrained) -> str | None:
    """The folder that `export --with-generator` wrote beside a discriminator, if there is one."""
    folder = source.hf_folder
    if not folder:
        return None
    for released in folder.find("*.generator.*"):  # its layout is another tool's, so it is left to the user
        log.warning("%s comes with %s. To continue it, name it as generator.init_from.", source.name, released.name)
    files = folder.find("*", within=folder.path / GENERATOR_FOLDER)
    if not any(file.name == "config.json" for file in files):
        return None
    folder.fetch(files)
    return str(folder.path / GENERATOR_FOLDER)


def open_init_from(config: ModelConfig, dist_ctx: DistContext) -> Pretrained | None:
    """Opens `model.init_from`, if it is set. Every rank must call this."""
    name = config.init_from
    if not name:
        return None
    if is_run_or_checkpoint(Path(name)):
        with_optimizer = "optimizer" in config.init_with
        return Pretrained.from_checkpoint(open_checkpoint(Path(name), config.init_step, dist_ctx, with_optimizer))
    if config.init_step or config.init_with:
        raise UserError(
            f"model.init_step and model.init_with are for a MegaBPDec run, and {name} isn't one. Name a run in "
            "model.init_from, or set them to null to start from that model's weights alone."
        )
    with dist_ctx.one_rank_per_node_first():
        return open_model(name)
