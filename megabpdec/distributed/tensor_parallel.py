"""How tensor parallelism splits each tensor. This one table drives the model, checkpoints and LAMB.

Tensor and sequence parallelism, applied to a finished model from outside.

Attention, the MLP and the vocabulary are split regions: a rank enters one with every token and leaves it
with a partial sum. Between regions, ranks hold the same tokens or, with sequence parallelism, a share each.
"""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.distributed import collectives
from megabpdec.distributed.collectives import differentiable
from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import look_up
from megabpdec.model.model import Model
from megabpdec_kernels.cross_entropy import Scores, linear_cross_entropy
from megabpdec_kernels.linear import linear

OWN_CODE = "*.own.*"  # whatever a user calls the parts of a layer, none is split


class Split(NamedTuple):
    dimension: int
    parts: int = 1  # matrices stacked in one tensor, such as query, key and value; each is split alike

    def indices(self, length: int, axis: ParallelGroup) -> Tensor:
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


def take_shard(whole: Tensor, split: Split | None, axis: ParallelGroup) -> Tensor:
    if split is None or axis.size == 1:
        return whole
    return whole.index_select(split.dimension, split.indices(whole.shape[split.dimension], axis).to(whole.device))


def gather_shards(shard: Tensor, shape: torch.Size, split: Split | None, axis: ParallelGroup) -> Tensor:
    """The whole tensor, on every rank of the axis."""
    if split is None or axis.size == 1:
        return shard
    indices = split.indices(shape[split.dimension], axis).to(shard.device)
    whole = shard.new_zeros(shape).index_copy_(split.dimension, indices, shard)
    dist.all_reduce(whole, group=axis.group)
    return whole


class Region(NamedTuple):
    axis: ParallelGroup
    sequence: bool
    words: slice  # this rank's share of the vocabulary

    def enter(self, values: Tensor) -> Tensor:
        if self.sequence:
            return differentiable(values, self.axis, collectives.all_gather, collectives.reduce_scatter)
        return differentiable(values, self.axis, collectives.identity, collectives.all_reduce)

    def leave(self, values: Tensor) -> Tensor:
        if self.sequence:
            return differentiable(values, self.axis, collectives.reduce_scatter, collectives.all_gather)
        return differentiable(values, self.axis, collectives.all_reduce, collectives.identity)


def apply_tensor_parallel(model: Model, axis: ParallelGroup, sequence: bool) -> None:
    """Give each tensor this rank's shape, and each module at a region's edge its communication."""
    if axis.size == 1:
        return
    words = Split(0).indices(model.architecture.vocab_size, axis).tolist()
    region = Region(axis, sequence, slice(words[0], words[-1] + 1))
    for name, tensor in [*model.named_weights(), *model.named_buffers()]:
        tensor.data = take_shard(tensor.data, split_of(name, model.architecture), axis)
    for name, module in model.named_modules():
        for pattern, forward in (TENSOR_PLAN | (SEQUENCE_PLAN if sequence else {})).items():
            if fnmatchcase(name, pattern) and not fnmatchcase(name, OWN_CODE):
                module.__class__ = _with_forward(module.__class__, forward)
                vars(module)["region"] = region


@cache
def _with_forward(base: Any, forward: Any) -> type:
    """One class for all blocks, which can then share their compiled code."""
    return type(base.__name__, (base,), {"forward": forward, "unsplit": base.forward})


def _entering(module: Any, *inputs: Any) -> Any:
    return module.unsplit(*(module.region.enter(each) if isinstance(each, Tensor) else each for each in inputs))


def _on_all_tokens(module: Any, hidden: Tensor, *rest: Any) -> Tensor:
    """Each rank computes every row, and takes the gradient from only its own."""
    return collectives.split(module.unsplit(module.region.enter(hidden), *rest), module.region.axis)


def _gathering(module: Any, hidden: Tensor) -> Tensor:
    return differentiable(module.unsplit(hidden), module.region.axis, collectives.all_gather, collectives.split)


def _leaving(output: Any, hidden: Tensor) -> Tensor:
    total = output.region.leave(linear(hidden, output.weight))
    return total if output.bias is None else total + output.bias


def _on_own_tokens(module: Any, *arguments: Tensor) -> Tensor:
    """For modules whose last argument has an entry for every token."""
    return module.unsplit(*arguments[:-1], collectives.split(arguments[-1], module.region.axis))


def _look_up_in_shares(table: Tensor, first_row: int, rows: Tensor, region: Region) -> Tensor:
    """Rows of a table of which each rank holds a stretch."""
    local = rows - first_row
    is_here = (local >= 0) & (local < len(table))
    return region.leave(look_up(table, local * is_here) * is_here[:, None])


def _embedding(embedding: Any, ids: Tensor) -> Tensor:
    return _look_up_in_shares(embedding.weight, embedding.region.words.start, ids, embedding.region)


def _select(select: Any, values: Tensor, rows: Tensor) -> Tensor:
    return _look_up_in_shares(values, select.region.axis.index * len(values), rows, select.region)


def _cross_entropy(vocabulary: Any, hidden: Tensor, labels: Tensor, weights: Tensor) -> Scores:
    """Ranks trade a few numbers for each target, and never their logits."""
    region = vocabulary.region
    return linear_cross_entropy(
        region.enter(hidden),
        vocabulary.weight,
        vocabulary.bias,
        labels - region.words.start,
        weights,
        vocabulary.is_fused,
        gather=lambda numbers: collectives.all_gather(numbers[None], region.axis),
    )


TENSOR_PLAN: dict[str, Any] = {
    "embeddings.words": _embedding,
    "*attention": _entering,
    "*.mlp": _entering,
    "*.output": _leaving,
    "head.vocabulary": _cross_entropy,
}
SEQUENCE_PLAN: dict[str, Any] = {
    "*positions": _on_own_tokens,
    "embeddings.types": _on_own_tokens,
    "*.dropout": _on_own_tokens,
    "*.select": _select,
    "*.own": _on_all_tokens,
    "head.mix": _on_own_tokens,
    "pair.classifier": _gathering,
}


def tensor_shardings(model: Model) -> dict[str, Split]:
    return {name: split for name, _ in model.named_weights() if (split := split_of(name, model.architecture))}
