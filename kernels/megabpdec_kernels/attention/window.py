"""Turns a sliding window over written positions into one range of keys for each query."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.reference import VarlenMetadata, WindowMetadata

# All tokens are placed on one axis, so that one sort and a few searches serve the whole batch.
_SEQUENCE_STRIDE = 2**36  # the distance between sequences on that axis
_HIDDEN_POSITION = 2**34  # beyond the reach of any window
_MAX_RADIUS = 2**31  # which already reaches every position


def with_window(varlen: VarlenMetadata, query_positions: Tensor, key_positions: Tensor, radius: int) -> VarlenMetadata:
    """Lets each query see only those keys under its limit whose positions are within `radius` of its own.

    In each sequence, the keys that some query sees must be in written order or its reverse, and the limits must not
    decrease in that same order. It never waits for the device.
    """
    cu_seqlens_q, cu_seqlens_k, limits = varlen.cu_seqlens_q, varlen.cu_seqlens_k, varlen.limits
    radius = min(radius, _MAX_RADIUS)
    keys = torch.arange(len(key_positions), dtype=torch.int32, device=limits.device)
    queries = torch.arange(len(query_positions), dtype=torch.int32, device=limits.device)
    query_sequences = torch.searchsorted(cu_seqlens_q[1:], queries, right=True)
    key_sequences = torch.searchsorted(cu_seqlens_k[1:], keys, right=True)

    directions = _directions(cu_seqlens_k, key_positions)
    visible_ends = cu_seqlens_k[:-1] + F.pad(limits, (1, 0))[cu_seqlens_q[1:]]  # the last query has the largest limit
    key_axis = torch.where(
        keys < visible_ends[key_sequences], key_positions * directions[key_sequences], _HIDDEN_POSITION
    ).add(key_sequences, alpha=_SEQUENCE_STRIDE)
    query_axis = (query_positions * directions[query_sequences]).add(query_sequences, alpha=_SEQUENCE_STRIDE)
    query_axis, order = query_axis.sort(stable=True)

    first_keys, first_queries = cu_seqlens_k[query_sequences], cu_seqlens_q[key_sequences]
    ends = _count_up_to(key_axis, query_axis + radius).minimum(first_keys + limits[order])
    starts = _count_up_to(key_axis, query_axis - (radius + 1)).minimum(ends)
    window = WindowMetadata(
        order=order.int(),
        starts=starts - first_keys,
        ends=ends - first_keys,
        query_starts=_count_up_to(ends, keys) - first_queries,
        query_ends=_count_up_to(starts, keys) - first_queries,
    )
    return varlen._replace(window=window)


def _directions(cu_seqlens: Tensor, positions: Tensor) -> Tensor:
    """For each sequence, -1 if its first two positions descend, and otherwise 1."""
    descends = F.pad(positions[1:] < positions[:-1], (0, 2))[cu_seqlens[:-1]]
    return torch.where(descends & (cu_seqlens.diff() > 1), -1, 1)


def _count_up_to(ascending: Tensor, bounds: Tensor) -> Tensor:
    return torch.searchsorted(ascending, bounds, right=True, out_int32=True)
