"""The memory that a rank needs, worked out without running anything. tests/planner compares it with real ranks.

Whether a rank's footprint fits on its device.
"""

import math
from bisect import bisect
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.distributed.pipeline import partition_layers
from megabpdec.distributed.tensor_parallel import split_of
from megabpdec.model.architecture import Architecture
from megabpdec.model.flops import forward_flops
from megabpdec.model.init import shapes
from megabpdec.model.model import WORDS
from megabpdec.objectives.registry import Sizes, row_sizes
from megabpdec_kernels.cross_entropy import MOST_ROWS
from megabpdec_kernels.instruction_sets import OWN_NORMS

REDUCE_BUCKET_ELEMENTS = 12_000_000  # of ZeRO 1 and 2: few enough launches, and little left for the last one
BUCKET_ELEMENTS = 25_000_000  # of ZeRO 3. DeepSpeed's default, 5e8, takes gigabytes and leaves nothing to overlap
LIVE_BUCKETS = 4  # of weights, which ZeRO 3 gathers ahead of their use
KEPT_WHOLE = 100_000  # ZeRO 3 leaves a tensor of at most so many elements gathered
FP32 = 4


class Weight(NamedTuple):
    layer: str
    size: int  # the elements that a tensor rank holds
    is_split: bool


@dataclass(frozen=True)
class Stage:
    """What each rank of one pipeline stage holds. Without a pipeline, there is one."""

    config: Config
    architecture: Architecture
    data_ranks: int
    precision: str
    on_gpu: bool
    index: int
    cuts: list[list[str]]

    @property
    def layers(self) -> list[str]:
        return self.cuts[self.index]

    @property
    def blocks(self) -> list[str]:
        return [layer for layer in self.layers if "." in layer]

    @property
    def itemsize(self) -> int:
        return FP32 if self.precision == "fp32" else 2

    @property
    def token_shares(self) -> int:
        return self.config.parallel.tensor if self.config.parallel.sequence else 1

    @property
    def words(self) -> int:
        """Elements of the word embeddings, which the head also holds."""
        holds_them = "embeddings" in self.layers or "head" in self.layers
        return _weights(self.architecture, self.config.parallel.tensor)[WORDS].size * holds_them

    @cached_property
    def weights(self) -> list[Weight]:
        named = _weights(self.architecture, self.config.parallel.tensor)
        return [w for name, w in named.items() if w.layer in self.layers or (name == WORDS and self.words)]

    @cached_property
    def elements(self) -> int:
        return sum(weight.size for weight in self.weights)

    @cached_property
    def kept_whole(self) -> int:
        return sum(weight.size for weight in self.weights if weight.size <= KEPT_WHOLE)

    def micro_batches(self, rows: int) -> int:
        return math.ceil(self.config.train.global_batch / (self.data_ranks * rows))

    @cached_property
    def _row(self) -> Sizes:
        return row_sizes(self.config)

    def tokens(self, rows: int) -> int:
        return rows * self._row.inputs

    def targets(self, rows: int) -> int:
        return rows * self._row.targets

    def passes(self, rows: int) -> list[tuple[int, int]]:
        """The queries and the keys of each pass through a block. Cross-attention counts as a pass."""
        architecture, tokens, targets = self.architecture, self.tokens(rows), self.targets(rows)
        unusual = {
            "bpdec": {f"decoder.{architecture.decoder_layers - 1}": [(targets, tokens)]},
            "emd": {f"encoder.{architecture.layers - 1}": [(targets, tokens)] * architecture.decoder_layers},
            "cross": {name: [(targets, targets), (targets, tokens)] for name in self.blocks if "decoder" in name},
        }.get(architecture.decoder_kind, {})
        return [sizes for block in self.blocks for sizes in unusual.get(block, [(tokens, tokens)])]

    def crossing(self, index: int, rows: int) -> float:
        """The bytes that enter stage `index` for one micro-batch."""
        if not 0 < index < len(self.cuts):
            return 0
        stack = self.cuts[index][0].partition(".")[0]
        tokens, targets = self.tokens(rows), self.targets(rows)
        beside = targets * (self.architecture.decoder_kind == "cross")
        vectors = {"encoder": tokens + beside, "decoder": tokens + targets, "head": 2 * targets}[stack]
        return vectors / self.token_shares * self.architecture.hidden * self.itemsize


class Footprint(NamedTuple):
    """Bytes of tensors."""

    state: float  # from one micro-batch to the next
    activations: float  # the most above that in a forward or backward pass, temporaries included
    update: float  # the most above it while gradients are averaged and applied
    offloaded: float  # in main memory
    checkpoint: float  # there too, on its way to the disk

    @property
    def peak(self) -> float:
        return self.state + max(self.activations, self.update)

    @property
    def host(self) -> float:
        return self.offloaded + self.checkpoint


def stages_of(config: Config, architecture: Architecture, ranks: int, precision: str, on_gpu: bool) -> list[Stage]:
    parallel = config.parallel
    cuts = _cuts(tuple(forward_flops(architecture, config).items()), parallel.pipeline)
    data_ranks = ranks // (parallel.tensor * parallel.pipeline)
    return [Stage(config, architecture, data_ranks, precision, on_gpu, index, cuts) for index in range(len(cuts))]


def footprint(stage: Stage, rows: int) -> Footprint:
    """With micro-batches of `rows` full rows."""
    zero = _zero_3(stage) if stage.config.parallel.zero == 3 else _zero_1_or_2(stage, rows)
    return zero._replace(activations=zero.activations + _activations(stage, rows))


@cache
def _cuts(costs: tuple[tuple[str, float], ...], stages: int) -> list[list[str]]:
    return partition_layers(dict(costs), stages)


@cache
def _weights(architecture: Architecture, tensor_ranks: int) -> dict[str, Weight]:
    weights = {}
    for name, shape in shapes(replace(architecture, heads=1)).items():  # the same, without dropout keys for each head
        stack, index, *_ = name.split(".")
        layer = f"{stack}.{index}" if index.isdigit() else stack
        layer = {"encoder_end": f"encoder.{architecture.layers - 1}", "pair": "head"}.get(layer, layer)
        is_split = split_of(name, architecture) is not None
        weights[name] = Weight(layer, math.ceil(shape.numel() / (tensor_ranks if is_split else 1)), is_split)
    return weights


def _zero_1_or_2(stage: Stage, rows: int) -> Footprint:
    parallel, itemsize, ranks = stage.config.parallel, stage.itemsize, stage.data_ranks
    whole, shard = stage.elements, stage.elements / ranks
    bucket = min(whole, max(REDUCE_BUCKET_ELEMENTS, stage.words))
    state, in_passes = float(itemsize * whole), itemsize * bucket / 2  # on average, a bucket is half full
    if parallel.zero == 1 and stage.micro_batches(rows) > 1 and (ranks > 1 or parallel.offload):
        state += FP32 * whole  # gradients accumulate whole, and are sent from there
    elif ranks > 1:
        state += FP32 * stage.words * (1 + 1 / ranks)  # the last bucket is still on its way during the next pass
        in_passes += FP32 * bucket
    optimizer, saved = 4 * FP32 * shard, 3 * FP32 * shard  # the weights, two moments and the gradients
    lamb = FP32 * shard * (stage.config.optimizer.name == "lamb")
    update = (2 * itemsize + FP32) * bucket  # the last bucket's gradients, their flat copy, and that in fp32
    if parallel.offload:
        return Footprint(state, in_passes, update, optimizer + lamb, saved)
    return Footprint(state + optimizer, in_passes, max(update, lamb), 0, saved)


def _zero_3(stage: Stage) -> Footprint:
    """What DeepSpeed keeps under the settings of zero3.py, which isn't what the ZeRO paper says."""
    offloads, itemsize, bucket = stage.config.parallel.offload, stage.itemsize, BUCKET_ELEMENTS
    whole, shard = stage.elements, stage.elements / stage.data_ranks
    largest, filled = max(weight.size for weight in stage.weights), min(whole, bucket)
    state = itemsize * (shard + stage.kept_whole) + FP32 * bucket
    in_passes = itemsize * min(whole - stage.kept_whole, LIVE_BUCKETS * bucket) + FP32 * filled
    optimizer, saved = 4 * FP32 * shard, 3 * FP32 * shard
    if offloads:  # with it go a second set of gradients, in which they add up, and room to convert the new weights
        offloaded = optimizer + FP32 * shard + itemsize * largest
        return Footprint(state + itemsize * largest, in_passes, FP32 * filled, offloaded, saved)
    optimizer -= FP32 * shard * (itemsize == FP32)  # the weights are their own fp32 copy
    update = FP32 * shard * (1 + (stage.config.optimizer.name == "lamb"))
    return Footprint(state + optimizer, in_passes, update, 0, saved)


def _activations(stage: Stage, rows: int) -> float:
    architecture, itemsize, recompute = stage.architecture, stage.itemsize, stage.config.train.recompute
    vector = architecture.hidden * itemsize
    stream, norm_inputs = stage.tokens(rows) * vector / stage.token_shares, _norm_input(stage) * stage.tokens(rows)
    blocks = [_block(stage, queries, keys) for queries, keys in stage.passes(rows)]

    kept = len(blocks) * stream if recompute else sum(blocks)
    kept += stage.crossing(stage.index, rows) + stage.crossing(stage.index + 1, rows)
    kept += norm_inputs * ("embeddings" in stage.layers and architecture.family != "megatron")
    kept += norm_inputs * (f"encoder.{architecture.layers - 1}" in stage.layers and architecture.norm_first)
    # A block's backward pass holds the gradients of the stream and of the MLP's wide layer.
    wide = stage.tokens(rows) * architecture.mlp / stage.config.parallel.tensor * itemsize
    passing = stream + wide * (1 + architecture.is_modern) + recompute * max(blocks, default=0)
    if "head" in stage.layers:
        kept += stage.targets(rows) * (_norm_input(stage) + 2 * vector / stage.token_shares + vector)
        passing = max(passing + stage.words * itemsize, _cross_entropy(stage, rows))
    return min(len(stage.cuts) - stage.index, stage.micro_batches(rows)) * kept + passing


def _norm_input(stage: Stage) -> float:
    """For each token. On a CPU, PyTorch's norms are given a copy in fp32."""
    is_kept_as_it_is = stage.on_gpu or (stage.precision == "bf16" and bool(OWN_NORMS))
    return stage.architecture.hidden * (stage.itemsize if is_kept_as_it_is else FP32) / stage.token_shares


def _block(stage: Stage, queries: int, keys: int) -> float:
    """What its forward pass keeps for the backward pass. Dropout keeps nothing."""
    architecture, config, hidden = stage.architecture, stage.config, stage.architecture.hidden
    norms = _norm_input(stage) * (queries + (keys if architecture.norm_first else queries))
    inputs = (keys + queries) * hidden  # of attention and the MLP: whole, even with sequence parallelism
    split = 2 * (keys + queries) * hidden + 2 * queries * architecture.mlp
    if architecture.is_modern:  # rotated queries and keys, the gate and its product
        split += (keys + queries) * hidden + 2 * queries * architecture.mlp
    if config.model.kernels == "torch" and config.model.dropout:  # attention weights, before and after dropout
        split += 2 * queries * architecture.heads * config.data.seq_len
    return norms + (inputs + split / config.parallel.tensor) * stage.itemsize


def _cross_entropy(stage: Stage, rows: int) -> float:
    """One chunk's logits and the table's gradient, as if nothing were fused."""
    targets, is_half = stage.targets(rows), stage.itemsize < FP32
    logits = targets / math.ceil(targets / MOST_ROWS) * stage.words / stage.architecture.hidden
    forward = logits * (stage.itemsize + FP32 * (1 + is_half)) + stage.words * FP32
    return max(forward, stage.words * FP32 * (1 + is_half))


GIB = 1 << 30
GPU_RESERVE, GPU_MARGIN = 2 * GIB, 0.15  # for CUDA's context, NCCL and cuBLAS; then for the allocator's gaps
CPU_RESERVE, CPU_MARGIN = 1 * GIB, 0.5  # for the libraries; then for the system, and freed memory that malloc keeps


def usable(total: float, on_gpu: bool) -> float:
    """The bytes that tensors may take."""
    reserve, margin = (GPU_RESERVE, GPU_MARGIN) if on_gpu else (CPU_RESERVE, CPU_MARGIN)
    return max(0, total - reserve) * (1 - margin)


def needed(stages: list[Stage], rows: int) -> float:
    """On the fullest rank's device."""
    footprints = [footprint(stage, rows) for stage in stages]
    return max(each.peak + (0 if stages[0].on_gpu else each.host) for each in footprints)


def max_micro_batch(stages: list[Stage], room: float, most: int) -> int:
    """0 if not one fits."""
    return bisect(range(1, most + 1), room, key=lambda rows: needed(stages, rows))
