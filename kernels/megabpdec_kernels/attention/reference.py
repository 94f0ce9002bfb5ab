"""What attention computes: each query sees a prefix of its own sequence's keys."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megabpdec_kernels.dropout import Noise, reference_dropout


class Packing(NamedTuple):
    """Which keys each query sees. Offsets cover every row; a sequence may have no queries or no keys."""

    query_offsets: Tensor  # int32 [sequences + 1]
    key_offsets: Tensor  # int32 [sequences + 1]
    limits: Tensor  # int32 [queries]: keys seen, from 0 to all; never decreasing within a sequence
    max_queries: int  # upper bounds on one sequence, known without asking the device
    max_keys: int


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None) -> Tensor:
        """Tensors are [rows, heads, head size], with any strides in the first two dimensions."""


def reference_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None) -> Tensor:
    outputs = []
    query_offsets, key_offsets = packing.query_offsets.tolist(), packing.key_offsets.tolist()
    for sequence in range(len(query_offsets) - 1):
        queries, keys = (slice(*query_offsets[sequence : sequence + 2]), slice(*key_offsets[sequence : sequence + 2]))
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * query.shape[-1] ** -0.5
        visible = torch.arange(scores.shape[-1], device=scores.device) < packing.limits[queries, None]
        # The product zeroes the rows of queries that see nothing.
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if noise:
            weights = reference_dropout(weights, noise._replace(token_keys=noise.token_keys[queries]))
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[keys]))
    return torch.cat(outputs)
