"""Attention in C++, for the CPU. PyTorch's own leaves its fused path for dropout, and can't take packed batches."""

from typing import Any

import torch
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise

KERNELS = _cpu.attention_kernels()  # those that this CPU can run, fastest first


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None, kernel: str = KERNELS[0]
) -> Tensor:
    """An `Attend`. It computes in fp32, whatever the inputs' type."""
    return _Attention.apply(query, key, value, packing, noise, kernel)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None, kernel: str
    ) -> Tensor:
        out, normalisers = torch.empty(query.shape), torch.empty(query.shape[1], len(query))
        ctx.settings = (packing, noise, kernel)
        _run([query, key, value, out], normalisers, *ctx.settings)
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, normalisers = ctx.saved_tensors
        gradients = [torch.empty(tensor.shape) for tensor in inputs]
        _run([*inputs, out, *gradients, out_gradient], normalisers, *ctx.settings)
        return *(gradient.to(out.dtype) for gradient in gradients), None, None, None


def _run(tensors: list[Tensor], normalisers: Tensor, packing: Packing, noise: Noise | None, kernel: str) -> None:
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
