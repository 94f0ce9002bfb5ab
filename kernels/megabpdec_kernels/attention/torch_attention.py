"""Attention from PyTorch's own operators: a sequence at a time, reading only the keys that it can see."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise, dropout


def torch_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None) -> Tensor:
    query_counts, key_counts = packing.query_offsets.diff().tolist(), packing.key_offsets.diff().tolist()
    # split, not slices: the backward pass of each slice would fill a tensor the size of the batch.
    sequences = zip(
        query.split(query_counts),
        key.split(key_counts),
        value.split(key_counts),
        packing.limits.cpu().split(query_counts),
        [noise._replace(token_keys=keys) for keys in noise.token_keys.split(query_counts)]
        if noise
        else [None] * len(query_counts),
        strict=True,
    )
    return torch.cat([_attend(*sequence) for sequence in sequences])


def _attend(query: Tensor, key: Tensor, value: Tensor, limits: Tensor, noise: Noise | None) -> Tensor:
    least, most = (int(limits[0]), int(limits[-1])) if len(limits) else (0, 0)
    query, key, value = query.transpose(0, 1), key[:most].transpose(0, 1), value[:most].transpose(0, 1)
    visible = (torch.arange(most) < limits[:, None]).to(query.device) if least < most else None
    if noise is None and least > 0:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], visible)[0].transpose(0, 1)

    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=query.shape[-1] ** -0.5)
    if visible is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return ((dropout(weights, noise) if noise else weights) @ value).transpose(0, 1)
