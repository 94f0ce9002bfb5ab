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


class RelativeTerms(NamedTuple):
    """Terms that a score gets from tables, at the bucket b of the distance between written positions:

        score = softmax_scale * (query . key + query . keys[b] + key . queries[b]) + bias[b]

    Any of the three tables may be missing, but not all. They have the queries' dtype, and get gradients.
    Positions may be in any order, and may repeat.
    """

    query_positions: Tensor  # int32 [queries]
    key_positions: Tensor  # int32 [keys]
    # int32 [2 * reach + 1]: the bucket of each distance (the query's position minus the key's) from -reach to reach.
    # A longer distance has the bucket at that end.
    buckets: Tensor
    bias: Tensor | None = None  # [buckets, heads], as in T5 and MPNet
    keys: Tensor | None = None  # [buckets, heads, head size]: DeBERTa's content-to-position term
    queries: Tensor | None = None  # [buckets, heads, head size]: DeBERTa's position-to-content term

    @property
    def tables(self) -> list[Tensor]:
        return [table for table in (self.bias, self.keys, self.queries) if table is not None]


class Attend(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        varlen: VarlenMetadata,
        seeds: DropoutSeeds | None,
        softmax_scale: float | None = None,
        relative: RelativeTerms | None = None,
    ) -> Tensor:
        """Tensors are [tokens, heads, head size], with any strides in the first two dimensions, as have the tables.

        `softmax_scale` defaults to 1 / sqrt(head size).
        """


def scale_for(query: Tensor, softmax_scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def pair_buckets(relative: RelativeTerms) -> Tensor:
    """The bucket of every pair of a query and a key, as [queries, keys]."""
    reach = len(relative.buckets) // 2
    distances = relative.query_positions[:, None] - relative.key_positions[None, :]
    return relative.buckets[distances.clamp(-reach, reach) + reach].long()


def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    softmax_scale: float | None = None,
    relative: RelativeTerms | None = None,
) -> Tensor:
    outputs, scale = [], scale_for(query, softmax_scale)
    cu_seqlens_q, cu_seqlens_k = varlen.cu_seqlens_q.tolist(), varlen.cu_seqlens_k.tolist()
    starts, ends = torch.zeros_like(varlen.limits), varlen.limits.clone()
    if window := varlen.window:
        starts[window.order], ends[window.order] = window.starts, window.ends
    for sequence in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*cu_seqlens_q[sequence : sequence + 2]), slice(*cu_seqlens_k[sequence : sequence + 2]))
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * scale
        if relative:
            positions = relative.query_positions[queries], relative.key_positions[keys]
            buckets = pair_buckets(RelativeTerms(*positions, relative.buckets))
            if relative.bias is not None:
                scores = scores + relative.bias[buckets].permute(2, 0, 1)
            if relative.keys is not None:
                scores = scores + torch.einsum("qhd,qkhd->hqk", query[queries], relative.keys[buckets]) * scale
            if relative.queries is not None:
                scores = scores + torch.einsum("khd,qkhd->hqk", key[keys], relative.queries[buckets]) * scale
        slots = torch.arange(scores.shape[-1], device=scores.device)
        visible = (starts[queries, None] <= slots) & (slots < ends[queries, None])
        # Multiplying by `visible` zeroes the rows of queries that see nothing.
        probs = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if seeds:
            probs = reference_dropout(probs, seeds._replace(token_seeds=seeds.token_seeds[queries]))
        outputs.append(torch.einsum("hqk,khd->qhd", probs, value[keys]))
    return torch.cat(outputs)
