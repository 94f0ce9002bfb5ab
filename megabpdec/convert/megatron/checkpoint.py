"""From a Megatron checkpoint of any split to whole tensors under our names.

Writing a checkpoint that megatron-core's `BertModel` loads: the `torch` format, with its local layers' names.
"""

import logging
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec.checkpoint.format import TOKENIZER
from megabpdec.convert.hf.files import has_tokenizer
from megabpdec.convert.megatron import mapping as names
from megabpdec.convert.megatron.files import LATEST, RANK_FILE, Tensors, rank_folder, read_contents, reading
from megabpdec.convert.megatron.mapping import (
    NEWEST_ORDER,
    OUR_ORDER,
    PADDING,
    TANH,
    TIED_COPY,
    TYPES,
    complete,
    core_name,
    reorder_qkv,
    respelled,
    to_architecture,
    to_arguments,
    trained_length,
)
from megabpdec.convert.pretrained import Pretrained, Stored, cannot_reproduce, read_provenance
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.distributed.tensor_parallel import split_of
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import pair_shapes, random_weights, shapes
from megabpdec.model.model import WORDS

log = logging.getLogger(__name__)


NOT_WEIGHTS = re.compile(r"_extra_state|optimizer\.|rng_state|rerun_state")
LAYER = re.compile(r"(?<=^encoder\.layers\.)\d+")
APPENDED_TOKENS = 2  # by Megatron's WordPiece tokenizer, before the padding

Shards = dict[str, list[Stored]]  # by core's name, then by tensor-parallel rank


def read_megatron(path: Path, given_arguments: Sequence[str] = ()) -> Pretrained:
    name, contents = str(path), read_contents(path)
    arguments = complete(contents.arguments, given_arguments, name)
    spelt = {key for chunk in contents.chunks for key in chunk[0]}
    is_legacy, width = any("query_key_value" in key for key in spelt), len(contents.chunks[0])
    shards = _by_core_name(contents.chunks)
    architecture = to_architecture(arguments, is_legacy, name, **_sizes(shards, name))
    _check_shards(shards, architecture, width, name)
    qkv_order = names.QKV_ORDERS[min(2, int(contents.version))] if is_legacy else names.NEWEST_ORDER
    # Under this spelling, the head's norm never stored its gain less 1.
    plain_gains = ["head.norm.weight"] if "lm_head.layernorm.weight" in spelt else []

    def join(ours: str, key: str) -> Tensor:
        with reading(path):
            parts = [shard.read() for shard in shards[key]]
        if ".qkv." in ours:
            whole = torch.cat([reorder_qkv(part, architecture.head_size, qkv_order, "hkf") for part in parts])
            return reorder_qkv(whole, architecture.head_size, "hkf", names.OUR_ORDER)
        if split := split_of(ours, architecture):
            return torch.cat(parts, split.dimension)
        if all(torch.allclose(parts[0], part, rtol=0, atol=0, equal_nan=True) for part in parts[1:]):
            return parts[0]
        if not arguments.get("average_copies"):
            remedy = "To take their mean, give `megabpdec import` average_copies=true"
            raise cannot_reproduce(name, f"the tensor ranks' copies of {key} have drifted apart. {remedy}")
        return torch.stack(parts).mean(0)

    def read(ours: str) -> Tensor:
        if ours == TYPES and core_name(ours) not in shards:
            return torch.zeros(shapes(architecture)[ours])
        is_gain_less_one = arguments["apply_layernorm_1p"] and ours.endswith("norm.weight") and ours not in plain_gains
        return join(ours, core_name(ours)) + 1 if is_gain_less_one else join(ours, core_name(ours))

    if TIED_COPY in shards and not torch.equal(join(WORDS, TIED_COPY), read(WORDS)):
        raise cannot_reproduce(name, "its output matrix differs from its word embeddings, and ours are tied")
    for ours in shapes(architecture):
        if width > 1 and not split_of(ours, architecture):
            read(ours)  # so that every rank of a run refuses differing copies, and at its start
    beside = next(filter(has_tokenizer, (path / TOKENIZER, path)), None)
    ranks, length = arguments.get("tensor_model_parallel_size", width), trained_length(arguments, architecture)
    return Pretrained(
        name,
        architecture,
        read,
        carried={ours: read(ours) for ours in pair_shapes(architecture) if core_name(ours) in shards},
        tokenizer=load_tokenizer(str(beside)) if beside else None,
        dropout=arguments.get("hidden_dropout", 0.1),
        most_padding=arguments.get("make_vocab_size_divisible_by", PADDING) * ranks + APPENDED_TOKENS,
        provenance=read_provenance(path, length).model_copy(update={"trained_length": length}),
    )


def _by_core_name(chunks: list[list[Tensors]]) -> Shards:
    """Each chunk numbers its layers from 0."""
    shards: Shards = {}
    for chunk in chunks:
        first = _count_layers(shards)
        for tensors in chunk:
            for key in (key for key in tensors if not NOT_WEIGHTS.search(key)):
                core = respelled(key)
                if layer := LAYER.search(core):
                    core = LAYER.sub(str(first + int(layer[0])), core)
                shards.setdefault(core, []).append(tensors[key])
    return shards


def _count_layers(shards: Shards) -> int:
    return len({layer[0] for key in shards if (layer := LAYER.search(key))})


def _sizes(shards: Shards, name: str) -> dict[str, int]:
    def shape(ours: str) -> tuple[int, ...]:
        if core_name(ours) not in shards:
            raise UserError(f"{name} has no {core_name(ours)}, so it isn't a checkpoint of Megatron's BERT.")
        return shards[core_name(ours)][0].shape

    def rows(ours: str) -> int:
        return shape(ours)[0] * len(shards[core_name(ours)])

    return {
        "hidden": shape("head.dense.weight")[0],
        "layers": _count_layers(shards),
        "vocab_size": rows(WORDS),
        "mlp": rows("encoder.0.mlp.up.weight"),
        "max_positions": shape("embeddings.positions.weight")[0],
        "token_types": shape(TYPES)[0] if core_name(TYPES) in shards else 2,
    }


def _check_shards(shards: Shards, architecture: Architecture, width: int, name: str) -> None:
    """Every tensor that we need is there in the right shape, and there is no other."""
    expected = {
        core_name(ours): (ours, shape) for ours, shape in (shapes(architecture) | pair_shapes(architecture)).items()
    }
    expected[TIED_COPY] = expected[core_name(WORDS)]
    if unknown := sorted(shards.keys() - expected.keys()):
        raise cannot_reproduce(name, f"our model has no place for its {unknown[0]}")
    if architecture.heads % width:
        raise cannot_reproduce(name, f"its {architecture.heads} heads can't be divided among its {width} ranks")
    optional = {TIED_COPY, *map(core_name, [TYPES, *pair_shapes(architecture)])}
    for key, (ours, whole) in expected.items():
        if key not in shards and key in optional:
            continue
        if len(shards.get(key, ())) != width:
            raise UserError(f"{name} lacks the tensor {key}, or a shard of it.")
        split = split_of(ours, architecture)
        share = tuple(size // width if split and axis == split.dimension else size for axis, size in enumerate(whole))
        if odd := next((shard for shard in shards[key] if shard.shape != share), None):
            raise cannot_reproduce(name, f"its {key} is {odd.shape}, and we need {share}")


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
