"""Estimates a rank's memory from formulas, without running anything. tests/planner checks them against real ranks.

The planner, `train.micro_batch=auto` and `megabpdec slurm` use the estimate. Sizes are in bytes unless named elements.
"""

import math
from bisect import bisect
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from megabpdec.config.schema import ParallelConfig, TrainConfig
from megabpdec.distributed.parallel_dims import teacher_shards
from megabpdec.distributed.tensor_parallel import tensor_shardings
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import BlockPass, Extent, decoder_of
from megabpdec.model.detection import GENERATOR, build_model
from megabpdec.model.flops import head_widths
from megabpdec.model.model import OUTPUT_MATRIX, WORD_EMBEDDINGS
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OptimizerSpec
from megabpdec_kernels.attention.torch_attention import BLOCK, torch_attention
from megabpdec_kernels.cross_entropy import CPU_LSE_ELEMENTS, MAX_CHUNK_ROWS
from megabpdec_kernels.instruction_sets import CUSTOM_NORMS

GIB = 1 << 30
FP32 = 4  # bytes in an element

# The engine reads these too, so that the estimate follows what it does.
REDUCE_BUCKET_ELEMENTS = 12_000_000  # ZeRO 1 and 2: large enough for few launches, small enough to overlap
BUCKET_ELEMENTS = 25_000_000  # ZeRO 3. DeepSpeed's default, 5e8, takes gigabytes and leaves nothing to overlap
LIVE_BUCKETS = 4  # ZeRO 3 gathers this many buckets of weights ahead of their use
PERSISTENCE_THRESHOLD = 100_000  # under ZeRO 3, a weight of at most this many elements stays gathered

# The reserve is set aside first, and the margin is the share of the rest that is kept free.
GPU_RESERVE, GPU_MARGIN = 2 * GIB, 0.15  # for CUDA's context, NCCL and cuBLAS; for fragmentation
CPU_RESERVE, CPU_MARGIN = 1 * GIB, 0.5  # for the libraries; for the system, and freed memory that malloc keeps


class Weight(NamedTuple):
    name: str
    layers: frozenset[str]  # those that use it. Every stage with one of them holds a copy
    shape: torch.Size  # of the whole weight
    size: int  # the elements on one tensor-parallel rank
    is_sharded: bool


@dataclass(frozen=True)
class Stage:
    """What each rank of one pipeline stage holds. A job without pipeline parallelism has one stage."""

    architecture: Architecture
    objective: ObjectiveSpec
    train: TrainConfig
    parallel: ParallelConfig
    optimizer: OptimizerSpec
    dp_size: int  # the data-parallel size
    precision: str
    on_gpu: bool
    is_compiled: bool
    uses_torch_attention: bool
    has_dropout: bool
    partition: list[list[str]]  # every stage's layers
    index: int

    @property
    def layers(self) -> list[str]:
        return self.partition[self.index]

    @property
    def blocks(self) -> list[str]:
        return [layer for layer in self.layers if layer not in ("embeddings", "head")]

    @property
    def ends_encoder(self) -> bool:
        return f"encoder.{self.architecture.layers - 1}" in self.layers

    @property
    def itemsize(self) -> int:
        return FP32 if self.precision == "fp32" else 2

    @property
    def sequence_shards(self) -> int:
        return self.parallel.tensor if self.parallel.sequence else 1

    @property
    def teacher(self) -> Architecture | None:
        return self.architecture.teacher if "head" in self.layers else None

    @cached_property
    def generator(self) -> "Stage | None":
        """The generator, as if it were a model of its own. It is on the first stage."""
        generator = self.architecture.generator
        if not generator or self.index:
            return None
        layers = ["embeddings", *decoder_of(generator).passes_by_layer(), "head"]
        return replace(self, architecture=generator, partition=[layers])

    @cached_property
    def teacher_shards(self) -> int:
        return teacher_shards(self.teacher, self.parallel.tensor) if self.teacher else 1

    @cached_property
    def teacher_elements(self) -> int:
        """ZeRO doesn't shard them."""
        return sum(weight.size for weight in _weights(self.teacher, self.teacher_shards)) if self.teacher else 0

    @cached_property
    def weights(self) -> list[Weight]:
        weights = _weights(self.architecture, self.parallel.tensor)
        return [weight for weight in weights if not weight.layers.isdisjoint(self.layers)]

    @cached_property
    def elements(self) -> int:
        return sum(weight.size for weight in self.weights)

    @cached_property
    def word_elements(self) -> int:
        """Those of the word embeddings, which the first stage holds, and the last too if the head is tied."""
        return self._elements_of(WORD_EMBEDDINGS) or self._elements_of(GENERATOR + WORD_EMBEDDINGS)

    @cached_property
    def output_elements(self) -> int:
        """Those of the head's projection onto the vocabulary, tied or not."""
        name = WORD_EMBEDDINGS if self.architecture.tie_embeddings else OUTPUT_MATRIX
        return self._elements_of(name) if "head" in self.layers else 0

    @cached_property
    def shared_elements(self) -> int:
        """Those that several of this stage's blocks use."""
        blocks = set(self.blocks)
        return sum(weight.size for weight in self.weights if len(weight.layers & blocks) > 1)

    @cached_property
    def persistent_elements(self) -> int:
        """Those that ZeRO 3 keeps gathered."""
        return sum(weight.size for weight in self.weights if weight.size <= PERSISTENCE_THRESHOLD)

    @cached_property
    def optimizer_elements(self) -> int:
        """Those of the optimizer's state, such as Adam's moments, before ZeRO shards it."""
        return sum(weight.size * len(self.optimizer.state(weight.name, len(weight.shape))) for weight in self.weights)

    @cached_property
    def optimizer_workspace(self) -> float:
        """What an update allocates on the device for whole matrices."""
        shapes = {weight.name: weight.shape for weight in self.weights}
        return FP32 * self.optimizer.workspace(shapes, self.dp_size * self.parallel.tensor)

    @cached_property
    def block_passes(self) -> list[BlockPass]:
        by_layer = decoder_of(self.architecture).passes_by_layer()
        return [each for block in self.blocks for each in by_layer[block]]

    def num_micro_batches(self, micro_batch_size: int) -> int:
        return math.ceil(self.train.global_batch / (self.dp_size * micro_batch_size))

    def count(self, extent: Extent, samples: int) -> int:
        """The most tokens, or targets, that this many samples give."""
        sizes = self.objective.max_sizes
        return samples * (sizes.inputs if extent == "tokens" else sizes.targets)

    def boundary_bytes(self, micro_batch_size: int) -> float:
        """The activations that this stage receives and sends for one micro-batch."""
        decoder, vectors = decoder_of(self.architecture), 0
        for index in (self.index, self.index + 1):
            if 0 < index < len(self.partition):
                inputs = decoder.stage_inputs(self.partition[index][0].partition(".")[0])
                vectors += sum(self.count(extent, micro_batch_size) for extent in inputs.values())
        return vectors / self.sequence_shards * self.architecture.hidden * self.itemsize

    def _elements_of(self, name: str) -> int:
        return sum(weight.size for weight in self.weights if weight.name == name)


@cache
def _weights(architecture: Architecture, tensor_ranks: int) -> list[Weight]:
    if tensor_ranks > 1:
        return [
            weight._replace(size=math.ceil(weight.size / tensor_ranks)) if weight.is_sharded else weight
            for weight in _weights(architecture, 1)
        ]
    # Fewer heads give the same shapes, without building dropout seeds for each head.
    if not (architecture.head_dim or "bias" in architecture.relative_terms):
        architecture = replace(architecture, heads=architecture.heads // architecture.num_kv_heads, kv_heads=1)
    model = build_model(architecture, torch_attention)
    sharded = tensor_shardings(model)
    return [
        Weight(name, frozenset(model.layers_using[name]), shape, shape.numel(), name in sharded)
        for name, shape in model.full_shapes.items()
    ]


class Footprint(NamedTuple):
    """The memory of one rank's tensors."""

    state: float  # kept from one micro-batch to the next: weights, gradients and optimizer state
    activations: float  # the most above `state` during a forward or backward pass, temporaries included
    update: float  # the most above `state` while gradients are reduced and applied
    offloaded: float  # in main memory
    checkpoint: float  # in main memory, while a checkpoint is written

    @property
    def peak(self) -> float:
        return self.state + max(self.activations, self.update)

    @property
    def host(self) -> float:
        return self.offloaded + self.checkpoint


def footprint(stage: Stage, micro_batch_size: int) -> Footprint:
    """Assumes that every sample is full."""
    zero = _zero_3(stage) if stage.parallel.zero == 3 else _zero_1_or_2(stage, micro_batch_size)
    state = zero.state + stage.teacher_elements * stage.itemsize
    activations = zero.activations + _activations(stage, micro_batch_size)
    return zero._replace(state=state, activations=activations, update=zero.update + stage.optimizer_workspace)


def peak_memory(stages: list[Stage], micro_batch_size: int) -> float:
    """The peak on the fullest rank's device."""
    footprints = [footprint(stage, micro_batch_size) for stage in stages]
    return max(each.peak + (0 if stages[0].on_gpu else each.host) for each in footprints)


def memory_budget(total: float, on_gpu: bool) -> float:
    """How much of a device's `total` memory tensors may take."""
    reserve, margin = (GPU_RESERVE, GPU_MARGIN) if on_gpu else (CPU_RESERVE, CPU_MARGIN)
    return max(0, total - reserve) * (1 - margin)


def max_micro_batch(stages: list[Stage], budget: float, limit: int) -> int:
    """The largest micro-batch size up to `limit` that fits in `budget`, or 0 if none does."""
    return bisect(range(1, limit + 1), budget, key=lambda size: peak_memory(stages, size))


def _zero_1_or_2(stage: Stage, micro_batch_size: int) -> Footprint:
    parallel, itemsize, ranks = stage.parallel, stage.itemsize, stage.dp_size
    whole, shard = stage.elements, stage.elements / ranks
    bucket = min(whole, max(REDUCE_BUCKET_ELEMENTS, stage.word_elements, stage.output_elements))
    state = float(itemsize * whole)
    in_passes = itemsize * bucket / 2  # on average, a bucket is half full
    if parallel.zero == 1 and stage.num_micro_batches(micro_batch_size) > 1 and (ranks > 1 or parallel.offload):
        state += FP32 * whole  # gradient accumulation keeps unsharded gradients
    elif ranks > 1:
        state += FP32 * stage.word_elements * (1 + 1 / ranks)  # the last bucket is still in flight in the next pass
        in_passes += FP32 * bucket
    saved = FP32 * (shard + stage.optimizer_elements / ranks)  # the master weights and the optimizer's state
    sharded = saved + FP32 * shard  # and the gradients
    temporaries = FP32 * shard * stage.optimizer.temporaries
    update = (2 * itemsize + FP32) * bucket  # the last bucket's gradients, their flat copy, and that copy in fp32
    if parallel.offload:
        return Footprint(state, in_passes, update, sharded + temporaries, saved)
    return Footprint(state + sharded, in_passes, max(update, temporaries), 0, saved)


def _zero_3(stage: Stage) -> Footprint:
    """What DeepSpeed keeps under the settings in deepspeed_backend.py, which differs from the ZeRO paper."""
    itemsize, whole, shard = stage.itemsize, stage.elements, stage.elements / stage.dp_size
    filled_bucket = FP32 * min(whole, BUCKET_ELEMENTS)
    state = itemsize * (shard + stage.persistent_elements) + FP32 * BUCKET_ELEMENTS
    in_passes = itemsize * min(whole - stage.persistent_elements, LIVE_BUCKETS * BUCKET_ELEMENTS) + filled_bucket
    saved = FP32 * (shard + stage.optimizer_elements / stage.dp_size)
    sharded = saved + FP32 * shard
    if stage.parallel.offload:  # which adds a second set of gradients, and a buffer for converting the new weights
        buffer = itemsize * max(weight.size for weight in stage.weights)
        return Footprint(state + buffer, in_passes, filled_bucket, sharded + FP32 * shard + buffer, saved)
    if itemsize == FP32:  # the weights are their own master copy
        sharded -= FP32 * shard
    return Footprint(state + sharded, in_passes, FP32 * shard * (1 + stage.optimizer.temporaries), 0, saved)


def _activations(stage: Stage, micro_batch_size: int) -> float:
    saved, temporary = _saved_and_temporary(stage, micro_batch_size)
    if stage.generator:  # its passes come before the discriminator's forward pass, and after its backward pass
        of_generator = _saved_and_temporary(stage.generator, micro_batch_size)
        waiting = stage.generator.output_elements * stage.itemsize  # the output matrix's gradient
        saved, temporary = saved + of_generator[0] + waiting, max(temporary, of_generator[1] - saved - waiting)
    in_flight = min(len(stage.partition) - stage.index, stage.num_micro_batches(micro_batch_size))  # under 1F1B
    return in_flight * saved + temporary


def _saved_and_temporary(stage: Stage, micro_batch_size: int) -> tuple[float, float]:
    architecture = stage.architecture
    tokens, targets = stage.count("tokens", micro_batch_size), stage.count("targets", micro_batch_size)
    residual = tokens * architecture.hidden * stage.itemsize / stage.sequence_shards
    blocks = [_block(stage, each, micro_batch_size) for each in stage.block_passes]

    # What each micro-batch in flight saves for its backward pass.
    saved = stage.boundary_bytes(micro_batch_size) + (len(blocks) * residual if stage.train.recompute else sum(blocks))
    if "embeddings" in stage.layers:
        saved += tokens * _embeddings(stage)
    if stage.ends_encoder and architecture.pre_norm:
        saved += tokens * _norm(stage, architecture.hidden)
    # What one block's backward pass holds: the gradients of the residual stream and of the MLP's wide layer.
    wide = tokens * architecture.mlp / stage.parallel.tensor * stage.itemsize
    temporary = residual + wide * (2 if architecture.gated_mlp else 1)
    if stage.on_gpu and architecture.relative_terms:  # the kernels' scores and gradients for each token and bucket
        per_bucket = architecture.content_terms * (stage.itemsize + FP32) + 8 * ("bias" in architecture.relative_terms)
        temporary += tokens * architecture.heads / stage.parallel.tensor * architecture.relative_rows * per_bucket
    temporary += stage.shared_elements * stage.itemsize  # their gradients stay until the first layer has added to them
    if stage.train.recompute:
        temporary += max(blocks, default=0)
    if "head" in stage.layers and architecture.generator:  # the detector: a norm, and each layer's input
        saved += 3 * residual + (tokens * _norm(stage, architecture.hidden) if architecture.detector_adds_cls else 0)
    elif "head" in stage.layers:
        saved += targets * _head(stage)
        temporary = max(temporary + stage.output_elements * stage.itemsize, _cross_entropy(stage, targets))
        # Each further group of targets has its own gradient of an output matrix.
        saved += (len(set(stage.objective.groups)) - 1) * stage.output_elements * stage.itemsize
    if stage.teacher:  # it runs before the student's layers, and leaves a vector for each target
        temporary = max(temporary, _teacher_pass(stage, stage.teacher, tokens) - saved)
        saved += targets * stage.teacher.output_width * stage.itemsize
    return saved, temporary


def _teacher_pass(stage: Stage, teacher: Architecture, tokens: int) -> float:
    """The most that one of its blocks holds without gradients, as if nothing were fused."""
    attention = (8 if teacher.has_rope else 4) * teacher.hidden  # RoPE copies the queries and the keys
    mlp = (4 if teacher.gated_mlp else 2) * teacher.mlp
    return tokens * (4 * teacher.hidden + max(attention, mlp) / stage.teacher_shards) * stage.itemsize


def _norm(stage: Stage, width: int) -> float:
    """What a norm saves for each token."""
    if stage.on_gpu or (stage.precision == "bf16" and CUSTOM_NORMS):
        return width * stage.itemsize / stage.sequence_shards
    # On a CPU, PyTorch's norms are given an fp32 copy of the input, and its RMSNorm also saves that copy normalised.
    copies = 2 if stage.architecture.norm == "rms_norm" else 1
    return copies * width * FP32 / stage.sequence_shards


def _embeddings(stage: Stage) -> float:
    """What the embeddings save for each token."""
    architecture = stage.architecture
    norm = _norm(stage, architecture.embedding_width) if architecture.embedding_norm else 0
    return norm + architecture.embedding_size * stage.itemsize / stage.sequence_shards  # the projection's input


def _block(stage: Stage, block: BlockPass, micro_batch_size: int) -> float:
    """What one pass saves for the backward pass. Dropout saves nothing. A pass without an MLP is overestimated."""
    architecture = stage.architecture
    queries, keys = stage.count(block.queries, micro_batch_size), stage.count(block.keys, micro_batch_size)
    norms = _norm(stage, architecture.hidden) * (queries + (keys if architecture.pre_norm else queries))
    inputs = (keys + queries) * architecture.hidden  # of attention and the MLP: whole even with sequence parallelism
    sharded = _attention_elements(stage, block, queries, keys) + queries * _mlp_elements(architecture)
    return norms + (inputs + sharded / stage.parallel.tensor) * stage.itemsize


def _attention_elements(stage: Stage, block: BlockPass, queries: int, keys: int) -> float:
    architecture, width = stage.architecture, stage.architecture.attention_width
    elements = 2 * (queries + keys) * width  # the kernel's inputs and output. Grouped keys and values are repeated
    # A view of the QKV projection keeps all of it alive, even the parts that the kernel got a copy of.
    is_grouped = architecture.num_kv_heads < architecture.heads
    if architecture.has_rope and not is_grouped:
        elements += (queries + keys) * width
    elif is_grouped and not architecture.has_rope:
        elements += 2 * keys * architecture.num_kv_heads * architecture.head_size
    if architecture.content_terms and not block.is_cross:  # the buckets' embeddings, and their queries and keys
        elements += architecture.relative_rows * 2 * (architecture.hidden * stage.parallel.tensor + width)
    return elements + (_torch_attention_elements(stage, block, queries) if stage.uses_torch_attention else 0)


def _torch_attention_elements(stage: Stage, block: BlockPass, queries: int) -> float:
    """What PyTorch's attention saves beyond what our kernels do."""
    architecture, keys_read, copies = stage.architecture, stage.objective.data.seq_len, 0
    if block.is_local:  # it copies the queries, and for each block of them the keys and values that they reach
        keys_read = min(keys_read, architecture.window + 2 * BLOCK)
        copies = (queries + 2 * math.ceil(queries / BLOCK) * keys_read) * architecture.hidden
    weights = 2 * queries * architecture.heads * keys_read  # before and after dropout
    if architecture.relative_terms and not block.is_cross:  # and each pair's bucket, as int64
        return copies + weights / (1 if stage.has_dropout else 2) + queries * keys_read * 8 / stage.itemsize
    return copies + (weights if stage.has_dropout else 0)


def _mlp_elements(architecture: Architecture) -> int:
    """For each token: the activation's input and output, and in a gated MLP also the gate and the product."""
    if architecture.gated_mlp:
        return 4 * architecture.mlp
    return architecture.mlp * (1 if architecture.activation == "relu" else 2)  # ReLU needs only its output


def _head(stage: Stage) -> float:
    """For each target: the dense layers' inputs and outputs, the norm's input, and the gradient from the loss."""
    widths = head_widths(stage.architecture)
    dense = sum(map(sum, pairwise(widths))) * stage.itemsize / stage.sequence_shards
    norm = _norm(stage, widths[-1]) if stage.architecture.lm_head == "dense_norm" else 0
    return dense + norm + widths[-1] * stage.itemsize


def _cross_entropy(stage: Stage, targets: int) -> float:
    """One chunk's logits and the output matrix's gradient, as if nothing were fused."""
    logits = targets / math.ceil(targets / MAX_CHUNK_ROWS) * stage.output_elements / stage.architecture.output_width
    fp32_copies = 1 if stage.itemsize == FP32 else 2
    in_logsumexp = logits if stage.on_gpu or stage.teacher else min(logits, CPU_LSE_ELEMENTS)
    forward = logits * (stage.itemsize + FP32 * (fp32_copies - 1)) + (in_logsumexp + stage.output_elements) * FP32
    if stage.teacher:  # its logits, and what the two softmaxes at the temperature need
        forward += logits * (stage.itemsize + 2 * FP32)
    if stage.objective.objective.detects:  # the sampler's draws, as integers and as floats
        forward += logits * FP32
    return max(forward, stage.output_elements * FP32 * fp32_copies)
