"""What the attention kernels do with relative terms: look them up, and sum their gradients by bucket.

`tables.py` has multiplied every query and key by its table, so a pair's term is one element of a [tokens, heads,
buckets] tensor. A tile of such elements is read or written with those tokens as its rows, and transposed if need be.
A warp then stays within one token's buckets, which are neighbours in memory.

Many pairs share a bucket, so their gradients are added atomically. They are added as integers, whose sum doesn't
depend on the order. Each token and head has its own unit: 2^-30 of the sum of its gradients' magnitudes. So no sum
overflows, whatever the loss scale, and an inf or a NaN reaches the result through the unit.

Functions that take BY_KEY work on [keys, queries] if it is set, and otherwise on [queries, keys].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.standard import _sum_combine

UNIT_SHARE = tl.constexpr(2.0**-30)  # an int32 holds twice as much, which leaves room for rounding
MIN_UNIT = tl.constexpr(2.0**-120)  # its reciprocal is finite


class Lookup(NamedTuple):
    """Any of the last three may be None."""

    buckets: tl.tensor  # of the distances from -reach to reach
    reach: tl.tensor
    num_buckets: tl.tensor
    bias: tl.tensor  # [buckets, heads]
    query_terms: tl.tensor  # [queries, heads, buckets]
    key_terms: tl.tensor  # [keys, heads, buckets]


class Rows(NamedTuple):
    """One head of a tile's queries or keys."""

    indices: tl.tensor  # int64, in [tokens, heads]
    positions: tl.tensor
    exist: tl.tensor


@triton.jit
def relative_terms(lookup: Lookup, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    """The sum of each pair's terms, in fp32."""
    total = -0.0  # which the compiler needn't add
    if lookup.bias is not None:
        buckets = _buckets(lookup, _distances(queries, keys, BY_KEY))
        total += tl.load(lookup.bias + tl.program_id(1) + buckets * tl.num_programs(1)).to(tl.float32)
    if lookup.query_terms is not None:
        buckets = _buckets(lookup, _distances(queries, keys, False))
        terms = tl.load(_first_bucket(lookup.query_terms, lookup, queries)[:, None] + buckets)
        total += (tl.trans(terms) if BY_KEY else terms).to(tl.float32)
    if lookup.key_terms is not None:
        buckets = _buckets(lookup, _distances(queries, keys, True))
        terms = tl.load(_first_bucket(lookup.key_terms, lookup, keys)[:, None] + buckets)
        total += (terms if BY_KEY else tl.trans(terms)).to(tl.float32)
    return total


@triton.jit
def store_unit(units: tl.tensor, rows: Rows, magnitude: tl.tensor) -> None:
    """`magnitude` is the sum of the absolute gradients of each row's scores."""
    tl.store(units + rows.indices, magnitude * UNIT_SHARE + MIN_UNIT, rows.exist)


@triton.jit
def add_by_bucket(
    sums: tl.tensor,
    units: tl.tensor,
    d_scores: tl.tensor,
    lookup: Lookup,
    queries: Rows,
    keys: Rows,
    BY_KEY: tl.constexpr,
) -> None:
    """`d_scores` must be zero for pairs that are masked or don't exist."""
    rows = keys if BY_KEY else queries
    amounts = (d_scores * (1 / tl.load(units + rows.indices))[:, None]).to(tl.int32)
    distances, first = _distances(queries, keys, BY_KEY), _first_bucket(sums, lookup, rows)
    # Atomics on one address wait for each other, and in a long sequence most pairs are in one of the two end buckets.
    for sign in tl.static_range(-1, 2, 2):
        beyond = tl.reduce(tl.where(distances * sign > lookup.reach, amounts, 0), 1, _sum_combine)
        end_bucket = tl.load(lookup.buckets + lookup.reach + lookup.reach * sign)
        tl.atomic_add(first + end_bucket, beyond, beyond != 0, sem="relaxed")
    remain = (tl.abs(distances) <= lookup.reach) & (amounts != 0)
    tl.atomic_add(first[:, None] + _buckets(lookup, distances), amounts, remain, sem="relaxed")


@triton.jit
def _distances(queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    if BY_KEY:
        distances = queries.positions[None, :] - keys.positions[:, None]
    else:
        distances = queries.positions[:, None] - keys.positions[None, :]
    return distances


@triton.jit
def _buckets(lookup: Lookup, distances: tl.tensor) -> tl.tensor:
    return tl.load(lookup.buckets + lookup.reach + tl.minimum(tl.maximum(distances, -lookup.reach), lookup.reach))


@triton.jit
def _first_bucket(tensor: tl.tensor, lookup: Lookup, rows: Rows) -> tl.tensor:
    return tensor + rows.indices * lookup.num_buckets
