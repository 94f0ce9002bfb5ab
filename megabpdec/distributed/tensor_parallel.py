"""Megatron-style tensor parallelism and sequence parallelism, applied to a finished model from outside.

`PLAN`, below the parallel modules, says which of them replaces each module of the model. Each parallel module says how
its tensors are sharded, and checkpoints, LAMB, the planner and the Megatron converter all read that from the plan.

Attention, the MLP and the vocabulary are tensor-parallel regions: a rank enters one with every token, and leaves it
with a partial sum. Between regions, all ranks hold the same tokens or, with sequence parallelism, a share each.
"""

from collections.abc import Iterator
from functools import cache
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.distributed.collectives import all_gather, all_reduce, differentiable, identity, reduce_scatter, split
from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.model.architecture import Architecture
from megabpdec.model.attention import MLP, Attention, AttentionContext, QueryKeyValue
from megabpdec.model.convolution import Convolution
from megabpdec.model.decoders import CustomLayer
from megabpdec.model.detection import DetectionModel, DetectorHead, Sampler, build_model
from megabpdec.model.heads import LMHead, Mix, OutputLayer, PairHead
from megabpdec.model.layers import Dropout, Embedding, Linear, Select, SelectOrZero, look_up, split_parts
from megabpdec.model.model import Embeddings, Task
from megabpdec.model.relative import RelativeEmbeddings, RelativePositions, Table
from megabpdec_kernels.attention.torch_attention import torch_attention
from megabpdec_kernels.cross_entropy import Observe, Scores, SoftTargets, linear_cross_entropy
from megabpdec_kernels.linear import linear


class Sharding(NamedTuple):
    """How a tensor is split among the tensor-parallel ranks."""

    dimension: int
    parts: tuple[int, ...] = (1,)  # as in `Linear`: matrices stacked along that dimension, each of which is split

    def indices(self, length: int, tp: ParallelGroup) -> Tensor:
        """This rank's indices along the dimension. Shards may differ in size by one, so nothing needs padding."""
        parts = split_parts(torch.arange(length, device="cpu"), self.parts, 0)
        return torch.cat([part.tensor_split(tp.size)[tp.index] for part in parts])


def take_shard(full: Tensor, sharding: Sharding | None, tp: ParallelGroup) -> Tensor:
    if sharding is None or tp.size == 1:
        return full
    return full.index_select(sharding.dimension, sharding.indices(full.shape[sharding.dimension], tp).to(full.device))


def gather_shards(shard: Tensor, full_shape: torch.Size, sharding: Sharding | None, tp: ParallelGroup) -> Tensor:
    """The full tensor, on every rank of the group."""
    if sharding is None or tp.size == 1:
        return shard
    indices = sharding.indices(full_shape[sharding.dimension], tp).to(shard.device)
    full = shard.new_zeros(full_shape).index_copy_(sharding.dimension, indices, shard)
    dist.all_reduce(full, group=tp.group)
    return full


class TPContext(NamedTuple):
    group: ParallelGroup
    sequence_parallel: bool
    vocab_start: int  # the first token id in this rank's shard of the vocabulary
    kv_heads: int  # of the whole model


def copy_to_tp_region(values: Tensor, tp: TPContext) -> Tensor:
    if tp.sequence_parallel:
        return differentiable(values, tp.group, forward=all_gather, backward=reduce_scatter)
    return differentiable(values, tp.group, forward=identity, backward=all_reduce)


def reduce_from_tp_region(values: Tensor, tp: TPContext) -> Tensor:
    if tp.sequence_parallel:
        return differentiable(values, tp.group, forward=reduce_scatter, backward=all_gather)
    return differentiable(values, tp.group, forward=all_reduce, backward=identity)


class ParallelModule(nn.Module):
    """Takes the place of a module of the model, and takes over its attributes and tensors, under the same names."""

    shard_dims: ClassVar[dict[str, int]] = {}  # by tensor name. Every rank holds the other tensors in full

    def __init__(self, module: nn.Module, tp: TPContext) -> None:
        vars(self).update(vars(module))  # instead of the base class's constructor, which would make new weights
        self.tp = tp


class ColumnParallelLinear(ParallelModule, Linear):
    """Each rank computes a share of the output features."""

    shard_dims: ClassVar = {"weight": 0, "bias": 0}

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(copy_to_tp_region(values, self.tp))


class ColumnParallelQKV(ParallelModule, QueryKeyValue):
    """Each rank computes the queries, keys and values of its own attention heads."""

    shard_dims: ClassVar = {"weight": 0, "bias": 0}

    def forward(  # type: ignore[override]
        self, hidden: Tensor, context: AttentionContext, source: Tensor | None, buckets: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        hidden = copy_to_tp_region(hidden, self.tp)
        source = None if source is None else copy_to_tp_region(source, self.tp)
        parts = super().forward(hidden, context, source, buckets)
        if self.tp.kv_heads % self.tp.group.size:  # the parts are q, k and v, and then the buckets' q and k
            return tuple(self._for_own_queries(part) if index % 3 else part for index, part in enumerate(parts))
        return parts

    def _for_own_queries(self, features: Tensor) -> Tensor:
        """Where ranks split a key or value head: gathers all heads, and takes one for each of this rank's queries."""
        tp, queries_per_key = self.tp, self.parts[0]
        gathered = differentiable(features.T, tp.group, forward=all_gather, backward=reduce_scatter)
        by_query_head = gathered.unflatten(0, (tp.kv_heads, -1)).repeat_interleave(queries_per_key, 0)
        return split(by_query_head, tp.group).flatten(0, 1).T.contiguous()


class HeadParallelDropout(ParallelModule, Dropout):
    """Dropout of attention weights. Each rank keeps the seeds of its own heads."""

    shard_dims: ClassVar = {"site_seeds": 0}


class HeadParallelTable(ParallelModule, Table):
    """The relative bias. Each rank keeps the columns of its own heads."""

    shard_dims: ClassVar = {"weight": 1}


class ParallelRelativeEmbeddings(ParallelModule, RelativeEmbeddings):
    """Every rank computes all rows, and gets the part of their gradient that comes from its own heads."""

    def forward(self, step_seed: Tensor) -> Tensor:
        rows = super().forward(step_seed)
        # With sequence parallelism, the gradients of all weights that aren't sharded are summed later.
        return rows if self.tp.sequence_parallel else copy_to_tp_region(rows, self.tp)


class HeadParallelLinear(ParallelModule, Linear):
    """Column-parallel, for an input that is in the tensor-parallel region already."""

    shard_dims: ClassVar = {"weight": 0, "bias": 0}


class RowParallelLinear(ParallelModule, Linear):
    """Each rank has a share of the input features, and the ranks sum their results."""

    shard_dims: ClassVar = {"weight": 1}

    def forward(self, values: Tensor) -> Tensor:
        total = reduce_from_tp_region(linear(values, self.weight), self.tp)
        return total if self.bias is None else total + self.bias


class VocabParallelEmbedding(ParallelModule, Embedding):
    shard_dims: ClassVar = {"weight": 0}

    def forward(self, ids: Tensor) -> Tensor:
        return _look_up_in_shards(self.weight, self.tp.vocab_start, ids, self.tp)


class VocabParallelOutputLayer(ParallelModule, OutputLayer):
    """Vocab-parallel cross-entropy: the ranks exchange a few numbers for each target, and never their logits."""

    shard_dims: ClassVar = {"weight": 0, "bias": 0}

    def forward(  # type: ignore[override]
        self, hidden: Tensor, labels: Tensor, weights: Tensor, soft: SoftTargets | None, observe: Observe | None
    ) -> Scores:
        hidden, labels = copy_to_tp_region(hidden, self.tp), labels - self.tp.vocab_start
        return linear_cross_entropy(
            hidden, self.weight, self.bias, labels, weights, self.is_fused, self._gather, soft, observe
        )

    def _gather(self, numbers: Tensor) -> Tensor:
        return all_gather(numbers[None], self.tp.group)


class VocabParallelSampler(ParallelModule, Sampler):
    """Each rank has a candidate from its shard of the vocabulary, and the one with the highest score wins."""

    shard_dims: ClassVar = {"vocab_seeds": 0}

    def forward(self, scores: Tensor, columns: Tensor) -> Tensor:
        ids = columns + self.tp.vocab_start
        candidates = all_gather(torch.stack([scores.double(), ids.double()])[None], self.tp.group)
        return candidates[:, 1].gather(0, candidates[:, 0].argmax(0, keepdim=True))[0].long()


def _look_up_in_shards(shard: Tensor, first_row: int, rows: Tensor, tp: TPContext) -> Tensor:
    """Look up rows of a table, of which this rank holds the shard that starts at `first_row`."""
    local = rows - first_row
    is_local = (local >= 0) & (local < len(shard))
    return reduce_from_tp_region(look_up(shard, local * is_local) * is_local[:, None], tp)


class SequenceParallelModule(ParallelModule):
    """Used only with sequence parallelism, where activations hold this rank's tokens but the batch describes all."""


class SequenceParallelEmbedding(SequenceParallelModule, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(split(ids, self.tp.group))


class SequenceParallelDropout(SequenceParallelModule, Dropout):
    def forward(self, values: Tensor, token_seeds: Tensor) -> Tensor:
        return super().forward(values, split(token_seeds, self.tp.group))


class SequenceParallelSelect(SequenceParallelModule, Select):
    def forward(self, values: Tensor, indices: Tensor) -> Tensor:
        return _look_up_in_shards(values, self.tp.group.index * len(values), indices, self.tp)


class SequenceParallelSelectOrZero(SequenceParallelModule, SelectOrZero):
    forward = SequenceParallelSelect.forward  # no rank has the token at -1


class SequenceParallelMix(SequenceParallelModule, Mix):
    def forward(self, encoded: Tensor, decoded: Tensor, from_decoder: Tensor) -> Tensor:
        return super().forward(encoded, decoded, split(from_decoder, self.tp.group))


class SequenceParallelClassifier(SequenceParallelModule, nn.Linear):
    """Gathers the logits, so that every rank computes the whole loss."""

    def forward(self, values: Tensor) -> Tensor:
        return differentiable(super().forward(values), self.tp.group, forward=all_gather, backward=split)


class SequenceParallelCustomLayer(SequenceParallelModule, CustomLayer):
    """Each rank runs the user's module on every token, and keeps the output for its own."""

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        return split(super().forward(copy_to_tp_region(hidden, self.tp), context), self.tp.group)


# (the parent module's class, the child's name or class) -> what replaces the child. The first match counts.
# A new family or decoder that is built of these modules needs no entry of its own.
PLAN: dict[tuple[type[nn.Module], str | type[nn.Module]], type[ParallelModule]] = {
    (Embeddings, "words"): VocabParallelEmbedding,
    (Attention, "qkv"): ColumnParallelQKV,
    (Attention, "weight_dropout"): HeadParallelDropout,
    (Attention, "output"): RowParallelLinear,
    (RelativePositions, "head_bias"): HeadParallelTable,
    (RelativePositions, "embeddings"): ParallelRelativeEmbeddings,
    (RelativePositions, Linear): HeadParallelLinear,
    (MLP, "up"): ColumnParallelLinear,
    (MLP, "output"): RowParallelLinear,
    (LMHead, "vocabulary"): VocabParallelOutputLayer,
    (DetectionModel, "sampler"): VocabParallelSampler,
    (Embeddings, "dropout"): SequenceParallelDropout,
    (Attention, "dropout"): SequenceParallelDropout,
    (MLP, "dropout"): SequenceParallelDropout,
    (Convolution, "dropout"): SequenceParallelDropout,
    (LMHead, "mix"): SequenceParallelMix,
    (PairHead, "classifier"): SequenceParallelClassifier,
    (DetectorHead, "classifier"): SequenceParallelClassifier,
    (nn.Module, Embedding): SequenceParallelEmbedding,
    (nn.Module, Select): SequenceParallelSelect,
    (nn.Module, SelectOrZero): SequenceParallelSelectOrZero,
    (nn.Module, CustomLayer): SequenceParallelCustomLayer,
}


def apply_tensor_parallel(task: Task, group: ParallelGroup, sequence_parallel: bool) -> None:
    """Cut each sharded tensor down to this rank's shard, and put the plan's modules in place."""
    if group.size == 1:
        return
    for tensor, sharding in _sharded_tensors(task).items():
        tensor.data = take_shard(tensor.data, sharding, group)
    vocab_start = int(Sharding(0).indices(task.architecture.vocab_size, group)[0])
    tp = TPContext(group, sequence_parallel, vocab_start, task.architecture.num_kv_heads)
    for parent, name, replacement in list(_match_plan(task)):
        if sequence_parallel or not issubclass(replacement, SequenceParallelModule):
            module = parent.get_submodule(name)
            if not issubclass(replacement, type(module)):  # its own `forward` would be lost without a word
                raise TypeError(f"{replacement.__name__} can't replace a {type(module).__name__}. Extend the plan.")
            setattr(parent, name, replacement(module, tp))


def tensor_shardings(task: Task) -> dict[str, Sharding]:
    """By name, for the weights that tensor parallelism shards."""
    sharded = _sharded_tensors(task)
    return {name: sharded[weight] for name, weight in task.named_weights() if weight in sharded}


def sharding_of(name: str, architecture: Architecture) -> Sharding | None:
    """How a weight is sharded, for callers that have no model. None if every rank holds it in full."""
    return _shardings_of(architecture).get(name)


@cache
def _shardings_of(architecture: Architecture) -> dict[str, Sharding]:
    return tensor_shardings(build_model(architecture, torch_attention))


def _sharded_tensors(task: Task) -> dict[Tensor, Sharding]:
    shardings = {}
    for parent, name, replacement in _match_plan(task):
        module = parent.get_submodule(name)
        for tensor_name, dimension in replacement.shard_dims.items():
            tensor = getattr(module, tensor_name)
            if tensor is not None:  # a family may have no biases
                shardings[tensor] = Sharding(dimension, module.parts if isinstance(module, Linear) else (1,))
    return shardings


def _match_plan(parent: nn.Module) -> Iterator[tuple[nn.Module, str, type[ParallelModule]]]:
    """The parent, the name and the replacement of each module below `parent` that the plan covers."""
    for name, child in parent.named_children():
        if isinstance(parent, CustomLayer) and child is parent.own:  # the user's code is never sharded
            continue
        yield from _match_plan(child)
        for (parent_class, wanted), replacement in PLAN.items():
            is_wanted = name == wanted if isinstance(wanted, str) else isinstance(child, wanted)
            if is_wanted and isinstance(parent, parent_class):
                yield parent, name, replacement
                break
