"""What attention computes: each query sees a prefix of its own sequence's keys."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megabpdec_kernels.dropout import DropoutSeeds, reference_dropout


class VarlenMetadata(NamedTuple):
    """Which keys each query sees. The sequences cover every token, and one may have no queries or no keys."""

    cu_seqlens_q: Tensor  # int32 [sequences + 1]: cumulative sequence lengths, from 0
    cu_seqlens_k: Tensor  # int32 [sequences + 1]
    limits: Tensor  # int32 [queries]: keys seen, from 0 to all; never decreasing within a sequence
    max_seqlen_q: int  # upper bounds on a sequence's length, known on the host
    max_seqlen_k: int


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, seeds: DropoutSeeds | None
    ) -> Tensor:
        """Tensors are [tokens, heads, head size], with any strides in the first two dimensions."""


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, seeds: DropoutSeeds | None
) -> Tensor:
    outputs = []
    cu_seqlens_q, cu_seqlens_k = varlen.cu_seqlens_q.tolist(), varlen.cu_seqlens_k.tolist()
    for sequence in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*cu_seqlens_q[sequence : sequence + 2]), slice(*cu_seqlens_k[sequence : sequence + 2]))
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * query.shape[-1] ** -0.5
        visible = torch.arange(scores.shape[-1], device=scores.device) < varlen.limits[queries, None]
        # Multiplying by `visible` zeroes the rows of queries that see nothing.
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if seeds:
            probs = reference_dropout(probs, seeds._replace(token_seeds=seeds.token_seeds[queries]))
        outputs.append(torch.einsum("hqk,khd->qhd", probs, value[keys]))
    return torch.cat(outputs)
