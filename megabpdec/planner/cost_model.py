"""The bytes that a rank sends in one step, if every collective runs as a ring.

How long a step might take. Every constant here is an assumption: none was measured on a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megabpdec.engine import memory
from megabpdec.engine.memory import FP32, Stage
from megabpdec.model.flops import PASSES, forward_flops
from megabpdec.utils.resources import Gpu


class Traffic(NamedTuple):
    data: float
    tensor: float
    pipeline: float


def traffic(stage: Stage, rows: int) -> Traffic:
    count = stage.micro_batches(rows)
    return Traffic(_among_replicas(stage, count), _within_layers(stage, rows, count), _between(stage, rows, count))


def is_compiled(stage: Stage) -> bool:
    """As `train` chooses, on a machine that has a compiler."""
    config = stage.config
    is_wanted = stage.on_gpu if config.train.compile == "auto" else config.train.compile
    return is_wanted and config.parallel.zero < 3 and config.model.kernels != "torch"


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends to gather, scatter or broadcast it. An all-reduce takes two rounds."""
    return (ranks - 1) / ranks


def _among_replicas(stage: Stage, count: int) -> float:
    whole, zero = stage.elements, stage.config.parallel.zero
    if zero < 3:
        gradients, weights = whole * (count if zero == 2 else 1), whole
    else:
        # Each pass gathers the weights, and the embeddings twice, but for those still gathered when it turns back.
        sharded = whole - stage.kept_whole
        again = max(0, sharded + 2 * stage.words - memory.LIVE_BUCKETS * memory.BUCKET_ELEMENTS)
        gradients, weights = count * whole, count * (sharded + again) + stage.kept_whole
    return _ring(stage.data_ranks) * (FP32 * gradients + stage.itemsize * weights)


def _within_layers(stage: Stage, rows: int, count: int) -> float:
    architecture, parallel, tokens = stage.architecture, stage.config.parallel, stage.tokens(rows)
    # Each edge of a split region takes two rounds: an all-reduce in one pass, or one round in each.
    rounds = 2 * tokens * ("embeddings" in stage.layers) + 2 * stage.targets(rows) * ("head" in stage.layers)
    # Recomputation stops at the last tensor that is needed, which in a pre-LN block comes before the MLP's sum.
    exits_again = 1 if architecture.norm_first and not is_compiled(stage) else 2
    for queries, keys in stage.passes(rows):
        rounds += 2 * (keys + 3 * queries)
        if stage.config.train.recompute:
            rounds += keys + queries + exits_again * queries if parallel.sequence else 2 * exits_again * queries
    picks = sum(queries < keys for queries, keys in stage.passes(rows))  # of the targets, out of the tokens
    picks += f"encoder.{architecture.layers - 1}" in stage.layers
    rounds += 2 * stage.targets(rows) * picks * parallel.sequence
    copied = sum(weight.size for weight in stage.weights if not weight.is_split)
    each = rounds * architecture.hidden * stage.itemsize
    if parallel.sequence and parallel.zero == 3:  # it sums the copies' gradients in every pass
        each += 2 * copied * stage.itemsize
    once = FP32 * copied / stage.data_ranks * (2 if parallel.sequence and parallel.zero < 3 else 1)
    return _ring(parallel.tensor) * (count * each + once)


def _between(stage: Stage, rows: int, count: int) -> float:
    """Activations forwards, their gradients backwards, and the tied embeddings' gradient between the two ends."""
    tied = _ring(2) * FP32 * stage.words * 2 / stage.data_ranks if len(stage.cuts) > 1 else 0
    return count * (stage.crossing(stage.index, rows) + stage.crossing(stage.index + 1, rows)) + tied


UNCOMPILED_SPEED = 0.75
BLOCK_SECONDS = 0.0005  # to launch a block's kernels, both ways, for one micro-batch
LINK_SHARE = 0.7  # of a link's published rate
HIDDEN_SHARE = 0.5  # of the data ranks' traffic, which overlaps the passes
UPDATES_PER_S, OFFLOADED_UPDATES_PER_S = 50e9, 0.5e9  # weights, for each rank


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    gpus: int
    gpus_per_node: int
    utilisation: float  # of the published FLOP/s, while kernels run

    def rate(self, network_cards: float) -> float:
        """Bytes a second for a ring that spans the job, and leaves each node through so many cards."""
        network = network_cards * self.gpu.network_gbit_per_s / 8 if self.gpus > self.gpus_per_node else float("inf")
        return min(self.gpu.link_gb_per_s, network) * 1e9 * LINK_SHARE


class Timing(NamedTuple):
    seconds: float
    bubble: float  # the share of the passes' time for which the average stage waits


def step_time(stages: list[Stage], rows: int, cluster: Cluster) -> Timing:
    config, count = stages[0].config, stages[0].micro_batches(rows)
    flops, in_node = forward_flops(stages[0].architecture, config), cluster.gpu.link_gb_per_s * 1e9 * LINK_SHARE
    # A stage's replicas on one node pool their cards. If they are all on one, they need none.
    is_stage_in_node = cluster.gpus_per_node % (cluster.gpus // len(stages)) == 0
    among_replicas = in_node if is_stage_in_node else cluster.rate(cluster.gpus_per_node / config.parallel.tensor)
    passes, endings = [], []
    for stage in stages:
        sent, computing = traffic(stage, rows), _computing(stage, rows, flops, cluster)
        passes.append(computing + (sent.tensor / in_node + sent.pipeline / cluster.rate(1)) / count)
        averaging = sent.data / among_replicas
        overlapping = count if config.parallel.zero > 1 else 1 - 1 / PASSES  # ZeRO 1 has only the last backward pass
        hidden = min(HIDDEN_SHARE * averaging, overlapping * computing)
        updates_per_s = OFFLOADED_UPDATES_PER_S if config.parallel.offload else UPDATES_PER_S
        endings.append(averaging - hidden + stage.elements / stage.data_ranks / updates_per_s)
    # The first micro-batch goes through every stage, and the others follow at the pace of the slowest.
    span = sum(passes) + (count - 1) * max(passes)
    return Timing(span + max(endings), max(0, 1 - count * sum(passes) / len(stages) / span))


def peak_flops(gpu: Gpu, precision: str) -> float:
    return (gpu.fp32_tflops if precision == "fp32" else gpu.tflops) * 1e12


def assumptions(cluster: Cluster, precision: str) -> list[str]:
    gpu, is_one_node = cluster.gpu, cluster.gpus <= cluster.gpus_per_node
    network = "" if is_one_node else f" and {gpu.network_gbit_per_s:g} Gbit/s for each GPU between nodes"
    return [
        f"Kernels reach {cluster.utilisation:.0%} of {peak_flops(gpu, precision) / 1e12:g} TFLOP/s, or "
        f"{cluster.utilisation * UNCOMPILED_SPEED:.0%} uncompiled, as under ZeRO 3. "
        f"Each block adds {BLOCK_SECONDS * 1e3:g} ms a micro-batch.",
        f"Rings reach {LINK_SHARE:.0%} of {gpu.link_gb_per_s:g} GB/s within a node{network}, with no latency.",
        f"Up to {HIDDEN_SHARE:.0%} of the data ranks' traffic hides behind arithmetic, and no other does.",
        f"A rank updates {UPDATES_PER_S / 1e9:g} billion weights a second, or {OFFLOADED_UPDATES_PER_S / 1e9:g} "
        "offloaded.",
        "Rows are full. Validation, saves and restarts take no time.",
    ]


def _computing(stage: Stage, rows: int, flops: dict[str, float], cluster: Cluster) -> float:
    """Seconds for one micro-batch."""
    passes = PASSES + stage.config.train.recompute
    per_token = passes * sum(flops[block] for block in stage.blocks) + PASSES * flops["head"] * ("head" in stage.layers)
    rate = peak_flops(cluster.gpu, stage.precision) * cluster.utilisation
    rate *= stage.config.parallel.tensor * (1 if is_compiled(stage) else UNCOMPILED_SPEED)
    return per_token * stage.tokens(rows) / rate + len(stage.blocks) * BLOCK_SECONDS * passes / PASSES
