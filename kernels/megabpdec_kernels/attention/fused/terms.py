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
from triton.language.standard import _elementwise_max, _sum_combine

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
    """One head of a tile's queries or keys. Their indices in [tokens, heads] are `first + offsets`."""

    first: tl.tensor  # int64: the sequence's first token
    offsets: tl.tensor  # int32, which saves registers
    positions: tl.tensor
    exist: tl.tensor


@triton.jit
def relative_terms(lookup: Lookup, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    """The sum of each pair's terms, in fp32."""
    total = 0.0
    if lookup.bias is not None:
        buckets = _buckets(lookup, _places(lookup, queries, keys, BY_KEY))
        total += _tile(tl.load(lookup.bias + tl.program_id(1) + (buckets * tl.num_programs(1)).to(tl.uint32)))
    if lookup.query_terms is not None:
        buckets = _buckets(lookup, _places(lookup, queries, keys, False))
        terms = _tile(tl.load(_elements(lookup.query_terms, lookup, queries, buckets)))
        total += tl.trans(terms) if BY_KEY else terms
    if lookup.key_terms is not None:
        buckets = _buckets(lookup, _places(lookup, queries, keys, True))
        terms = _tile(tl.load(_elements(lookup.key_terms, lookup, keys, buckets)))
        total += terms if BY_KEY else tl.trans(terms)
    return total


@triton.jit
def store_unit(units: tl.tensor, rows: Rows, magnitude: tl.tensor) -> None:
    """`magnitude` is the sum of the absolute gradients of each row's scores."""
    tl.store(units + rows.first + rows.offsets, magnitude * UNIT_SHARE + MIN_UNIT, rows.exist)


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
    rows, columns = (keys, queries) if BY_KEY else (queries, keys)
    amounts = (d_scores * (1 / tl.load(units + rows.first + rows.offsets))[:, None]).to(tl.int32)[None, :, :]
    places = _places(lookup, queries, keys, BY_KEY)
    in_reach = places.to(tl.uint32) <= 2 * lookup.reach
    exist = rows.exist[None, :, None] & columns.exist[None, None, :]
    tl.atomic_add(_elements(sums, lookup, rows, _buckets(lookup, places)), amounts, in_reach & exist, sem="relaxed")
    # Atomics on one address wait for each other, and in a long sequence most pairs are beyond the reach.
    if _farthest(queries, keys) > lookup.reach:
        for end in tl.static_range(2):
            beyond = places > 2 * lookup.reach if end else places < 0
            total = tl.reduce(tl.where(beyond, amounts, 0), 2, _sum_combine, keep_dims=True)
            bucket = tl.load(lookup.buckets + end * 2 * lookup.reach)
            tl.atomic_add(_elements(sums, lookup, rows, bucket), total, sem="relaxed")


@triton.jit
def _farthest(queries: Rows, keys: Rows) -> tl.tensor:
    ahead = tl.reduce(queries.positions, 0, _elementwise_max) + tl.reduce(-keys.positions, 0, _elementwise_max)
    behind = tl.reduce(keys.positions, 0, _elementwise_max) + tl.reduce(-queries.positions, 0, _elementwise_max)
    return tl.maximum(ahead, behind)


@triton.jit
def _places(lookup: Lookup, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    """Each pair's distance plus the reach, as [1, rows, columns].

    Without the first dimension, Triton would give these loads the layout of a query tile of the same shape, in which
    neighbouring threads are 8 columns apart.
    """
    shifted = queries.positions + lookup.reach
    if BY_KEY:
        places = shifted[None, None, :] - keys.positions[None, :, None]
    else:
        places = shifted[None, :, None] - keys.positions[None, None, :]
    return places


@triton.jit
def _buckets(lookup: Lookup, places: tl.tensor) -> tl.tensor:
    return tl.load(lookup.buckets + tl.maximum(tl.minimum(places, 2 * lookup.reach), 0).to(tl.uint32))


@triton.jit
def _elements(tensor: tl.tensor, lookup: Lookup, rows: Rows, buckets: tl.tensor) -> tl.tensor:
    """Pointers into a [tokens, heads, buckets] tensor."""
    offsets = (rows.offsets * lookup.num_buckets)[None, :, None] + buckets
    return tensor + rows.first * lookup.num_buckets + offsets.to(tl.uint32)


@triton.jit
def _tile(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, values.shape[1], values.shape[2]).to(tl.float32)
