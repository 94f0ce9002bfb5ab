"""Attention from PyTorch's own operators: a sequence at a time, reading only the keys that it can see."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.reference import RelativeTerms, VarlenMetadata, pair_buckets, scale_for
from megabpdec_kernels.dropout import DropoutSeeds, dropout

BLOCK = 128  # with a window, queries and keys are taken this many at a time


def torch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    softmax_scale: float | None = None,
    relative: RelativeTerms | None = None,
) -> Tensor:
    seqlens_q, seqlens_k = varlen.cu_seqlens_q.diff().tolist(), varlen.cu_seqlens_k.diff().tolist()
    if window := varlen.window:
        query, ranges = query[window.order], torch.stack([window.starts, window.ends], 1)
        seeds = seeds and seeds._replace(token_seeds=seeds.token_seeds[window.order])
        relative = relative and relative._replace(query_positions=relative.query_positions[window.order])
    else:
        ranges = F.pad(varlen.limits[:, None], (1, 0))
    nothing = [None] * len(seqlens_q)
    # split, not slices: the backward pass of each slice would fill a tensor the size of the batch.
    sequences = zip(
        query.split(seqlens_q),
        key.split(seqlens_k),
        value.split(seqlens_k),
        ranges.cpu().split(seqlens_q),
        [seeds._replace(token_seeds=part) for part in seeds.token_seeds.split(seqlens_q)] if seeds else nothing,
        _by_sequence(relative, seqlens_q, seqlens_k) if relative else nothing,
        strict=True,
    )
    attend = partial(_attend_in_blocks if window else _attend, scale_for(query, softmax_scale))
    out = torch.cat([attend(*sequence) for sequence in sequences])
    return out[window.order.argsort()] if window else out


def _by_sequence(relative: RelativeTerms, seqlens_q: list[int], seqlens_k: list[int]) -> list[RelativeTerms]:
    positions = zip(relative.query_positions.split(seqlens_q), relative.key_positions.split(seqlens_k), strict=True)
    return [relative._replace(query_positions=queries, key_positions=keys) for queries, keys in positions]


def _attend_in_blocks(
    scale: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    seeds: DropoutSeeds | None,
    relative: RelativeTerms | None,
) -> Tensor:
    """Gives each block of queries only the blocks of keys that its windows reach."""
    key_blocks, value_blocks, outputs = key.split(BLOCK), value.split(BLOCK), []
    for index, (queries, block_ranges) in enumerate(zip(query.split(BLOCK), ranges.split(BLOCK), strict=True)):
        start, end = (int(block_ranges[0, 0]), int(block_ranges[-1, 1])) if len(queries) else (0, 0)
        reached = slice(min(start // BLOCK, len(key_blocks) - 1), end // BLOCK + 1)  # never empty
        keys, values = torch.cat(key_blocks[reached]), torch.cat(value_blocks[reached])
        first_key = reached.start * BLOCK
        rows, slots = slice(index * BLOCK, (index + 1) * BLOCK), slice(first_key, first_key + len(keys))
        block_seeds = seeds and DropoutSeeds(seeds.rate, seeds.token_seeds[rows], seeds.site_seeds[:, slots])
        block_relative = relative and relative._replace(
            query_positions=relative.query_positions[rows], key_positions=relative.key_positions[slots]
        )
        outputs.append(_attend(scale, queries, keys, values, block_ranges - first_key, block_seeds, block_relative))
    return torch.cat(outputs)


def _attend(
    scale: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    seeds: DropoutSeeds | None,
    relative: RelativeTerms | None,
) -> Tensor:
    """`ranges` is [queries, 2]: the first key that each query sees, and one past the last."""
    starts, ends = ranges[:, :1], ranges[:, 1:]
    width = int(ends[-1]) if len(ends) else 0
    fewest_seen = int((ends - starts).min()) if len(ends) else 0
    query, key, value = query.transpose(0, 1), key[:width].transpose(0, 1), value[:width].transpose(0, 1)
    slots = torch.arange(width)
    visible = ((starts <= slots) & (slots < ends)).to(query.device) if fewest_seen < width else None
    if seeds is None and relative is None and fewest_seen > 0:
        out = F.scaled_dot_product_attention(query[None], key[None], value[None], visible, scale=scale)
        return out[0].transpose(0, 1)

    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scale)
    if relative:
        relative = relative._replace(key_positions=relative.key_positions[:width])
        scores = _with_relative_terms(scores, query, key, scale, relative)
    if visible is None:
        probs = scores.softmax(-1)
    else:
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return ((dropout(probs, seeds) if seeds else probs) @ value).transpose(0, 1)


def _with_relative_terms(scores: Tensor, query: Tensor, key: Tensor, scale: float, relative: RelativeTerms) -> Tensor:
    """Heads come first here. Terms are looked up in at least fp32, since the backward pass sums many into a bucket."""
    buckets, wide = pair_buckets(relative).expand_as(scores), torch.promote_types(scores.dtype, torch.float32)
    total = scores.to(wide)
    if relative.bias is not None:
        total = total + relative.bias.T.to(wide)[:, None].expand(-1, scores.shape[1], -1).gather(2, buckets)
    if relative.keys is not None:
        total = total + (query @ relative.keys.permute(1, 2, 0)).to(wide).gather(2, buckets) * scale
    if relative.queries is not None:
        total = total + (relative.queries.transpose(0, 1) @ key.mT).to(wide).gather(1, buckets) * scale
    return total.to(scores.dtype)
