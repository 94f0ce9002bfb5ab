"""Tensor and sequence parallelism, applied to a finished model from outside.

Attention, the MLP and the vocabulary are split regions: a rank enters one with every token and leaves it
with a partial sum. Between regions, ranks hold the same tokens or, with sequence parallelism, a share each.
"""

from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.network import Model
from megabpdec.model.parts import look_up
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.parallel import collectives
from megabpdec.parallel.collectives import paired
from megabpdec.parallel.layout import Axis
from megabpdec.parallel.sharding import Split, split_of, take_shard


class Region(NamedTuple):
    axis: Axis
    sequence: bool
    words: slice  # this rank's share of the vocabulary

    def enter(self, values: Tensor) -> Tensor:
        if self.sequence:
            return paired(values, self.axis, collectives.all_rows, collectives.add_own_rows)
        return paired(values, self.axis, collectives.unchanged, collectives.add)

    def leave(self, values: Tensor) -> Tensor:
        if self.sequence:
            return paired(values, self.axis, collectives.add_own_rows, collectives.all_rows)
        return paired(values, self.axis, collectives.add, collectives.unchanged)


def split_model(model: Model, axis: Axis, sequence: bool) -> None:
    """Give each tensor this rank's shape, and each module at a region's edge its communication."""
    if axis.size == 1:
        return
    words = Split(0).indices(model.architecture.vocab_size, axis).tolist()
    region = Region(axis, sequence, slice(words[0], words[-1] + 1))
    for name, tensor in [*model.named_weights(), *model.named_buffers()]:
        tensor.data = take_shard(tensor.data, split_of(name, model.architecture), axis)
    for name, module in model.named_modules():
        for pattern, forward in (TENSOR_PLAN | (SEQUENCE_PLAN if sequence else {})).items():
            if fnmatchcase(name, pattern):
                module.forward = partial(forward, module, region)


def add_gradients_over_tokens(model: Model, axis: Axis) -> None:
    """With sequence parallelism, a weight that isn't split sees only this rank's tokens."""
    for name, parameter in model.named_weights():
        if split_of(name, model.architecture) is None:
            parameter.register_hook(partial(collectives.add, axis=axis))  # runs before ZeRO's own hooks


def _entering(module: nn.Module, region: Region, hidden: Tensor, *rest: Any) -> Any:
    return type(module).forward(module, region.enter(hidden), *rest)


def _leaving(linear: Any, region: Region, hidden: Tensor) -> Tensor:
    total = region.leave(F.linear(hidden, linear.weight))
    return total if linear.bias is None else total + linear.bias


def _on_own_tokens(module: nn.Module, region: Region, *arguments: Tensor) -> Tensor:
    """For modules whose last argument has an entry for every token."""
    return type(module).forward(module, *arguments[:-1], collectives.own_rows(arguments[-1], region.axis))


def _look_up_in_shares(table: Tensor, first_row: int, rows: Tensor, region: Region) -> Tensor:
    """Rows of a table of which each rank holds a stretch."""
    local = rows - first_row
    is_here = (local >= 0) & (local < len(table))
    return region.leave(look_up(table, local * is_here) * is_here[:, None])


def _embedding(embedding: Any, region: Region, ids: Tensor) -> Tensor:
    return _look_up_in_shares(embedding.weight, region.words.start, ids, region)


def _select(_: nn.Module, region: Region, values: Tensor, rows: Tensor) -> Tensor:
    return _look_up_in_shares(values, region.axis.index * len(values), rows, region)


def _cross_entropy(vocabulary: Any, region: Region, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    """Ranks trade a few numbers for each target, and never their logits."""

    def from_each_rank(*numbers: Tensor) -> Tensor:
        gathered = paired(torch.stack(numbers)[None], region.axis, collectives.all_rows, collectives.own_rows)
        return gathered.transpose(0, 1)

    logits = vocabulary.logits(region.enter(hidden))
    local = labels - region.words.start
    is_here = (local >= 0) & (local < logits.shape[1])
    of_label = logits.gather(1, (local * is_here)[:, None])[:, 0] * is_here
    normalisers, of_label = from_each_rank(logits.logsumexp(1), of_label)
    losses = (normalisers.logsumexp(0) - of_label.sum(0)) * (labels != NO_LABEL)
    if vocabulary.training:
        return losses, None
    best, guess = logits.max(1)
    best, is_right = from_each_rank(best, (guess == local).to(best.dtype))
    return losses, is_right.gather(0, best.argmax(0, keepdim=True))[0].bool()


TENSOR_PLAN: dict[str, Any] = {
    "embeddings.words": _embedding,
    "*.attention": _entering,
    "*.mlp": _entering,
    "*.output": _leaving,
    "head.vocabulary": _cross_entropy,
}
SEQUENCE_PLAN: dict[str, Any] = {
    "embeddings.positions": _on_own_tokens,
    "embeddings.types": _on_own_tokens,
    "*.dropout": _on_own_tokens,
    "*.select": _select,
    "head.mix": _on_own_tokens,
}
