"""How tensor parallelism splits each tensor. This one table drives the model, checkpoints and LAMB."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.model.architecture import Architecture
from megabpdec.parallel.layout import Axis

OWN_CODE = "*.own.*"  # whatever a user calls the parts of a layer, none is split


class Split(NamedTuple):
    dimension: int
    parts: int = 1  # matrices stacked in one tensor, such as query, key and value; each is split alike

    def indices(self, length: int, axis: Axis) -> Tensor:
        """This rank's share. Shares may differ by one, so no size needs padding."""
        return torch.arange(length, device="cpu").view(self.parts, -1).tensor_split(axis.size, 1)[axis.index].flatten()


def split_of(name: str, architecture: Architecture) -> Split | None:
    """None for a tensor that every rank holds whole."""
    table = {
        OWN_CODE: None,
        "embeddings.words.weight": Split(0),
        "*attention.qkv.*": Split(0, parts=3),
        "*attention.weight_dropout.site_keys": Split(0),
        "*.mlp.up.*": Split(0, parts=2 if architecture.is_modern else 1),
        "*.output.weight": Split(1),
        "head.vocabulary.*": Split(0),
    }
    return next((split for pattern, split in table.items() if fnmatchcase(name, pattern)), None)


def take_shard(whole: Tensor, split: Split | None, axis: Axis) -> Tensor:
    if split is None or axis.size == 1:
        return whole
    return whole.index_select(split.dimension, split.indices(whole.shape[split.dimension], axis).to(whole.device))


def join_shards(shard: Tensor, shape: torch.Size, split: Split | None, axis: Axis) -> Tensor:
    """The whole tensor, on every rank of the axis."""
    if split is None or axis.size == 1:
        return shard
    indices = split.indices(shape[split.dimension], axis).to(shard.device)
    whole = shard.new_zeros(shape).index_copy_(split.dimension, indices, shard)
    dist.all_reduce(whole, group=axis.group)
    return whole
