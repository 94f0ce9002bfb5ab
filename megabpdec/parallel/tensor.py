"""Tensor and sequence parallelism, applied to a finished model from outside.

Attention, the MLP and the vocabulary are split regions: a rank enters one with every token and leaves it
with a partial sum. Between regions, ranks hold the same tokens or, with sequence parallelism, a share each.
"""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from megabpdec.model.network import Model
from megabpdec.model.parts import look_up
from megabpdec.parallel import collectives
from megabpdec.parallel.collectives import paired
from megabpdec.parallel.layout import Axis
from megabpdec.parallel.sharding import OWN_CODE, Split, split_of, take_shard
from megabpdec_kernels.cross_entropy import Scores, linear_cross_entropy
from megabpdec_kernels.linear import linear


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
    return collectives.own_rows(module.unsplit(module.region.enter(hidden), *rest), module.region.axis)


def _gathering(module: Any, hidden: Tensor) -> Tensor:
    return paired(module.unsplit(hidden), module.region.axis, collectives.all_rows, collectives.own_rows)


def _leaving(output: Any, hidden: Tensor) -> Tensor:
    total = output.region.leave(linear(hidden, output.weight))
    return total if output.bias is None else total + output.bias


def _on_own_tokens(module: Any, *arguments: Tensor) -> Tensor:
    """For modules whose last argument has an entry for every token."""
    return module.unsplit(*arguments[:-1], collectives.own_rows(arguments[-1], module.region.axis))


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
        gather=lambda numbers: collectives.all_rows(numbers[None], region.axis),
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
