"""Writing a checkpoint that megatron-core's `BertModel` loads: the `torch` format, with its local layers' names."""

import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec.checkpoint.format import TOKENIZER
from megabpdec.convert.megatron.arguments import PADDING, TANH, to_arguments
from megabpdec.convert.megatron.files import LATEST, RANK_FILE, rank_folder
from megabpdec.convert.megatron.names import NEWEST_ORDER, OUR_ORDER, TIED_COPY, TYPES, core_name, reorder_qkv
from megabpdec.convert.pretrained import Pretrained
from megabpdec.errors import UserError
from megabpdec.model.network import WORDS
from megabpdec.model.weights import pair_shapes, random_weights
from megabpdec.parallel.sharding import split_of

log = logging.getLogger(__name__)

ITERATION = "release"  # Megatron starts such a checkpoint at step 0, and looks for no optimizer in it
NEVER = -1e4  # a padding row's logit: no probability, and finite in fp16


class Grid(NamedTuple):
    tensor: int = 1
    pipeline: int = 1


def write_megatron(model: Pretrained, folder: Path, grid: Grid, dtype: torch.dtype) -> None:
    architecture = model.architecture
    _require_expressible(model, grid)
    pair = _pair_head(model)
    multiple = PADDING * grid.tensor
    padded = math.ceil(architecture.vocab_size / multiple) * multiple
    arguments = to_arguments(architecture, model.trained_length) | {
        "padded_vocab_size": padded,
        "bert_binary_head": bool(pair),
        "tensor_model_parallel_size": grid.tensor,
        "pipeline_model_parallel_size": grid.pipeline,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.dropout,
        "params_dtype": dtype,
    }

    def shards(ours: str) -> list[Tensor]:
        whole = pair[ours] if ours in pair else model.read(ours)
        if ".qkv." in ours:
            whole = reorder_qkv(whole, architecture.head_size, OUR_ORDER, NEWEST_ORDER)
        if ours in (WORDS, "head.vocabulary.bias"):
            padding = torch.full((padded - len(whole), *whole.shape[1:]), 0 if ours == WORDS else NEVER)
            whole = torch.cat([whole, padding])
        split = split_of(ours, architecture)
        parts = whole.chunk(grid.tensor, split.dimension) if split else [whole] * grid.tensor
        return [part.to(dtype, copy=True, memory_format=torch.contiguous_format) for part in parts]

    names = [name for name in model.encoder_names() if pair or name != TYPES] + list(pair)
    for stage in range(grid.pipeline):
        tensors = {key: shards(ours) for key, ours in _on_stage(names, stage, grid.pipeline, architecture.layers)}
        for rank in range(grid.tensor):
            weights = {key: parts[rank] for key, parts in tensors.items()}
            content = {"args": Namespace(**arguments), "checkpoint_version": 3.0, "iteration": 0, "model": weights}
            _save(content, folder / ITERATION / rank_folder(rank, stage, grid.pipeline) / RANK_FILE)
    (folder / LATEST).write_text(ITERATION)
    if model.tokenizer:
        model.tokenizer.save(folder / TOKENIZER, model_max_length=model.trained_length)


def _require_expressible(model: Pretrained, grid: Grid) -> None:
    architecture = model.architecture
    if architecture.family != "megatron":
        raise UserError(
            f"{model.name} is of the {architecture.family} family, which Megatron's BERT can't compute: that is "
            "pre-LN, with learned positions and no norm after its embeddings. Only model.family=megatron fits it."
        )
    if not model.has_head or architecture.token_types != 2:
        raise UserError(f"Megatron's BERT has a masked-LM head and 2 token types, and {model.name} doesn't.")
    for option, parts, what, size in (
        ("--tensor", grid.tensor, "heads", architecture.heads),
        ("--tensor", grid.tensor, "MLP features", architecture.mlp),
        ("--pipeline", grid.pipeline, "layers", architecture.layers),
    ):
        if size % parts:
            raise UserError(f"Megatron needs equal shares, and {option} {parts} doesn't divide the {size} {what}.")
    if architecture.activation_in_head == TANH:
        log.info("megatron-core gives this model's head the exact form of GELU. The check bounds the difference.")


def _pair_head(model: Pretrained) -> dict[str, Tensor]:
    """Megatron has token types, a pooler and a binary head together or not at all."""
    if not model.carried and not model.read(TYPES).any():
        return {}
    names, fresh = pair_shapes(model.architecture), random_weights(model.architecture.encoder_only(), seed=0)
    if missing := sorted({name.split(".")[1] for name in names if name not in model.carried}):
        log.warning("Megatron needs a sentence-pair head, so it gets a random %s.", " and ".join(missing))
    return {name: fresh(name) for name in names} | model.carried


def _on_stage(names: list[str], stage: int, stages: int, layers: int) -> Iterator[tuple[str, str]]:
    """Megatron's name and ours for each tensor of a stage, which numbers its layers from 0."""
    for ours in names:
        part, index, *rest = ours.split(".")
        if part == "encoder":
            owner, local = divmod(int(index), layers // stages)
            renumbered = ".".join([part, str(local), *rest])
        else:
            owner, renumbered = 0 if part == "embeddings" else stages - 1, ours
        if owner == stage:
            yield core_name(renumbered), ours
    if 0 < stage == stages - 1:
        yield TIED_COPY, WORDS


def _save(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True)
    try:
        torch.save(content, path)
    except RuntimeError as error:
        raise UserError(f"Can't write {path}. Is the disk full? ({error})") from None
