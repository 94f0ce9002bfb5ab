"""Attention from PyTorch's own operators: a sequence at a time, reading only the keys that it can see."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.reference import VarlenMetadata
from megabpdec_kernels.dropout import DropoutSeeds, dropout

BLOCK = 128  # with a window, queries and keys are taken this many at a time


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, seeds: DropoutSeeds | None
) -> Tensor:
    seqlens_q, seqlens_k = varlen.cu_seqlens_q.diff().tolist(), varlen.cu_seqlens_k.diff().tolist()
    if window := varlen.window:
        query, ranges = query[window.order], torch.stack([window.starts, window.ends], 1)
        seeds = seeds and seeds._replace(token_seeds=seeds.token_seeds[window.order])
    else:
        ranges = F.pad(varlen.limits[:, None], (1, 0))
    # split, not slices: the backward pass of each slice would fill a tensor the size of the batch.
    sequences = zip(
        query.split(seqlens_q),
        key.split(seqlens_k),
        value.split(seqlens_k),
        ranges.cpu().split(seqlens_q),
        [seeds._replace(token_seeds=part) for part in seeds.token_seeds.split(seqlens_q)]
        if seeds
        else [None] * len(seqlens_q),
        strict=True,
    )
    if window:
        return torch.cat([_attend_in_blocks(*sequence) for sequence in sequences])[window.order.argsort()]
    return torch.cat([_attend(*sequence) for sequence in sequences])


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, seeds: DropoutSeeds | None) -> Tensor:
    """Gives each block of queries only the blocks of keys that its windows reach."""
    key_blocks, value_blocks, outputs = key.split(BLOCK), value.split(BLOCK), []
    for index, (queries, block_ranges) in enumerate(zip(query.split(BLOCK), ranges.split(BLOCK), strict=True)):
        start, end = (int(block_ranges[0, 0]), int(block_ranges[-1, 1])) if len(queries) else (0, 0)
        reached = slice(min(start // BLOCK, len(key_blocks) - 1), end // BLOCK + 1)  # never empty
        keys, values = torch.cat(key_blocks[reached]), torch.cat(value_blocks[reached])
        first_query, first_key = index * BLOCK, reached.start * BLOCK
        block_seeds = seeds and DropoutSeeds(
            seeds.rate,
            seeds.token_seeds[first_query : first_query + BLOCK],
            seeds.site_seeds[:, first_key : first_key + len(keys)],
        )
        outputs.append(_attend(queries, keys, values, block_ranges - first_key, block_seeds))
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, seeds: DropoutSeeds | None) -> Tensor:
    """`ranges` is [queries, 2]: the first key that each query sees, and one past the last."""
    starts, ends = ranges[:, :1], ranges[:, 1:]
    width = int(ends[-1]) if len(ends) else 0
    fewest_seen = int((ends - starts).min()) if len(ends) else 0
    query, key, value = query.transpose(0, 1), key[:width].transpose(0, 1), value[:width].transpose(0, 1)
    slots = torch.arange(width)
    visible = ((starts <= slots) & (slots < ends)).to(query.device) if fewest_seen < width else None
    if seeds is None and fewest_seen > 0:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], visible)[0].transpose(0, 1)

    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=query.shape[-1] ** -0.5)
    if visible is None:
        probs = scores.softmax(-1)
    else:
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return ((dropout(probs, seeds) if seeds else probs) @ value).transpose(0, 1)
