"""LayerNorm and RMSNorm: in C++ for bf16 on a CPU that has it, which saves copies in fp32, and else PyTorch's own."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.instruction_sets import CUSTOM_NORMS, as_array


def upcast_on_cpu(values: Tensor) -> Tensor:
    """Upcasts CPU tensors to fp32. PyTorch's CPU embeddings and norms sum gradients in bf16, stalling at 256 rows."""
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_cpu else values


def layer_norm(values: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if not values.is_cpu:
        return F.layer_norm(values, weight.shape, weight, bias, eps)
    if _uses_custom_norm(values, weight):
        return _Norm.apply(values, weight, bias, eps, True)
    weight, bias = upcast_on_cpu(weight), None if bias is None else upcast_on_cpu(bias)
    return F.layer_norm(upcast_on_cpu(values), weight.shape, weight, bias, eps).to(values.dtype)


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    if values.is_cpu and _uses_custom_norm(values, weight):
        return _Norm.apply(values, weight, None, eps, False)
    return F.rms_norm(upcast_on_cpu(values), weight.shape, upcast_on_cpu(weight), eps).to(values.dtype)


def _uses_custom_norm(values: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():  # the compiler fuses PyTorch's with its neighbours
        return False
    return values.dtype in CUSTOM_NORMS and values.dtype == weight.dtype and values.ndim == 2 and values.numel() > 0


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, eps: float, subtracts_mean: bool
    ) -> Tensor:
        ctx.save_for_backward(values, weight)
        ctx.eps, ctx.subtracts_mean = eps, subtracts_mean
        return _run(values, None, weight, bias, eps, subtracts_mean)[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        grad_input, sums = _run(values, grad_out, weight, None, ctx.eps, ctx.subtracts_mean)
        grad_weight, grad_bias = torch.from_numpy(sums.sum(0))
        return grad_input, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None, None


def _run(
    values: Tensor, grad_out: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, subtracts_mean: bool
) -> tuple[Tensor, np.ndarray]:
    out = values.new_empty(values.shape)
    sums = _cpu.layer_norm(
        CUSTOM_NORMS[values.dtype],
        as_array(values.contiguous()),
        None if grad_out is None else as_array(grad_out.contiguous()),
        as_array(out),
        as_array(weight)[None],
        None if bias is None else as_array(bias)[None],
        eps,
        subtracts_mean,
        torch.get_num_threads(),
    )
    return out, sums
