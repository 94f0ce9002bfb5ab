"""What attention computes: each query sees a prefix of its own sequence's keys, or with a window a range of them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megabpdec_kernels.dropout import DropoutSeeds, reference_dropout


class WindowMetadata(NamedTuple):
    """A sliding window, as ranges. All are int32, count from the sequence's start and never decrease within it.

    Kernels visit the queries in written order, in which neighbours see almost the same keys and can skip the rest.
    """

    order: Tensor  # [queries]: each query's index in the batch, in written order. It permutes within sequences
    starts: Tensor  # [queries], in that order: the first key seen
    ends: Tensor  # [queries], in that order: one past the last key seen; from the start to the key limit
    query_starts: Tensor  # [keys]: the first query, in that order, that sees the key
    query_ends: Tensor  # [keys]: one past the last such query


class VarlenMetadata(NamedTuple):
    """Which keys each query sees. The sequences cover every token, and one may have no queries or no keys."""

    cu_seqlens_q: Tensor  # int32 [sequences + 1]: cumulative sequence lengths, from 0
    cu_seqlens_k: Tensor  # int32 [sequences + 1]
    limits: Tensor  # int32 [queries]: keys seen, from 0 to all; never decreasing within a sequence
    max_seqlen_q: int  # upper bounds on a sequence's length, known on the host
    max_seqlen_k: int
    window: WindowMetadata | None = None  # set by `with_window`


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
    starts, ends = torch.zeros_like(varlen.limits), varlen.limits.clone()
    if window := varlen.window:
        starts[window.order], ends[window.order] = window.starts, window.ends
    for sequence in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*cu_seqlens_q[sequence : sequence + 2]), slice(*cu_seqlens_k[sequence : sequence + 2]))
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * query.shape[-1] ** -0.5
        slots = torch.arange(scores.shape[-1], device=scores.device)
        visible = (starts[queries, None] <= slots) & (slots < ends[queries, None])
        # Multiplying by `visible` zeroes the rows of queries that see nothing.
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if seeds:
            probs = reference_dropout(probs, seeds._replace(token_seeds=seeds.token_seeds[queries]))
        outputs.append(torch.einsum("hqk,khd->qhd", probs, value[keys]))
    return torch.cat(outputs)
