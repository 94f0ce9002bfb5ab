"""The bytes that a rank sends in one step, if every collective runs as a ring."""

from typing import NamedTuple

from megabpdec.parallel import memory
from megabpdec.parallel.memory import FP32, Stage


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
