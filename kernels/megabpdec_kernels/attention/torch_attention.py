"""Attention from PyTorch's own operators: a sequence at a time, reading only the keys that it can see."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.reference import VarlenMetadata
from megabpdec_kernels.dropout import DropoutSeeds, dropout


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, seeds: DropoutSeeds | None
) -> Tensor:
    seqlens_q, seqlens_k = varlen.cu_seqlens_q.diff().tolist(), varlen.cu_seqlens_k.diff().tolist()
    # split, not slices: the backward pass of each slice would fill a tensor the size of the batch.
    sequences = zip(
        query.split(seqlens_q),
        key.split(seqlens_k),
        value.split(seqlens_k),
        varlen.limits.cpu().split(seqlens_q),
        [seeds._replace(token_seeds=part) for part in seeds.token_seeds.split(seqlens_q)]
        if seeds
        else [None] * len(seqlens_q),
        strict=True,
    )
    return torch.cat([_attend(*sequence) for sequence in sequences])


def _attend(query: Tensor, key: Tensor, value: Tensor, limits: Tensor, seeds: DropoutSeeds | None) -> Tensor:
    min_limit, max_limit = (int(limits[0]), int(limits[-1])) if len(limits) else (0, 0)
    query, key, value = query.transpose(0, 1), key[:max_limit].transpose(0, 1), value[:max_limit].transpose(0, 1)
    visible = (torch.arange(max_limit) < limits[:, None]).to(query.device) if min_limit < max_limit else None
    if seeds is None and min_limit > 0:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], visible)[0].transpose(0, 1)

    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=query.shape[-1] ** -0.5)
    if visible is None:
        probs = scores.softmax(-1)
    else:
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return ((dropout(probs, seeds) if seeds else probs) @ value).transpose(0, 1)
