"""Attention in C++, for the CPU. PyTorch's own leaves its fused path for dropout, and can't take packed batches."""

from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.attention.operator import AttentionInputs, as_operator
from megabpdec_kernels.attention.reference import RelativeTerms, VarlenMetadata, scale_for
from megabpdec_kernels.dropout import DropoutSeeds
from megabpdec_kernels.instruction_sets import CUSTOM_MATMULS, INSTRUCTION_SETS, as_array

KERNELS = [name for name, dtype in INSTRUCTION_SETS.items() if dtype == torch.float32]  # fastest first
MAX_TASKS = 128  # about this many threads can share a backward pass with relative terms


def kernel_for(dtype: torch.dtype) -> str:
    return CUSTOM_MATMULS.get(dtype, KERNELS[0])


def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    softmax_scale: float | None = None,
    relative: RelativeTerms | None = None,
    kernel: str | None = None,
) -> Tensor:
    """An `Attend`. Inputs are converted to the type that the kernel takes, and sums are in fp32."""
    return _OPERATORS[kernel or kernel_for(query.dtype)](
        AttentionInputs(query, key, value, varlen, seeds, scale_for(query, softmax_scale), relative)
    )


def _forward(kernel: str, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    query = inputs.query
    out, lse = torch.empty(query.shape, dtype=INSTRUCTION_SETS[kernel]), torch.empty(query.shape[1], len(query))
    _run(kernel, inputs, [out], lse, [])
    return out.to(query.dtype), lse


def _backward(kernel: str, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    grad_query, grad_key, grad_value = (
        torch.empty(tensor.shape, dtype=INSTRUCTION_SETS[kernel]) for tensor in inputs[:3]
    )
    table_sums = _table_sums(inputs.relative, inputs.varlen) if inputs.relative else []
    _run(kernel, inputs, [out, grad_query, grad_key, grad_value, grad_out], lse, table_sums)
    # Part by part, since the order in which `sum` adds can depend on the number of threads.
    grad_tables = [reduce(Tensor.add_, sums).transpose(0, 1) for sums in table_sums if sums is not None]
    grad_tables = [out.new_empty(gradient.shape).copy_(gradient) for gradient in grad_tables]
    return [gradient.to(out.dtype) for gradient in (grad_query, grad_key, grad_value)] + grad_tables


def _table_sums(relative: RelativeTerms, varlen: VarlenMetadata) -> list[Tensor | None]:
    """Zeros for each table's gradient, as [parts, heads, buckets, ...]. A part is some consecutive sequences.

    One thread sums a head of a part. Only the shapes set the number of parts, so the thread count changes no bit.
    There are few enough for a table's sums to be no larger than the queries, or than the table.
    """
    buckets, heads = relative.tables[0].shape[:2]
    parts = max(1, min(len(varlen.cu_seqlens_q) - 1, len(varlen.limits) // buckets, MAX_TASKS // heads))
    return [
        None if table is None else torch.zeros(parts, heads, buckets, *table.shape[2:], dtype=torch.float32)
        for table in (relative.bias, relative.keys, relative.queries)
    ]


def _heads_array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    return as_array((tensor if tensor.stride(-1) == 1 else tensor.contiguous()).to(dtype))


def _relative_arrays(relative: RelativeTerms, dtype: torch.dtype, sums: list[Tensor | None]) -> tuple[object, ...]:
    """The binding's `RelativeArrays`."""
    return (
        *(indices.contiguous().numpy() for indices in relative[:3]),
        None if relative.bias is None else as_array(relative.bias.transpose(0, -1).float().contiguous()),
        *(None if table is None else _heads_array(table, dtype) for table in (relative.keys, relative.queries)),
        [None if tensor is None else tensor.numpy() for tensor in sums],
    )


def _run(
    kernel: str, inputs: AttentionInputs, others: list[Tensor], lse: Tensor, table_sums: list[Tensor | None]
) -> None:
    tensors, varlen, seeds = [*inputs[:3], *others], inputs.varlen, inputs.seeds
    dtype, window = INSTRUCTION_SETS[kernel], varlen.window
    _cpu.attend(
        kernel,
        [_heads_array(tensor, dtype) for tensor in tensors],
        lse.numpy(),
        varlen.cu_seqlens_q.numpy(),
        varlen.cu_seqlens_k.numpy(),
        window.order.numpy() if window else None,
        window.starts.numpy() if window else None,
        (window.ends if window else varlen.limits).numpy(),
        seeds.token_seeds.numpy() if seeds else None,
        seeds.site_seeds.contiguous().numpy() if seeds else None,
        seeds.threshold if seeds else 0,
        seeds.scale if seeds else 1,
        torch.get_num_threads(),
        inputs.softmax_scale,
        _relative_arrays(inputs.relative, dtype, table_sums) if inputs.relative else None,
    )


_OPERATORS = {
    kernel: as_operator(f"cpu_attention_{index}", partial(_forward, kernel), partial(_backward, kernel))
    for index, kernel in enumerate(INSTRUCTION_SETS)
}
