"""Attention through the Triton kernels.

Without a GPU, set TRITON_INTERPRET=1 before importing this module. Triton itself may be imported already.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from megabpdec_kernels.attention.fused import launch
from megabpdec_kernels.attention.fused.tiles import Tiling
from megabpdec_kernels.attention.operator import AttentionInputs, as_operator
from megabpdec_kernels.attention.reference import Attend, RelativeTerms, VarlenMetadata, WindowMetadata, scale_for
from megabpdec_kernels.dropout import DropoutSeeds

MIN_HEAD, MAX_HEAD = 16, 128
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Operator = Callable[[AttentionInputs], Tensor]


@cache
def with_tiles(
    tiling: Tiling | None,
    local_tiling: Tiling | None = None,
    relative_tiling: Tiling | None = None,
    local_relative_tiling: Tiling | None = None,
) -> Attend:
    """Attention with these tiles, or the default ones for None.

    Calls with relative terms use only the last two. Calls with a window use the second of their pair, if it is given.
    """
    plain = _operator(tiling), _operator(local_tiling or tiling)
    relative = _operator(relative_tiling), _operator(local_relative_tiling or relative_tiling)
    return partial(_attend, plain, relative)


@cache
def _operator(tiling: Tiling | None) -> Operator:
    """Each tiling is registered as its own operator."""
    name = "triton_attention" + "".join(f"_{'x'.join(map(str, tiles))}" for tiles in tiling or ())
    return as_operator(name, partial(launch.forward, tiling), partial(launch.backward, tiling), joined=True)


def _attend(
    plain_operators: tuple[Operator, Operator],
    relative_operators: tuple[Operator, Operator],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    softmax_scale: float | None = None,
    relative: RelativeTerms | None = None,
) -> Tensor:
    """Head sizes that aren't multiples of 16 cost a padded copy of the inputs."""
    _check_supported(query)
    _check_inputs(query, key, value, varlen, seeds, relative)
    head_size, softmax_scale = query.shape[2], float(scale_for(query, softmax_scale))
    if not 0 < softmax_scale < math.inf:  # the kernels mask the scores and find their maximum before they scale them
        raise ValueError(f"Triton attention takes a finite softmax scale above 0, not {softmax_scale}")
    if padding := -head_size % launch.ALIGNMENT:
        query, key, value = (pad(tensor, (0, padding)) for tensor in (query, key, value))
        if relative:
            keys, queries = (None if table is None else pad(table, (0, padding)) for table in relative[-2:])
            relative = relative._replace(keys=keys, queries=queries)
    run_global, run_local = relative_operators if relative else plain_operators
    run = run_global if varlen.window is None else run_local
    out = run(AttentionInputs(query, key, value, varlen, seeds, softmax_scale, relative))
    return out[..., :head_size] if padding else out


def _check_supported(query: Tensor) -> None:
    if not MIN_HEAD <= query.shape[-1] <= MAX_HEAD:
        raise ValueError(f"Triton attention takes head sizes from {MIN_HEAD} to {MAX_HEAD}, not {query.shape[-1]}")
    if query.dtype not in DTYPES:
        raise ValueError(f"Triton attention takes bf16, fp16 or fp32, not {query.dtype}")
    if launch.INTERPRETED and query.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bf16 wrongly: use fp32 or fp16 without a GPU")
    if not launch.INTERPRETED and not query.is_cuda:
        raise ValueError("Triton attention needs tensors on a GPU, or TRITON_INTERPRET=1 before it is imported")


def _check_inputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    relative: RelativeTerms | None,
) -> None:
    """The kernels follow raw pointers, so a mismatch would read the wrong memory instead of failing."""
    queries, heads, head_size = query.shape
    expected = {
        "key": (key, query.dtype, (key.shape[0], heads, head_size)),
        "value": (value, query.dtype, key.shape),
        "cu_seqlens_q": (varlen.cu_seqlens_q, torch.int32, (varlen.cu_seqlens_q.numel(),)),
        "cu_seqlens_k": (varlen.cu_seqlens_k, torch.int32, varlen.cu_seqlens_q.shape),
        "limits": (varlen.limits, torch.int32, (queries,)),
    }
    if varlen.window is not None:
        lengths = (queries, queries, queries, key.shape[0], key.shape[0])
        for name, tensor, length in zip(WindowMetadata._fields, varlen.window, lengths, strict=True):
            expected[name] = (tensor, torch.int32, (length,))
    if seeds:
        expected["token_seeds"] = (seeds.token_seeds, torch.int32, (queries,))
        expected["site_seeds"] = (seeds.site_seeds, torch.int32, (heads, seeds.site_seeds.shape[-1]))
    if relative:
        if not relative.tables:
            raise ValueError("Relative terms need at least one table")
        expected["query_positions"] = (relative.query_positions, torch.int32, (queries,))
        expected["key_positions"] = (relative.key_positions, torch.int32, (key.shape[0],))
        expected["buckets"] = (relative.buckets, torch.int32, (relative.buckets.numel() // 2 * 2 + 1,))
        rows = relative.tables[0].shape[0], heads
        if max(varlen.max_seqlen_q, varlen.max_seqlen_k) * rows[0] * heads >= 2**31:
            raise ValueError(
                "Triton attention needs a sequence's length x heads x relative buckets to be below 2^31. "
                "Use shorter sequences or fewer buckets."
            )
        for name, shape in [("bias", rows), ("keys", (*rows, head_size)), ("queries", (*rows, head_size))]:
            if (table := getattr(relative, name)) is not None:
                expected[f"relative.{name}"] = (table, query.dtype, shape)
    for name, (tensor, dtype, shape) in expected.items():
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != query.device:
            raise ValueError(
                f"{name} must be {dtype} {list(shape)} on {query.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


triton_attention = with_tiles(None)
