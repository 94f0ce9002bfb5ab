"""Attention in C++, for the CPU. PyTorch's own leaves its fused path for dropout, and can't take packed batches."""

from functools import partial

import torch
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.attention.operator import Gradients, Problem, as_operator
from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise

KERNELS = _cpu.attention_kernels()  # those that this CPU can run, fastest first


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None, kernel: str = KERNELS[0]
) -> Tensor:
    """An `Attend`. It computes in fp32, whatever the inputs' type."""
    return _OPERATORS[kernel](Problem(query, key, value, packing, noise, query.shape[-1] ** -0.5))


def _forward(kernel: str, problem: Problem) -> tuple[Tensor, Tensor]:
    query = problem.query
    out, normalisers = torch.empty(query.shape), torch.empty(query.shape[1], len(query))
    _run(kernel, problem, [out], normalisers)
    return out.to(query.dtype), normalisers


def _backward(kernel: str, problem: Problem, out: Tensor, normalisers: Tensor, out_gradient: Tensor) -> Gradients:
    of_query, of_key, of_value = (torch.empty(tensor.shape) for tensor in problem[:3])
    _run(kernel, problem, [out, of_query, of_key, of_value, out_gradient], normalisers)
    return of_query.to(out.dtype), of_key.to(out.dtype), of_value.to(out.dtype)


def _run(kernel: str, problem: Problem, others: list[Tensor], normalisers: Tensor) -> None:
    tensors, packing, noise = [*problem[:3], *others], problem.packing, problem.noise
    _cpu.attend(
        kernel,
        [(tensor if tensor.stride(-1) == 1 else tensor.contiguous()).detach().float().numpy() for tensor in tensors],
        normalisers.numpy(),
        query_offsets=packing.query_offsets.numpy(),
        key_offsets=packing.key_offsets.numpy(),
        limits=packing.limits.numpy(),
        token_keys=noise.token_keys.numpy() if noise else None,
        site_keys=noise.site_keys.contiguous().numpy() if noise else None,
        threshold=noise.threshold if noise else 0,
        keep_scale=noise.scale if noise else 1,
        threads=torch.get_num_threads(),
    )


_OPERATORS = {
    kernel: as_operator(f"cpu_attention_{index}", partial(_forward, kernel), partial(_backward, kernel))
    for index, kernel in enumerate(KERNELS)
}
