"""FLOP counts, for MFU, for balancing pipeline stages and for the planner.

Only the matmuls that a layer really does are counted: no hidden keys, no padding, and no embedding look-ups.
"""

import math
from typing import NamedTuple

from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import BlockPass, decoder_of
from megabpdec.objectives.batch import Batch
from megabpdec.objectives.registry import ObjectiveSpec

PASSES = 3  # training FLOPs over forward FLOPs: the backward pass costs two forward passes


class _Counts(NamedTuple):
    """How much there is to compute. A pair is a query and a key that it sees."""

    tokens: float
    targets: float
    token_pairs: list[float]  # with tokens as queries, at each level of key limits
    target_pairs: float  # with targets as queries
    causal_pairs: float  # in an encoder-decoder's causal self-attention


def flops_per_token(architecture: Architecture, spec: ObjectiveSpec) -> dict[str, float]:
    """Each layer's expected forward FLOPs for a token of a full sample, in the layers' order."""
    inputs, targets, visible, hidden = spec.mean_sizes
    seq_len = spec.data.seq_len
    keys = [seq_len * (visible + hidden * share) for share in (0, *spec.decoder.shares)]
    token_pairs = [inputs * count for count in keys]
    counts = _Counts(inputs, targets, token_pairs, targets * keys[-1], targets**2 * seq_len / 2)
    return _forward_flops(architecture, counts)


def training_flops(architecture: Architecture, batch: Batch) -> float:
    """The forward and backward FLOPs of a batch that is still on the host. Recomputation isn't counted."""
    targets, positions = batch.counts["targets"], batch.target_positions
    token_pairs, target_pairs = batch.key_limits.numpy().sum(1).tolist(), int(batch.target_key_limits.numpy().sum())
    causal_pairs = 0 if positions is None else targets + int(positions.numpy().sum())
    counts = _Counts(batch.counts["inputs"], targets, token_pairs, target_pairs, causal_pairs)
    return PASSES * sum(_forward_flops(architecture, counts).values())


def _forward_flops(architecture: Architecture, counts: _Counts) -> dict[str, float]:
    hidden = architecture.hidden
    mlp_weights = (3 if architecture.gated_mlp else 2) * hidden * architecture.mlp
    lengths = {"tokens": counts.tokens, "targets": counts.targets}

    def block_flops(block: BlockPass) -> float:
        if block.queries == "tokens":
            pairs = counts.token_pairs[block.level]
        else:
            pairs = counts.target_pairs if block.keys == "tokens" else counts.causal_pairs
        queries, keys = lengths[block.queries], lengths[block.keys]
        attention = 4 * hidden * ((queries + keys) * hidden + pairs)
        return attention + (2 * queries * mlp_weights if block.has_mlp else 0)

    layers = decoder_of(architecture).passes_by_layer()
    flops = {name: math.fsum(map(block_flops, passes)) for name, passes in layers.items()}
    return flops | {"head": 2 * counts.targets * hidden * (hidden + architecture.vocab_size)}
