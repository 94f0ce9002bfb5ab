"""Estimates the time of a training step from its FLOPs and its communication, with every collective as a ring."""

from typing import NamedTuple

from megabpdec.engine import memory
from megabpdec.engine.memory import FP32, Stage
from megabpdec.model.flops import PASSES, flops_per_token
from megabpdec.utils.resources import Gpu

# These are assumptions, not measurements. `assumptions` prints them with every plan.
UNCOMPILED_SPEED = 0.75  # relative to compiled blocks
LAUNCH_SECONDS = 0.0005  # to launch one block's kernels, forward and backward, for one micro-batch
LINK_EFFICIENCY = 0.7  # the share of a link's published bandwidth that a ring reaches
MAX_OVERLAP = 0.5  # the share of data-parallel communication that can overlap computation
UPDATES_PER_S, OFFLOADED_UPDATES_PER_S = 50e9, 0.5e9  # parameters that one rank's optimizer updates


class Cluster(NamedTuple):
    gpu: Gpu
    gpus: int
    gpus_per_node: int
    utilisation: float  # the share of the published FLOP/s that kernels reach

    @property
    def node_bandwidth(self) -> float:
        """Bytes a second for a ring within one node."""
        return self.gpu.link_gb_per_s * 1e9 * LINK_EFFICIENCY

    def job_bandwidth(self, network_cards: float) -> float:
        """Bytes a second for a ring that spans the job, and leaves each node through this many network cards."""
        network = network_cards * self.gpu.network_gbit_per_s / 8 * 1e9 * LINK_EFFICIENCY
        return min(self.node_bandwidth, network) if self.gpus > self.gpus_per_node else self.node_bandwidth


class StepTime(NamedTuple):
    seconds: float
    bubble: float  # the share of the forward and backward passes' time for which the average stage is idle


class Traffic(NamedTuple):
    """The bytes that one rank sends in a step, for each kind of parallelism."""

    data: float
    tensor: float
    pipeline: float


def step_time(stages: list[Stage], micro_batch_size: int, cluster: Cluster) -> StepTime:
    parallel, num_micro_batches = stages[0].parallel, stages[0].num_micro_batches(micro_batch_size)
    flops = flops_per_token(stages[0].architecture, stages[0].objective)
    if cluster.gpus_per_node % (cluster.gpus // len(stages)) == 0:  # each stage lies within one node
        data_bandwidth = cluster.node_bandwidth
    else:  # the data-parallel ranks of one node pool their network cards
        data_bandwidth = cluster.job_bandwidth(cluster.gpus_per_node / parallel.tensor)
    # In micro-batches. ZeRO 1 can overlap its gradient reduction only with the last backward pass.
    overlap_window = num_micro_batches if parallel.zero > 1 else 1 - 1 / PASSES
    updates_per_s = OFFLOADED_UPDATES_PER_S if parallel.offload else UPDATES_PER_S

    per_micro_batch, after_passes = [], []  # seconds, for each stage
    for stage in stages:
        sent, compute = traffic(stage, micro_batch_size), _compute_seconds(stage, micro_batch_size, flops, cluster)
        communication = sent.tensor / cluster.node_bandwidth + sent.pipeline / cluster.job_bandwidth(1)
        per_micro_batch.append(compute + communication / num_micro_batches)
        reduction = sent.data / data_bandwidth
        overlapped = min(MAX_OVERLAP * reduction, overlap_window * compute)
        after_passes.append(reduction - overlapped + stage.elements / stage.dp_size / updates_per_s)
    # The first micro-batch goes through every stage, and the others follow at the pace of the slowest.
    in_passes = sum(per_micro_batch) + (num_micro_batches - 1) * max(per_micro_batch)
    busy = num_micro_batches * sum(per_micro_batch) / len(stages)
    return StepTime(in_passes + max(after_passes), bubble=max(0, 1 - busy / in_passes))


def assumptions(cluster: Cluster, precision: str) -> list[str]:
    gpu, is_one_node = cluster.gpu, cluster.gpus <= cluster.gpus_per_node
    network = "" if is_one_node else f" and of {gpu.network_gbit_per_s:g} Gbit/s for each GPU between nodes"
    return [
        f"Kernels reach {cluster.utilisation:.0%} of {_peak_flops(gpu, precision) / 1e12:g} TFLOP/s, or "
        f"{cluster.utilisation * UNCOMPILED_SPEED:.0%} without torch.compile (as under ZeRO 3).",
        f"Launching a layer's kernels takes {LAUNCH_SECONDS * 1e3:g} ms for each micro-batch.",
        f"Collectives reach {LINK_EFFICIENCY:.0%} of {gpu.link_gb_per_s:g} GB/s within a node{network}, "
        "with no latency.",
        f"Up to {MAX_OVERLAP:.0%} of data-parallel communication overlaps computation. No other communication does.",
        f"A rank's optimizer updates {UPDATES_PER_S / 1e9:g} billion parameters a second, or "
        f"{OFFLOADED_UPDATES_PER_S / 1e9:g} billion with parallel.offload.",
        "Samples have no padding. Validation, checkpoints and restarts take no time.",
    ]


def _peak_flops(gpu: Gpu, precision: str) -> float:
    return (gpu.fp32_tflops if precision == "fp32" else gpu.tflops) * 1e12


def _compute_seconds(stage: Stage, micro_batch_size: int, flops: dict[str, float], cluster: Cluster) -> float:
    """For one micro-batch, forward and backward."""
    passes = PASSES + 1 if stage.train.recompute else PASSES
    per_token = passes * sum(flops[block] for block in stage.blocks)
    if "head" in stage.layers:
        per_token += PASSES * flops["head"]
    rate = _peak_flops(cluster.gpu, stage.precision) * cluster.utilisation
    rate *= stage.parallel.tensor * (1 if stage.is_compiled else UNCOMPILED_SPEED)
    launching = (
        len(stage.blocks + (stage.generator.blocks if stage.generator else [])) * LAUNCH_SECONDS * passes / PASSES
    )
    return per_token * stage.count("tokens", micro_batch_size) / rate + launching


def traffic(stage: Stage, micro_batch_size: int) -> Traffic:
    count = stage.num_micro_batches(micro_batch_size)
    pipeline = count * stage.boundary_bytes(micro_batch_size) + _shared_gradient_bytes(stage)
    return Traffic(_data_parallel_bytes(stage, count), _tensor_parallel_bytes(stage, micro_batch_size), pipeline)


def _ring(ranks: int) -> float:
    """The share of a tensor that a rank sends in one round: an all-gather, a reduce-scatter or half an all-reduce."""
    return (ranks - 1) / ranks


def _shared_gradient_bytes(stage: Stage) -> float:
    """The stages that hold copies of a tied or shared weight all-reduce its gradient, once in a step."""
    elements = 0.0
    for weight in stage.weights:
        if len(weight.layers) > 1:
            holders = sum(not weight.layers.isdisjoint(layers) for layers in stage.partition)
            elements += 2 * _ring(holders) * weight.size
    return FP32 * elements / stage.dp_size


def _data_parallel_bytes(stage: Stage, num_micro_batches: int) -> float:
    whole, zero = stage.elements, stage.parallel.zero
    gradients = whole if zero == 1 else whole * num_micro_batches
    weights = whole
    if zero == 3:
        # The forward pass gathers the weights. The backward pass gathers again those that are no longer live.
        sharded = whole - stage.persistent_elements
        again = max(0, sharded + 2 * _regathered_elements(stage) - memory.LIVE_BUCKETS * memory.BUCKET_ELEMENTS)
        weights = num_micro_batches * (sharded + again) + stage.persistent_elements
    return _ring(stage.dp_size) * (FP32 * gradients + stage.itemsize * weights)


def _regathered_elements(stage: Stage) -> int:
    """What ZeRO 3 gathers more than once in a pass. A shared group of layers is kept if it fits."""
    architecture, live = stage.architecture, memory.LIVE_BUCKETS * memory.BUCKET_ELEMENTS
    elements = stage.word_elements if architecture.tie_embeddings else 0
    if architecture.layer_groups and stage.shared_elements > architecture.layer_groups * live:
        uses = architecture.layers / (architecture.layer_groups * architecture.layers_per_group)
        elements += round(stage.shared_elements * (uses - 1))
    return elements


def _tensor_parallel_bytes(stage: Stage, micro_batch_size: int) -> float:
    parallel = stage.parallel
    per_micro_batch = _tensor_parallel_elements(stage, micro_batch_size) * stage.itemsize
    replicated = sum(weight.size for weight in stage.weights if not weight.is_sharded)
    # The replicated weights' gradients are all-reduced once in a step.
    per_step = 2 * FP32 * replicated / stage.dp_size
    if parallel.sequence and parallel.zero == 3:  # and here also in every backward pass
        per_micro_batch += 2 * replicated * stage.itemsize
    return _ring(parallel.tensor) * (stage.num_micro_batches(micro_batch_size) * per_micro_batch + per_step)


def _tensor_parallel_elements(stage: Stage, micro_batch_size: int) -> int:
    """A micro-batch's activations, times their rounds. Entering or leaving a tensor-parallel region takes two."""
    architecture = stage.architecture
    tokens, targets = stage.count("tokens", micro_batch_size), stage.count("targets", micro_batch_size)
    elements = 2 * tokens * architecture.embedding_width if "embeddings" in stage.layers else 0
    if stage.generator:
        elements += _tensor_parallel_elements(stage.generator, micro_batch_size)
        elements += 2 * tokens * architecture.embedding_width if architecture.stops_gradient else 0
    if "head" in stage.layers and not architecture.generator:
        elements += 2 * targets * architecture.output_width
    if stage.teacher and stage.teacher_shards > 1:  # an all-reduce after its embeddings and each sublayer
        elements += 2 * tokens * (stage.teacher.embedding_width + 2 * stage.teacher.layers * stage.teacher.hidden)
    if architecture.num_kv_heads % stage.parallel.tensor:  # ranks that split a key head all-gather the keys and values
        keys = sum(stage.count(block.keys, micro_batch_size) for block in stage.block_passes)
        rounds = 3 if stage.train.recompute else 2
        elements += rounds * 2 * keys * architecture.num_kv_heads * architecture.head_size
    return elements + _block_vectors(stage, micro_batch_size) * architecture.hidden


def _block_vectors(stage: Stage, micro_batch_size: int) -> int:
    """The hidden vectors that the blocks exchange, times their rounds."""
    vectors, targets = 0, stage.count("targets", micro_batch_size)
    # Recomputation stops at the last tensor that it needs, which in a pre-LN block comes before the MLP's all-reduce.
    repeated_exits = 1 if stage.architecture.pre_norm and not stage.is_compiled else 2
    for block in stage.block_passes:
        queries, keys = stage.count(block.queries, micro_batch_size), stage.count(block.keys, micro_batch_size)
        vectors += 2 * (keys + 3 * queries)
        if stage.train.recompute and stage.parallel.sequence:
            vectors += keys + queries + repeated_exits * queries
        elif stage.train.recompute:
            vectors += 2 * repeated_exits * queries
        if stage.parallel.sequence and queries < keys:  # selecting the targets from among the tokens
            vectors += 2 * targets
    if stage.parallel.sequence and stage.ends_encoder:  # likewise
        vectors += 2 * targets
    return vectors
