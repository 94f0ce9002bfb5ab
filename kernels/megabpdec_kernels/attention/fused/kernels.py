"""FlashAttention-style kernels for packed sequences with key limits: forward, dQ, and dK with dV.

A program owns one tile of one head of one sequence, so these three need no atomics. A tile is BLOCK_M queries by
BLOCK_N keys, and BLOCK_D is the padded head size. A key's "slot" is its index within its sequence.

Scores and the log-sum-exp (`lse`) are in base 2, which the hardware exponentiates in one instruction. Dropout's scale
is the same for every element, so it is applied once, after the loops.

With a sliding window, a tile's queries are neighbours in written order, and are found through `order`. `lse` and
`delta` are stored in that order too. `starts` and `ends` give each row that the program owns its range: of keys for a
query, and of queries for a key. Most tiles hold an edge of some range, so they all go through the masked loop.

With relative terms, every kernel adds them to its scores, and a fourth one finds their gradients. See `terms.py`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

# tl.max, tl.sum, tl.zeros and tl.cdiv are avoided: they fail in the interpreter if Triton was imported before
# TRITON_INTERPRET was set. Builtins such as tl.reduce don't, and these two reductions stay vectorised there.
from triton.language.standard import _elementwise_max, _sum_combine

from megabpdec_kernels.attention.fused.terms import Lookup, Rows, add_by_bucket, relative_terms, store_unit

LOG2_E = tl.constexpr(math.log2(math.e))
MASKED_SCORE = tl.constexpr(-math.inf)
NO_WEIGHT = tl.constexpr(math.inf)  # the `lse` of a query past the end, whose relative terms could overflow exp2
INITIAL_ROW_MAX = tl.constexpr(-1e30)  # finite, so that a query that sees nothing never computes inf - inf
LIMITS_PER_LOAD = tl.constexpr(512)
OFFSETS_PER_LOAD = tl.constexpr(32)  # one for each thread of a warp, so that counting them needs no barrier

# Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.
# No argument that varies may cause that: `launch.py` looks a compiled kernel up without asking Triton.
_kernel = triton.jit(
    do_not_specialize=[
        "total_queries",
        "num_sequences",
        "tiles_per_sequence",
        "site_stride",
        "threshold",
        "reach",
        "num_buckets",
    ],
    do_not_specialize_on_alignment=[
        "lse_ptr",
        "delta_ptr",
        "cu_seqlens_q",
        "cu_seqlens_k",
        "limits",
        "order",
        "starts",
        "ends",
        "token_seeds",
        "site_seeds",
        "query_positions",
        "key_positions",
        "buckets",
        "bias",
    ],
)


class StridedTensor(NamedTuple):
    """A [tokens, heads, head size] tensor whose features are contiguous."""

    pointer: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor


class Span(NamedTuple):
    """One head of one sequence's queries or keys."""

    first: tl.tensor  # int64, like `head`, because both are multiplied by strides
    count: tl.tensor
    head: tl.tensor
    head_size: tl.tensor


@_kernel
def forward(
    query: StridedTensor,
    key: StridedTensor,
    value: StridedTensor,
    out: StridedTensor,
    lse_ptr: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    limits: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    buckets: tl.tensor,
    reach: tl.tensor,
    num_buckets: tl.tensor,
    bias: tl.tensor,
    query_terms: tl.tensor,
    key_terms: tl.tensor,
    token_seeds: tl.tensor,
    site_seeds: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    softmax_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    num_sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    WINDOW: tl.constexpr,
    RELATIVE: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes `out`, and each query's log-sum-exp to `lse_ptr`, as [heads, queries]."""
    sequence, start = _find_tile(cu_seqlens_q, num_sequences, tiles_per_sequence, BLOCK_M)
    queries, keys = _span(cu_seqlens_q, sequence, head_size), _span(cu_seqlens_k, sequence, head_size)
    if start >= queries.count:
        return
    q = _load(query, queries, start, BLOCK_M, BLOCK_D, order)
    limit = _load_per_row(ends if WINDOW else limits, queries, start, BLOCK_M)
    first_seen = _load_per_row(starts, queries, start, BLOCK_M) if WINDOW else 0
    if DROPOUT:
        token_seed = _load_per_row(token_seeds, queries, start, BLOCK_M, order)
    if RELATIVE:
        lookup = Lookup(buckets, reach, num_buckets, bias, query_terms, key_terms)
        query_rows = _rows(query_positions, queries, start, BLOCK_M, order)

    row_max = tl.full([BLOCK_M], INITIAL_ROW_MAX, tl.float32)
    row_sum = tl.full([BLOCK_M], 0, tl.float32)
    acc = tl.full([BLOCK_M, BLOCK_D], 0, tl.float32)
    if WINDOW:
        lowest, highest = _window_bounds(starts, ends, queries, start, BLOCK_M)
        bounds = lowest, lowest, highest
    else:
        bounds = _key_bounds(limits, queries, start, BLOCK_M, BLOCK_N)
    for masked in tl.static_range(1 if WINDOW else 0, 2):
        # Unless it knows that the loop runs, ptxas makes each of Hopper's WGMMA instructions wait for the one before.
        if bounds[masked] < bounds[masked + 1]:
            for slot in range(bounds[masked], bounds[masked + 1], BLOCK_N):
                slots = slot + tl.arange(0, BLOCK_N)
                k = _load(key, keys, slot, BLOCK_N, BLOCK_D)
                v = _load(value, keys, slot, BLOCK_N, BLOCK_D)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if RELATIVE:
                    key_rows = _rows(key_positions, keys, slot, BLOCK_N)
                    scores += relative_terms(lookup, query_rows, key_rows, False) * (1 / softmax_scale)
                if WINDOW:
                    scores = _mask_outside(scores, slots, first_seen, limit)
                elif masked:
                    scores = tl.where(slots[None, :] < limit[:, None], scores, MASKED_SCORE)
                new_row_max = tl.maximum(row_max, tl.reduce(scores, 1, _elementwise_max) * (softmax_scale * LOG2_E))
                probs = tl.exp2(scores * (softmax_scale * LOG2_E) - new_row_max[:, None])
                rescale = tl.exp2(row_max - new_row_max)
                row_max = new_row_max
                row_sum = row_sum * rescale + tl.reduce(probs, 1, _sum_combine)
                if DROPOUT:
                    site_seed = _load_per_key(site_seeds, site_stride, keys, slots, masked)
                    probs = tl.where(token_seed[:, None] * site_seed[None, :] >= threshold, probs, 0)
                acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    row_sum = tl.where(limit > first_seen, row_sum, 1)
    _store(out, queries, start, acc * (dropout_scale / row_sum)[:, None], order)
    _store_per_query(lse_ptr + queries.head * total_queries, queries, start, row_max + tl.log2(row_sum))


@_kernel
def query_backward(
    query: StridedTensor,
    key: StridedTensor,
    value: StridedTensor,
    out: StridedTensor,
    grad_out: StridedTensor,
    grad_query: StridedTensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    query_units: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    limits: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    buckets: tl.tensor,
    reach: tl.tensor,
    num_buckets: tl.tensor,
    bias: tl.tensor,
    query_terms: tl.tensor,
    key_terms: tl.tensor,
    token_seeds: tl.tensor,
    site_seeds: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    softmax_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    num_sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    WINDOW: tl.constexpr,
    RELATIVE: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes `grad_query`, and each query's delta = sum(dO * O) to `delta_ptr`, which `key_backward` reads."""
    sequence, start = _find_tile(cu_seqlens_q, num_sequences, tiles_per_sequence, BLOCK_M)
    queries, keys = _span(cu_seqlens_q, sequence, head_size), _span(cu_seqlens_k, sequence, head_size)
    if start >= queries.count:
        return
    q = _load(query, queries, start, BLOCK_M, BLOCK_D, order)
    d_out = _load(grad_out, queries, start, BLOCK_M, BLOCK_D, order)
    limit = _load_per_row(ends if WINDOW else limits, queries, start, BLOCK_M)
    first_seen = _load_per_row(starts, queries, start, BLOCK_M) if WINDOW else 0
    lse = _load_per_row(lse_ptr + queries.head * total_queries, queries, start, BLOCK_M)
    if DROPOUT:
        token_seed = _load_per_row(token_seeds, queries, start, BLOCK_M, order)
    if RELATIVE:
        lookup = Lookup(buckets, reach, num_buckets, bias, query_terms, key_terms)
        query_rows = _rows(query_positions, queries, start, BLOCK_M, order)
        lse = tl.where(query_rows.exist, lse, NO_WEIGHT)

    out_times_d_out = _load(out, queries, start, BLOCK_M, BLOCK_D, order).to(tl.float32) * d_out.to(tl.float32)
    delta = tl.reduce(out_times_d_out, 1, _sum_combine) / dropout_scale
    _store_per_query(delta_ptr + queries.head * total_queries, queries, start, delta)

    d_q = tl.full([BLOCK_M, BLOCK_D], 0, tl.float32)
    magnitude = tl.full([BLOCK_M], 0, tl.float32)
    if WINDOW:
        lowest, highest = _window_bounds(starts, ends, queries, start, BLOCK_M)
        bounds = lowest, lowest, highest
    else:
        bounds = _key_bounds(limits, queries, start, BLOCK_M, BLOCK_N)
    for masked in tl.static_range(1 if WINDOW else 0, 2):
        if bounds[masked] < bounds[masked + 1]:  # for ptxas, as in `forward`
            for slot in range(bounds[masked], bounds[masked + 1], BLOCK_N):
                slots = slot + tl.arange(0, BLOCK_N)
                k = _load(key, keys, slot, BLOCK_N, BLOCK_D)
                v = _load(value, keys, slot, BLOCK_N, BLOCK_D)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if RELATIVE:
                    key_rows = _rows(key_positions, keys, slot, BLOCK_N)
                    scores += relative_terms(lookup, query_rows, key_rows, False) * (1 / softmax_scale)
                if WINDOW:
                    scores = _mask_outside(scores, slots, first_seen, limit)
                elif masked:
                    scores = tl.where(slots[None, :] < limit[:, None], scores, MASKED_SCORE)
                probs = tl.exp2(scores * (softmax_scale * LOG2_E) - lse[:, None])
                d_probs = tl.dot(d_out, tl.trans(v), input_precision="ieee")
                if DROPOUT:
                    site_seed = _load_per_key(site_seeds, site_stride, keys, slots, masked)
                    d_probs = tl.where(token_seed[:, None] * site_seed[None, :] >= threshold, d_probs, 0)
                d_scores = probs * (d_probs - delta[:, None])
                if query_units is not None:
                    magnitude += tl.reduce(tl.abs(d_scores), 1, _sum_combine)
                d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")

    _store(grad_query, queries, start, d_q * (softmax_scale * dropout_scale), order)
    if query_units is not None:
        store_unit(query_units, query_rows, magnitude * dropout_scale)


@_kernel
def key_backward(
    query: StridedTensor,
    key: StridedTensor,
    value: StridedTensor,
    grad_out: StridedTensor,
    grad_key: StridedTensor,
    grad_value: StridedTensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    key_units: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    limits: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    buckets: tl.tensor,
    reach: tl.tensor,
    num_buckets: tl.tensor,
    bias: tl.tensor,
    query_terms: tl.tensor,
    key_terms: tl.tensor,
    token_seeds: tl.tensor,
    site_seeds: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    softmax_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    num_sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    WINDOW: tl.constexpr,
    RELATIVE: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes `grad_key` and `grad_value`. Scores are transposed here: [keys, queries]."""
    sequence, slot = _find_tile(cu_seqlens_k, num_sequences, tiles_per_sequence, BLOCK_N)
    queries, keys = _span(cu_seqlens_q, sequence, head_size), _span(cu_seqlens_k, sequence, head_size)
    if slot >= keys.count:
        return
    slots = slot + tl.arange(0, BLOCK_N)
    k = _load(key, keys, slot, BLOCK_N, BLOCK_D)
    v = _load(value, keys, slot, BLOCK_N, BLOCK_D)
    if DROPOUT:
        site_seed = _load_per_key(site_seeds, site_stride, keys, slots, True)
    if RELATIVE:
        lookup = Lookup(buckets, reach, num_buckets, bias, query_terms, key_terms)
        key_rows = _rows(key_positions, keys, slot, BLOCK_N)

    d_k = tl.full([BLOCK_N, BLOCK_D], 0, tl.float32)
    d_v = tl.full([BLOCK_N, BLOCK_D], 0, tl.float32)
    magnitude = tl.full([BLOCK_N], 0, tl.float32)
    if WINDOW:
        first_query = _load_per_row(starts, keys, slot, BLOCK_N)
        query_limit = _load_per_row(ends, keys, slot, BLOCK_N)
        bounds = _window_bounds(starts, ends, keys, slot, BLOCK_N)
    else:
        bounds = _query_bounds(limits, queries, slot, BLOCK_M, BLOCK_N)
    for unmasked in tl.static_range(1 if WINDOW else 2):
        # For ptxas, as in `forward`. Only the variant with both needs it here.
        if not (RELATIVE and WINDOW) or bounds[unmasked] < bounds[unmasked + 1]:
            for start in range(bounds[unmasked], bounds[unmasked + 1], BLOCK_M):
                # Queries past the sequence's end need no mask: their `d_out` and `delta` load as zeros.
                q = _load(query, queries, start, BLOCK_M, BLOCK_D, order)
                d_out = _load(grad_out, queries, start, BLOCK_M, BLOCK_D, order)
                lse = _load_per_row(lse_ptr + queries.head * total_queries, queries, start, BLOCK_M)
                delta = _load_per_row(delta_ptr + queries.head * total_queries, queries, start, BLOCK_M)
                scores = tl.dot(k, tl.trans(q), input_precision="ieee")
                if RELATIVE:
                    query_rows = _rows(query_positions, queries, start, BLOCK_M, order)
                    scores += relative_terms(lookup, query_rows, key_rows, True) * (1 / softmax_scale)
                    lse = tl.where(query_rows.exist, lse, NO_WEIGHT)
                if WINDOW:
                    scores = _mask_outside(scores, start + tl.arange(0, BLOCK_M), first_query, query_limit)
                elif not unmasked:
                    limit = _load_per_row(limits, queries, start, BLOCK_M)
                    scores = tl.where(slots[:, None] < limit[None, :], scores, MASKED_SCORE)
                probs = tl.exp2(scores * (softmax_scale * LOG2_E) - lse[None, :])
                dropped_probs = probs
                d_probs = tl.dot(v, tl.trans(d_out), input_precision="ieee")
                if DROPOUT:
                    token_seed = _load_per_row(token_seeds, queries, start, BLOCK_M, order)
                    kept = site_seed[:, None] * token_seed[None, :] >= threshold
                    dropped_probs = tl.where(kept, probs, 0)
                    d_probs = tl.where(kept, d_probs, 0)
                d_scores = probs * (d_probs - delta[None, :])
                if key_units is not None:
                    magnitude += tl.reduce(tl.abs(d_scores), 1, _sum_combine)
                d_v = tl.dot(dropped_probs.to(d_out.dtype), d_out, d_v, input_precision="ieee")
                d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")

    _store(grad_key, keys, slot, d_k * (softmax_scale * dropout_scale))
    _store(grad_value, keys, slot, d_v * dropout_scale)
    if key_units is not None:
        store_unit(key_units, key_rows, magnitude * dropout_scale)


@_kernel
def terms_backward(
    query: StridedTensor,
    key: StridedTensor,
    value: StridedTensor,
    grad_out: StridedTensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    query_units: tl.tensor,
    query_sums: tl.tensor,
    key_units: tl.tensor,
    key_sums: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    limits: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    query_positions: tl.tensor,
    key_positions: tl.tensor,
    buckets: tl.tensor,
    reach: tl.tensor,
    num_buckets: tl.tensor,
    bias: tl.tensor,
    query_terms: tl.tensor,
    key_terms: tl.tensor,
    token_seeds: tl.tensor,
    site_seeds: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    softmax_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    num_sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    WINDOW: tl.constexpr,
    RELATIVE: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds each score's gradient to its bucket in `query_sums` and `key_sums`, in the units found by the two above."""
    sequence, start = _find_tile(cu_seqlens_q, num_sequences, tiles_per_sequence, BLOCK_M)
    queries, keys = _span(cu_seqlens_q, sequence, head_size), _span(cu_seqlens_k, sequence, head_size)
    if start >= queries.count:
        return
    q = _load(query, queries, start, BLOCK_M, BLOCK_D, order)
    d_out = _load(grad_out, queries, start, BLOCK_M, BLOCK_D, order)
    limit = _load_per_row(ends if WINDOW else limits, queries, start, BLOCK_M)
    lse = _load_per_row(lse_ptr + queries.head * total_queries, queries, start, BLOCK_M)
    delta = _load_per_row(delta_ptr + queries.head * total_queries, queries, start, BLOCK_M)
    if DROPOUT:
        token_seed = _load_per_row(token_seeds, queries, start, BLOCK_M, order)
    lookup = Lookup(buckets, reach, num_buckets, bias, query_terms, key_terms)
    query_rows = _rows(query_positions, queries, start, BLOCK_M, order)

    if WINDOW:
        first_seen = _load_per_row(starts, queries, start, BLOCK_M)
        lowest, highest = _window_bounds(starts, ends, queries, start, BLOCK_M)
    else:
        lowest, _, highest = _key_bounds(limits, queries, start, BLOCK_M, BLOCK_N)
    if lowest < highest:  # for ptxas, as in `forward`
        for slot in range(lowest, highest, BLOCK_N):
            slots = slot + tl.arange(0, BLOCK_N)
            k = _load(key, keys, slot, BLOCK_N, BLOCK_D)
            v = _load(value, keys, slot, BLOCK_N, BLOCK_D)
            key_rows = _rows(key_positions, keys, slot, BLOCK_N)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores += relative_terms(lookup, query_rows, key_rows, False) * (1 / softmax_scale)
            if WINDOW:
                scores = _mask_outside(scores, slots, first_seen, limit)
            else:
                scores = tl.where(slots[None, :] < limit[:, None], scores, MASKED_SCORE)
            probs = tl.exp2(scores * (softmax_scale * LOG2_E) - lse[:, None])
            d_probs = tl.dot(d_out, tl.trans(v), input_precision="ieee")
            if DROPOUT:
                site_seed = _load_per_key(site_seeds, site_stride, keys, slots, True)
                d_probs = tl.where(token_seed[:, None] * site_seed[None, :] >= threshold, d_probs, 0)
            d_scores = probs * (d_probs - delta[:, None]) * dropout_scale
            if query_sums is not None:
                add_by_bucket(query_sums, query_units, d_scores, lookup, query_rows, key_rows, False)
            if key_sums is not None:
                add_by_bucket(key_sums, key_units, tl.trans(d_scores), lookup, query_rows, key_rows, True)


@triton.jit
def _find_tile(
    cu_seqlens: tl.tensor, num_sequences: tl.tensor, tiles_per_sequence: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    """This program's sequence, and the row in it at which its tile starts. That may be past the sequence's end.

    With `tiles_per_sequence` 0, sequence i has the programs from `cu_seqlens[i] // BLOCK + i` on. That leaves it
    enough of them and at most one too many, and is known without a running sum of tiles.
    """
    program = tl.program_id(0)
    if tiles_per_sequence > 0:
        sequence = program // tiles_per_sequence
        first_program = sequence * tiles_per_sequence
    else:
        sequence = tl.full([], 0, tl.int32)
        stride = num_sequences
        while stride > 1:  # the answer is one of the `stride` sequences from `sequence` on
            stride = (stride + OFFSETS_PER_LOAD - 1) // OFFSETS_PER_LOAD
            probes = sequence + stride * tl.arange(0, OFFSETS_PER_LOAD)
            exist = probes < num_sequences
            has_started = exist & (tl.load(cu_seqlens + probes, exist, 0) // BLOCK + probes <= program)
            sequence += stride * (tl.reduce(has_started.to(tl.int32), 0, _sum_combine) - 1)
        first_program = tl.load(cu_seqlens + sequence) // BLOCK + sequence
    return sequence, (program - first_program) * BLOCK


@triton.jit
def _span(cu_seqlens: tl.tensor, sequence: tl.tensor, head_size: tl.tensor) -> Span:
    first = tl.load(cu_seqlens + sequence)
    return Span(
        first.to(tl.int64), tl.load(cu_seqlens + sequence + 1) - first, tl.program_id(1).to(tl.int64), head_size
    )


@triton.jit
def _key_bounds(
    limits: tl.tensor, queries: Span, start: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple:
    """Key slots (a, b, c): these queries see all keys in [a, b), and the tiles in [b, c) need a mask."""
    lowest = tl.load(limits + queries.first + start)
    highest = tl.load(limits + queries.first + tl.minimum(start + BLOCK_M, queries.count) - 1)
    return tl.full([], 0, tl.int32), lowest // BLOCK_N * BLOCK_N, highest


@triton.jit
def _query_bounds(
    limits: tl.tensor, queries: Span, slot: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple:
    """Query indices (a, b, c): the tiles in [a, b) need a mask, and queries in [b, c) see all of these keys.

    Limits never decrease, so a count is an index. Counting takes one wide load where a binary search
    would wait for nine in turn.
    """
    see_none = tl.full([LIMITS_PER_LOAD], 0, tl.int32)
    see_some = tl.full([LIMITS_PER_LOAD], 0, tl.int32)
    for start in range(0, queries.count, LIMITS_PER_LOAD):
        indices = start + tl.arange(0, LIMITS_PER_LOAD)
        seen = tl.load(limits + queries.first + indices, indices < queries.count, slot + BLOCK_N) - slot
        see_none += (seen <= 0).to(tl.int32)
        see_some += ((seen > 0) & (seen < BLOCK_N)).to(tl.int32)
    first = tl.reduce(see_none, 0, _sum_combine)
    masked_tiles = (tl.reduce(see_some, 0, _sum_combine) + BLOCK_M - 1) // BLOCK_M
    return first, first + masked_tiles * BLOCK_M, queries.count


@triton.jit
def _window_bounds(starts: tl.tensor, ends: tl.tensor, span: Span, start: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The range that holds the ranges of a tile's rows. It isn't rounded to whole tiles, which would add one."""
    last = tl.minimum(start + BLOCK, span.count) - 1
    return tl.load(starts + span.first + start), tl.load(ends + span.first + last)


@triton.jit
def _mask_outside(scores: tl.tensor, columns: tl.tensor, starts: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """Masks the columns that are outside their row's range."""
    inside = (starts[:, None] <= columns[None, :]) & (columns[None, :] < ends[:, None])
    return tl.where(inside, scores, MASKED_SCORE)


@triton.jit
def _tile_pointers(
    tensor: StridedTensor, span: Span, start: tl.tensor, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, order: tl.tensor
) -> tuple:
    """Pointers to [BLOCK, BLOCK_D] elements from row `start` of the span, or of its `order`, and which exist."""
    rows = tl.arange(0, BLOCK)[:, None]
    features = tl.arange(0, BLOCK_D)[None, :]
    if order is None:
        corner = tensor.pointer + span.head * tensor.head_stride + (span.first + start) * tensor.row_stride
        pointers = corner + (rows.to(tl.int64) * tensor.row_stride + features)
    else:
        tokens = _load_per_row(order, span, start, BLOCK)[:, None]
        corner = tensor.pointer + span.head * tensor.head_stride
        pointers = corner + (tokens.to(tl.int64) * tensor.row_stride + features)
    return pointers, (rows < span.count - start) & (features < span.head_size)


@triton.jit
def _load(
    tensor: StridedTensor,
    span: Span,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    order: tl.tensor = None,
) -> tl.tensor:
    pointers, exists = _tile_pointers(tensor, span, start, BLOCK, BLOCK_D, order)
    return tl.load(pointers, exists, 0)


@triton.jit
def _store(tensor: StridedTensor, span: Span, start: tl.tensor, values: tl.tensor, order: tl.tensor = None) -> None:
    pointers, exists = _tile_pointers(tensor, span, start, values.shape[0], values.shape[1], order)
    tl.store(pointers, values.to(tensor.pointer.dtype.element_ty), exists)


@triton.jit
def _load_per_row(
    vector: tl.tensor, span: Span, start: tl.tensor, BLOCK: tl.constexpr, order: tl.tensor = None
) -> tl.tensor:
    indices = start + tl.arange(0, BLOCK)
    if order is None:
        pointers = vector + span.first + indices
    else:
        pointers = vector + tl.load(order + span.first + indices, indices < span.count, 0)
    return tl.load(pointers, indices < span.count, 0)


@triton.jit
def _rows(positions: tl.tensor, span: Span, start: tl.tensor, BLOCK: tl.constexpr, order: tl.tensor = None) -> Rows:
    """Rows past the span's end repeat its last one, so that looking their terms up needs no mask."""
    indices = start + tl.arange(0, BLOCK)
    tokens = tl.minimum(indices, span.count - 1)
    if order is not None:
        tokens = tl.load(order + span.first + tokens) - span.first.to(tl.int32)
    heads, written = tl.num_programs(1), tl.load(positions + span.first + tokens)
    return Rows(span.first * heads + span.head, tokens * heads, written, indices < span.count)


@triton.jit
def _store_per_query(vector: tl.tensor, queries: Span, start: tl.tensor, values: tl.tensor) -> None:
    indices = start + tl.arange(0, values.shape[0])
    tl.store(vector + queries.first + indices, values, indices < queries.count)


@triton.jit
def _load_per_key(
    table: tl.tensor, head_stride: tl.tensor, keys: Span, slots: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """A fully visible tile skips the mask, which under Triton 3.6 would lengthen the forward loop by a seventh."""
    pointers = table + keys.head * head_stride + slots
    return tl.load(pointers, slots < keys.count, 0) if MASKED else tl.load(pointers)
