"""FLOP counts, for MFU, for balancing pipeline stages and for the planner.

Only the matmuls that a layer needs are counted: no hidden keys, no keys outside a sliding window, no padding, and no
embedding look-ups.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import BlockPass, Extent, decoder_of
from megabpdec.objectives.batch import Batch
from megabpdec.objectives.registry import ObjectiveSpec

PASSES = 3  # training FLOPs over forward FLOPs: the backward pass costs two forward passes


class _Counts(NamedTuple):
    """How much there is to compute. A pair is a query and a key that it sees."""

    tokens: float
    targets: float
    embedded: float  # the tokens, and an encoder-decoder's decoder inputs
    token_pairs: list[float]  # with tokens as queries, at each level of key limits
    target_pairs: float  # with targets as queries
    causal_pairs: float  # in an encoder-decoder's causal self-attention
    local_pairs: dict[Extent, float]  # in a local layer, by what its queries are


def flops_per_token(architecture: Architecture, spec: ObjectiveSpec) -> dict[str, float]:
    """Each layer's expected forward FLOPs for a token of a full sample, in the layers' order.

    A teacher runs on the head's stage, and only forwards. So the head's entry includes 1 / PASSES of the teacher's.
    """
    if architecture.generator:
        unmasked = replace(spec, objective=spec.objective.model_copy(update={"hide": "none"}))
        flops = _flops_per_token(architecture, unmasked)
        flops["encoder.0"] += sum(_flops_per_token(architecture.generator, spec).values())  # whose stage it is on
        return flops
    flops = _flops_per_token(architecture, spec)
    if architecture.teacher:
        mixture = spec.objective.components
        distilled = {name: settings for name, settings in mixture.items() if settings.distill}
        share = sum(each.share for each in distilled.values()) / sum(each.share for each in mixture.values())
        objective = spec.objective.model_copy(update={"mixture": distilled, "hide": "none"})
        teacher = _flops_per_token(architecture.teacher, replace(spec, objective=objective))
        flops["head"] += share * sum(teacher.values()) / PASSES
    return flops


def _flops_per_token(architecture: Architecture, spec: ObjectiveSpec) -> dict[str, float]:
    inputs, targets, visible, hidden = spec.mean_sizes
    seq_len = spec.data.seq_len
    keys = [seq_len * (visible + hidden * share) for share in (0, *spec.decoder.shares)]
    # An encoder-decoder's encoder reads only a part of the sample.
    local_keys = keys[0] * _share_in_window(seq_len * min(1, inputs), architecture.window // 2)
    counts = _Counts(
        tokens=inputs,
        targets=targets,
        embedded=inputs + (targets if spec.is_seq2seq else 0),
        token_pairs=[inputs * count for count in keys],
        target_pairs=targets * keys[-1],
        causal_pairs=targets**2 * seq_len / 2,
        local_pairs={"tokens": inputs * local_keys, "targets": targets * local_keys},
    )
    return _forward_flops(architecture, counts)


def training_flops(architecture: Architecture, batch: Batch) -> float:
    """The forward and backward FLOPs of a batch that is still on the host, with a teacher's but no recomputation."""
    if architecture.generator:
        discriminator = _batch_flops(architecture, batch.for_discriminator or batch)
        return PASSES * (discriminator + _batch_flops(architecture.generator, batch))
    teacher = _batch_flops(architecture.teacher, batch.for_teacher) if batch.for_teacher else 0
    return PASSES * _batch_flops(architecture, batch) + teacher


def _batch_flops(architecture: Architecture, batch: Batch) -> float:
    tokens, targets, positions = batch.counts["inputs"], batch.counts["targets"], batch.target_positions
    radius = architecture.window // 2
    counts = _Counts(
        tokens=tokens,
        targets=targets,
        embedded=tokens + (0 if positions is None else targets),
        token_pairs=batch.key_limits.numpy().sum(1).tolist(),
        target_pairs=int(batch.target_key_limits.numpy().sum()),
        causal_pairs=0 if positions is None else targets + int(positions.numpy().sum()),
        local_pairs=_local_pairs(batch, radius, architecture.decoder_layers > 0) if architecture.window else {},
    )
    return sum(_forward_flops(architecture, counts).values())


def head_widths(architecture: Architecture) -> list[int]:
    """The width of the LM head's input, and then of each dense layer's output."""
    hidden, middle, output = architecture.hidden, architecture.lm_head_size, architecture.output_width
    widths = {"none": [hidden], "dense_norm": [hidden, output], "two_layer": [hidden, middle, output]}
    return widths[architecture.lm_head]


def _share_in_window(length: float, radius: int) -> float:
    """The share of a sequence's pairs of positions that are at most `radius` apart."""
    distant = max(0, length - radius - 1)
    return 1 - distant * (distant + 1) / length**2


def _local_pairs(batch: Batch, radius: int, with_targets: bool) -> dict[Extent, float]:
    """Counts in linear time. The kernels' `with_window` sorts and searches, which is 20 times slower on the host."""
    limits, positions, cu_seqlens = batch.key_limits[0].numpy(), batch.positions.numpy(), batch.cu_seqlens.numpy()
    radius = min(radius, batch.max_seqlen)
    starts, ends = (np.repeat(borders, np.diff(cu_seqlens)) for borders in (cu_seqlens[:-1], cu_seqlens[1:]))
    # Each token's index in reading order. A backward LM reads from the end. A masked LM counts the same either way.
    places = np.where(positions[starts] > 0, ends - 1 - positions, starts + positions)
    is_visible = np.zeros(len(places) + 1, np.int32)
    is_visible[places + 1] = np.arange(len(places)) - starts < limits
    visible_before = is_visible.cumsum()
    first_keys = visible_before[np.maximum(places - radius, starts)]
    last_keys = np.minimum(visible_before[np.minimum(places + radius + 1, ends)], visible_before[starts] + limits)
    keys_seen = last_keys - first_keys
    if not with_targets:
        return {"tokens": int(keys_seen.sum())}
    targets = batch.target_indices.numpy()[batch.target_key_limits.numpy() > 0]  # without padding
    return {"tokens": int(keys_seen.sum()), "targets": int(keys_seen[targets].sum())}


def _forward_flops(architecture: Architecture, counts: _Counts) -> dict[str, float]:
    hidden, width = architecture.hidden, architecture.attention_width
    kv_share = architecture.num_kv_heads / architecture.heads
    mlp_weights = (3 if architecture.gated_mlp else 2) * hidden * architecture.mlp
    lengths = {"tokens": counts.tokens, "targets": counts.targets}

    def block_flops(block: BlockPass) -> float:
        if block.is_local:
            pairs = counts.local_pairs[block.queries]
        elif block.queries == "tokens":
            pairs = counts.token_pairs[block.level]
        else:
            pairs = counts.target_pairs if block.keys == "tokens" else counts.causal_pairs
        queries, keys = lengths[block.queries], lengths[block.keys]
        attention = 4 * width * ((queries + keys * kv_share) * hidden + pairs)
        if not block.is_cross:  # a content term is one product for each pair, or for each token and bucket
            products = {"c2p": queries * architecture.relative_rows, "p2c": keys * architecture.relative_rows}
            attention += 2 * width * sum(min(pairs, products.get(term, 0)) for term in architecture.relative_terms)
        return attention + (2 * queries * mlp_weights if block.has_mlp else 0)

    layers = decoder_of(architecture).passes_by_layer()
    flops = {name: math.fsum(map(block_flops, passes)) for name, passes in layers.items()}
    # The projection of factorised embeddings is counted with the first layer, whose stage it is always on.
    flops["encoder.0"] += 2 * counts.embedded * architecture.embedding_size * hidden
    flops["encoder.0"] += 2 * counts.tokens * architecture.conv_kernel * hidden**2
    if architecture.generator:
        return flops | {"head": 2 * counts.tokens * hidden * (hidden + 1)}
    head_weights = sum(map(math.prod, pairwise([*head_widths(architecture), architecture.vocab_size])))
    # Keep the order of these products: a study's step counts, and so its folder names, depend on how they round.
    return flops | {"head": 2 * counts.targets * hidden * (head_weights / hidden)}
