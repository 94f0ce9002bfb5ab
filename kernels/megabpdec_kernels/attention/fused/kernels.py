"""The three attention kernels. A program owns one tile of one head of one sequence, so none needs atomics.

Scores are in base 2, which the hardware exponentiates in one instruction. Dropout's scale is the same for
every element, so it is applied once, after the loops.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

# tl.max, tl.sum, tl.zeros and tl.cdiv are avoided: they fail in the interpreter if Triton was imported before
# TRITON_INTERPRET was set. Builtins such as tl.reduce don't, and these two reductions stay vectorised there.
from triton.language.standard import _elementwise_max, _sum_combine

LOG2_E = tl.constexpr(math.log2(math.e))
HIDDEN = tl.constexpr(-math.inf)
LOWEST_PEAK = tl.constexpr(-1e30)  # finite, so that a query that sees nothing never computes inf - inf
LIMITS_PER_LOAD = tl.constexpr(512)
OFFSETS_PER_LOAD = tl.constexpr(32)  # one for each thread of a warp, so that counting them needs no barrier

# Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.
# No argument that varies may cause that: `launch.py` looks a compiled kernel up without asking Triton.
_kernel = triton.jit(
    do_not_specialize=["total_queries", "sequences", "tiles_per_sequence", "site_stride", "threshold"],
    do_not_specialize_on_alignment=[
        "log_totals",
        "baselines",
        "query_offsets",
        "key_offsets",
        "limits",
        "token_keys",
        "site_keys",
    ],
)


class Rows(NamedTuple):
    """A [rows, heads, head size] tensor whose features are contiguous."""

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
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    log_totals: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    limits: tl.tensor,
    token_keys: tl.tensor,
    site_keys: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    score_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    DROPOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes `out`, and the log of each softmax denominator to `log_totals`, [heads, queries]."""
    sequence, start = _find_tile(query_offsets, sequences, tiles_per_sequence, QUERIES)
    queries, keys = _span(query_offsets, sequence, head_size), _span(key_offsets, sequence, head_size)
    if start >= queries.count:
        return
    q = _load(query, queries, start, QUERIES, WIDTH)
    limit = _per_query(limits, queries, start, QUERIES)
    if DROPOUT:
        token_key = _per_query(token_keys, queries, start, QUERIES)

    peak = tl.full([QUERIES], LOWEST_PEAK, tl.float32)
    total = tl.full([QUERIES], 0, tl.float32)
    mixed = tl.full([QUERIES, WIDTH], 0, tl.float32)
    bounds = _key_bounds(limits, queries, start, QUERIES, KEYS)
    for masked in tl.static_range(2):
        # Unless it knows that the loop runs, ptxas makes each of Hopper's multiplications wait for the last.
        if bounds[masked] < bounds[masked + 1]:
            for slot in range(bounds[masked], bounds[masked + 1], KEYS):
                slots = slot + tl.arange(0, KEYS)
                k = _load(key, keys, slot, KEYS, WIDTH)
                v = _load(value, keys, slot, KEYS, WIDTH)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if masked:
                    scores = tl.where(slots[None, :] < limit[:, None], scores, HIDDEN)
                new_peak = tl.maximum(peak, tl.reduce(scores, 1, _elementwise_max) * (score_scale * LOG2_E))
                weights = tl.exp2(scores * (score_scale * LOG2_E) - new_peak[:, None])
                decay = tl.exp2(peak - new_peak)
                peak = new_peak
                total = total * decay + tl.reduce(weights, 1, _sum_combine)
                if DROPOUT:
                    site_key = _per_key(site_keys, site_stride, keys, slots, masked)
                    weights = tl.where(token_key[:, None] * site_key[None, :] >= threshold, weights, 0)
                mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")

    total = tl.where(limit > 0, total, 1)
    _store(out, queries, start, mixed * (keep_scale / total)[:, None])
    _store_per_query(log_totals + queries.head * total_queries, queries, start, peak + tl.log2(total))


@_kernel
def query_backward(
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    out_gradient: Rows,
    query_gradient: Rows,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    limits: tl.tensor,
    token_keys: tl.tensor,
    site_keys: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    score_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    DROPOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes `query_gradient`, and for `key_backward` each query's mean weight gradient to `baselines`."""
    sequence, start = _find_tile(query_offsets, sequences, tiles_per_sequence, QUERIES)
    queries, keys = _span(query_offsets, sequence, head_size), _span(key_offsets, sequence, head_size)
    if start >= queries.count:
        return
    q = _load(query, queries, start, QUERIES, WIDTH)
    d_out = _load(out_gradient, queries, start, QUERIES, WIDTH)
    limit = _per_query(limits, queries, start, QUERIES)
    log_total = _per_query(log_totals + queries.head * total_queries, queries, start, QUERIES)
    if DROPOUT:
        token_key = _per_query(token_keys, queries, start, QUERIES)

    products = _load(out, queries, start, QUERIES, WIDTH).to(tl.float32) * d_out.to(tl.float32)
    baseline = tl.reduce(products, 1, _sum_combine) / keep_scale
    _store_per_query(baselines + queries.head * total_queries, queries, start, baseline)

    d_q = tl.full([QUERIES, WIDTH], 0, tl.float32)
    bounds = _key_bounds(limits, queries, start, QUERIES, KEYS)
    for masked in tl.static_range(2):
        if bounds[masked] < bounds[masked + 1]:  # for ptxas, as in `forward`
            for slot in range(bounds[masked], bounds[masked + 1], KEYS):
                slots = slot + tl.arange(0, KEYS)
                k = _load(key, keys, slot, KEYS, WIDTH)
                v = _load(value, keys, slot, KEYS, WIDTH)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if masked:
                    scores = tl.where(slots[None, :] < limit[:, None], scores, HIDDEN)
                weights = tl.exp2(scores * (score_scale * LOG2_E) - log_total[:, None])
                d_weights = tl.dot(d_out, tl.trans(v), input_precision="ieee")
                if DROPOUT:
                    site_key = _per_key(site_keys, site_stride, keys, slots, masked)
                    d_weights = tl.where(token_key[:, None] * site_key[None, :] >= threshold, d_weights, 0)
                d_scores = weights * (d_weights - baseline[:, None])
                d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")

    _store(query_gradient, queries, start, d_q * (score_scale * keep_scale))


@_kernel
def key_backward(
    query: Rows,
    key: Rows,
    value: Rows,
    out_gradient: Rows,
    key_gradient: Rows,
    value_gradient: Rows,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    limits: tl.tensor,
    token_keys: tl.tensor,
    site_keys: tl.tensor,
    site_stride: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    score_scale: tl.tensor,
    head_size: tl.tensor,
    total_queries: tl.tensor,
    sequences: tl.tensor,
    tiles_per_sequence: tl.tensor,
    DROPOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes `key_gradient` and `value_gradient`. Scores are transposed here: [keys, queries]."""
    sequence, slot = _find_tile(key_offsets, sequences, tiles_per_sequence, KEYS)
    queries, keys = _span(query_offsets, sequence, head_size), _span(key_offsets, sequence, head_size)
    if slot >= keys.count:
        return
    slots = slot + tl.arange(0, KEYS)
    k = _load(key, keys, slot, KEYS, WIDTH)
    v = _load(value, keys, slot, KEYS, WIDTH)
    if DROPOUT:
        site_key = _per_key(site_keys, site_stride, keys, slots, True)

    d_k = tl.full([KEYS, WIDTH], 0, tl.float32)
    d_v = tl.full([KEYS, WIDTH], 0, tl.float32)
    bounds = _query_bounds(limits, queries, slot, QUERIES, KEYS)
    for unmasked in tl.static_range(2):
        for start in range(bounds[unmasked], bounds[unmasked + 1], QUERIES):
            # Queries past the sequence's end need no mask: their `d_out` and `baseline` load as zeros.
            q = _load(query, queries, start, QUERIES, WIDTH)
            d_out = _load(out_gradient, queries, start, QUERIES, WIDTH)
            log_total = _per_query(log_totals + queries.head * total_queries, queries, start, QUERIES)
            baseline = _per_query(baselines + queries.head * total_queries, queries, start, QUERIES)
            scores = tl.dot(k, tl.trans(q), input_precision="ieee")
            if not unmasked:
                limit = _per_query(limits, queries, start, QUERIES)
                scores = tl.where(slots[:, None] < limit[None, :], scores, HIDDEN)
            weights = tl.exp2(scores * (score_scale * LOG2_E) - log_total[None, :])
            kept_weights = weights
            d_weights = tl.dot(v, tl.trans(d_out), input_precision="ieee")
            if DROPOUT:
                token_key = _per_query(token_keys, queries, start, QUERIES)
                kept = site_key[:, None] * token_key[None, :] >= threshold
                kept_weights = tl.where(kept, weights, 0)
                d_weights = tl.where(kept, d_weights, 0)
            d_scores = weights * (d_weights - baseline[None, :])
            d_v = tl.dot(kept_weights.to(d_out.dtype), d_out, d_v, input_precision="ieee")
            d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")

    _store(key_gradient, keys, slot, d_k * (score_scale * keep_scale))
    _store(value_gradient, keys, slot, d_v * keep_scale)


@triton.jit
def _find_tile(offsets: tl.tensor, sequences: tl.tensor, tiles_per_sequence: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """This program's sequence, and the row in it at which its tile starts. That may be past the sequence's end.

    With `tiles_per_sequence` 0, sequence i has the programs from `offsets[i] // ROWS + i` on. That leaves it
    enough of them and at most one too many, and is known without a running sum of tiles.
    """
    program = tl.program_id(0)
    if tiles_per_sequence > 0:
        sequence = program // tiles_per_sequence
        first_program = sequence * tiles_per_sequence
    else:
        sequence = tl.full([], 0, tl.int32)
        stride = sequences
        while stride > 1:  # the answer is one of the `stride` sequences from `sequence` on
            stride = (stride + OFFSETS_PER_LOAD - 1) // OFFSETS_PER_LOAD
            probes = sequence + stride * tl.arange(0, OFFSETS_PER_LOAD)
            exist = probes < sequences
            have_begun = exist & (tl.load(offsets + probes, exist, 0) // ROWS + probes <= program)
            sequence += stride * (tl.reduce(have_begun.to(tl.int32), 0, _sum_combine) - 1)
        first_program = tl.load(offsets + sequence) // ROWS + sequence
    return sequence, (program - first_program) * ROWS


@triton.jit
def _span(offsets: tl.tensor, sequence: tl.tensor, head_size: tl.tensor) -> Span:
    first = tl.load(offsets + sequence)
    return Span(first.to(tl.int64), tl.load(offsets + sequence + 1) - first, tl.program_id(1).to(tl.int64), head_size)


@triton.jit
def _key_bounds(limits: tl.tensor, queries: Span, start: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tuple:
    """Three key slots, around the tiles that these queries all see whole and the tiles that need a mask."""
    lowest = tl.load(limits + queries.first + start)
    highest = tl.load(limits + queries.first + tl.minimum(start + QUERIES, queries.count) - 1)
    return tl.full([], 0, tl.int32), lowest // KEYS * KEYS, highest


@triton.jit
def _query_bounds(
    limits: tl.tensor, queries: Span, slot: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple:
    """Three query indices, around the tiles that need a mask and the tiles that see all of these keys.

    Limits never decrease, so a count is an index. Counting takes one wide load where a binary search
    would wait for nine in turn.
    """
    see_none = tl.full([LIMITS_PER_LOAD], 0, tl.int32)
    see_some = tl.full([LIMITS_PER_LOAD], 0, tl.int32)
    for start in range(0, queries.count, LIMITS_PER_LOAD):
        indices = start + tl.arange(0, LIMITS_PER_LOAD)
        seen = tl.load(limits + queries.first + indices, indices < queries.count, slot + KEYS) - slot
        see_none += (seen <= 0).to(tl.int32)
        see_some += ((seen > 0) & (seen < KEYS)).to(tl.int32)
    first = tl.reduce(see_none, 0, _sum_combine)
    masked_tiles = (tl.reduce(see_some, 0, _sum_combine) + QUERIES - 1) // QUERIES
    return first, first + masked_tiles * QUERIES, queries.count


@triton.jit
def _tile(tensor: Rows, span: Span, start: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Pointers to [ROWS, WIDTH] elements from row `start` of the span, and which of them exist."""
    rows = tl.arange(0, ROWS)[:, None]
    features = tl.arange(0, WIDTH)[None, :]
    corner = tensor.pointer + span.head * tensor.head_stride + (span.first + start) * tensor.row_stride
    pointers = corner + (rows.to(tl.int64) * tensor.row_stride + features)
    return pointers, (rows < span.count - start) & (features < span.head_size)


@triton.jit
def _load(tensor: Rows, span: Span, start: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    pointers, exists = _tile(tensor, span, start, ROWS, WIDTH)
    return tl.load(pointers, exists, 0)


@triton.jit
def _store(tensor: Rows, span: Span, start: tl.tensor, values: tl.tensor) -> None:
    pointers, exists = _tile(tensor, span, start, values.shape[0], values.shape[1])
    tl.store(pointers, values.to(tensor.pointer.dtype.element_ty), exists)


@triton.jit
def _per_query(vector: tl.tensor, queries: Span, start: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    indices = start + tl.arange(0, QUERIES)
    return tl.load(vector + queries.first + indices, indices < queries.count, 0)


@triton.jit
def _store_per_query(vector: tl.tensor, queries: Span, start: tl.tensor, values: tl.tensor) -> None:
    indices = start + tl.arange(0, values.shape[0])
    tl.store(vector + queries.first + indices, values, indices < queries.count)


@triton.jit
def _per_key(table: tl.tensor, head_stride: tl.tensor, keys: Span, slots: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """A tile that is seen whole needs no mask, which under Triton 3.6 would lengthen the forward loop by a seventh."""
    pointers = table + keys.head * head_stride + slots
    return tl.load(pointers, slots < keys.count, 0) if MASKED else tl.load(pointers)
