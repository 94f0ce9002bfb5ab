"""The memory that a rank needs, worked out without running anything. tests/planner compares it with real ranks."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.model.architecture import Architecture
from megabpdec.model.cost import forward_flops
from megabpdec.model.network import WORDS
from megabpdec.model.weights import shapes
from megabpdec.objectives.sizes import Sizes, row_sizes
from megabpdec.parallel.sharding import split_of
from megabpdec.parallel.stages import balance
from megabpdec_kernels.cross_entropy import MOST_ROWS

BUCKET_ELEMENTS = 25_000_000  # DeepSpeed's default, 5e8, takes gigabytes and leaves nothing to overlap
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
    zero = _zero(stage)
    # A stage keeps a buffer for each neighbour. On the last, two old losses each hold an input and its gradient.
    received = stage.crossing(stage.index, rows) * (5 if "head" in stage.layers else 1)
    received += stage.crossing(stage.index + 1, rows)
    return zero._replace(state=zero.state + received, activations=zero.activations + _activations(stage, rows))


@cache
def _cuts(costs: tuple[tuple[str, float], ...], stages: int) -> list[list[str]]:
    return balance(dict(costs), stages)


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


def _zero(stage: Stage) -> Footprint:
    """What DeepSpeed keeps under the settings of zero.py, which isn't what the ZeRO paper says."""
    parallel, itemsize, is_half = stage.config.parallel, stage.itemsize, stage.itemsize < FP32
    whole, shard, bucket = stage.elements, stage.elements / stage.data_ranks, BUCKET_ELEMENTS
    largest, filled = max(weight.size for weight in stage.weights), min(whole, bucket)
    weights, optimizer, in_passes, update = float(itemsize * whole), 3 * FP32 * shard, 0.0, FP32 * shard

    gradients: float
    if parallel.zero == 1 and stage.precision == "bf16" and not parallel.offload:  # its BF16_Optimizer
        gradients, update = (itemsize + FP32) * whole, FP32 * whole  # all of them are copied to be averaged
    elif parallel.zero == 1:
        gradients, update = FP32 * (whole + bucket), update + FP32 * filled
    elif parallel.zero == 2:
        gradients = 0 if parallel.offload and not is_half else FP32 * shard
        in_passes = itemsize * bucket * (1 + stage.on_gpu) + FP32 * filled  # a GPU fills one while it sends another
        in_passes += itemsize * filled if is_half else gradients  # in fp32, a second shard waits to be added
    else:
        weights = itemsize * (shard + stage.kept_whole)
        optimizer -= 0 if is_half or parallel.offload else FP32 * shard  # the weights are their own fp32 copy
        gradients = FP32 * (bucket + (0 if parallel.offload else shard))
        in_passes = itemsize * min(whole - stage.kept_whole, LIVE_BUCKETS * bucket) + FP32 * filled

    update += FP32 * shard * (stage.config.optimizer.name == "lamb")
    saved = 3 * FP32 * shard
    if parallel.offload:
        # With it go the gradients, a second set in which they add up, and room to convert the new weights.
        sums = 0 if is_half and parallel.zero < 3 else FP32
        offloaded = optimizer + (FP32 + sums + itemsize * (parallel.zero < 3)) * shard + itemsize * largest
        return Footprint(weights + gradients + itemsize * largest, in_passes, FP32 * filled, offloaded, saved)
    return Footprint(weights + gradients + optimizer, in_passes, update, 0, saved)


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
    """For each token. On a CPU, norms work in fp32."""
    return stage.architecture.hidden * (stage.itemsize if stage.on_gpu else FP32) / stage.token_shares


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
