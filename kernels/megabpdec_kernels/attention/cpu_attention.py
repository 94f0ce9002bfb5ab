"""Attention in C++, for the CPU. PyTorch's own leaves its fused path for dropout, and can't take packed batches."""

from functools import partial

import torch
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.attention.operator import AttentionInputs, as_operator
from megabpdec_kernels.attention.reference import VarlenMetadata
from megabpdec_kernels.dropout import DropoutSeeds
from megabpdec_kernels.instruction_sets import CUSTOM_MATMULS, INSTRUCTION_SETS, as_array

KERNELS = [name for name, dtype in INSTRUCTION_SETS.items() if dtype == torch.float32]  # fastest first


def kernel_for(dtype: torch.dtype) -> str:
    return CUSTOM_MATMULS.get(dtype, KERNELS[0])


def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    seeds: DropoutSeeds | None,
    kernel: str | None = None,
) -> Tensor:
    """An `Attend`. Inputs are converted to the type that the kernel takes, and sums are in fp32."""
    return _OPERATORS[kernel or kernel_for(query.dtype)](
        AttentionInputs(query, key, value, varlen, seeds, query.shape[-1] ** -0.5)
    )


def _forward(kernel: str, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    query = inputs.query
    out, lse = torch.empty(query.shape, dtype=INSTRUCTION_SETS[kernel]), torch.empty(query.shape[1], len(query))
    _run(kernel, inputs, [out], lse)
    return out.to(query.dtype), lse


def _backward(kernel: str, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    grad_query, grad_key, grad_value = (
        torch.empty(tensor.shape, dtype=INSTRUCTION_SETS[kernel]) for tensor in inputs[:3]
    )
    _run(kernel, inputs, [out, grad_query, grad_key, grad_value, grad_out], lse)
    return [gradient.to(out.dtype) for gradient in (grad_query, grad_key, grad_value)]


def _run(kernel: str, inputs: AttentionInputs, others: list[Tensor], lse: Tensor) -> None:
    tensors, varlen, seeds = [*inputs[:3], *others], inputs.varlen, inputs.seeds
    dtype, window = INSTRUCTION_SETS[kernel], varlen.window
    _cpu.attend(
        kernel,
        [as_array((tensor if tensor.stride(-1) == 1 else tensor.contiguous()).to(dtype)) for tensor in tensors],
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
    )


_OPERATORS = {
    kernel: as_operator(f"cpu_attention_{index}", partial(_forward, kernel), partial(_backward, kernel))
    for index, kernel in enumerate(INSTRUCTION_SETS)
}
