"""Telling which kind of model a name or a path is."""

from collections.abc import Sequence
from pathlib import Path

from megabpdec.checkpoint.manager import is_ours, open_checkpoint
from megabpdec.config import Config
from megabpdec.convert.adapt import with_own_tokenizer
from megabpdec.convert.hf.model import read_hf
from megabpdec.convert.megatron.checkpoint import read_megatron
from megabpdec.convert.megatron.files import is_megatron
from megabpdec.convert.pretrained import Pretrained
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError


def open_model(name: str, step: int | None = None, megatron_arguments: Sequence[str] = ()) -> Pretrained:
    path = Path(name)
    if megatron_arguments and not is_megatron(path):
        raise UserError(f"`{megatron_arguments[0]}` is for a Megatron checkpoint, and {name} isn't one.")
    if is_ours(path):
        return Pretrained.of(open_checkpoint(path, step, DistContext()))
    if step:
        raise UserError(f"--step needs one of our runs, and {name} isn't one.")
    if is_megatron(path):
        model = read_megatron(path, megatron_arguments)
        return with_own_tokenizer(model, model.tokenizer, is_vouched_for=True) if model.tokenizer else model
    if path.exists() and not (path / "config.json").is_file():
        raise UserError(
            f"{name} is neither a run's folder nor a checkpoint, ours or Megatron's, "
            "nor a Hugging Face folder with a config.json."
        )
    return read_hf(name)


def open_source(config: Config, dist_ctx: DistContext) -> Pretrained | None:
    model = config.model
    if not model.init_from:
        return None
    if is_ours(Path(model.init_from)):
        with_optimizer = "optimizer" in model.init_with
        return Pretrained.of(open_checkpoint(Path(model.init_from), model.init_step, dist_ctx, with_optimizer))
    if model.init_step or model.init_with:
        raise UserError(f"model.init_step and model.init_with need one of our runs, and {model.init_from} isn't one.")
    with dist_ctx.one_rank_per_node_first():
        return open_model(model.init_from)
