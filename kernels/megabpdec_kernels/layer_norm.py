"""LayerNorm: in C++ for bf16 on a CPU that has it, which saves copies in fp32, and otherwise PyTorch's own."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.instruction_sets import OWN_NORMS, as_array


def widened_on_cpu(values: Tensor) -> Tensor:
    """There, PyTorch's embeddings and norms add up gradients row by row in their own type: bf16 stalls at 256 rows."""
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_cpu else values


def layer_norm(values: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if not values.is_cpu:
        return F.layer_norm(values, weight.shape, weight, bias, eps)
    fits = values.dtype in OWN_NORMS and values.dtype == weight.dtype and values.ndim == 2 and values.numel() > 0
    if fits and not torch.compiler.is_compiling():  # which joins PyTorch's to its neighbours
        return _LayerNorm.apply(values, weight, bias, eps)
    weight, bias = widened_on_cpu(weight), None if bias is None else widened_on_cpu(bias)
    return F.layer_norm(widened_on_cpu(values), weight.shape, weight, bias, eps).to(values.dtype)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(values, weight)
        ctx.eps = eps
        return _run(values, None, weight, bias, eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        of_values, sums = _run(values, gradient, weight, None, ctx.eps)
        of_weight, of_bias = torch.from_numpy(sums.sum(0))
        return of_values, of_weight, of_bias if ctx.needs_input_grad[2] else None, None


def _run(
    values: Tensor, gradient: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, np.ndarray]:
    out = values.new_empty(values.shape)
    sums = _cpu.layer_norm(
        OWN_NORMS[values.dtype],
        as_array(values.contiguous()),
        None if gradient is None else as_array(gradient.contiguous()),
        as_array(out),
        as_array(weight)[None],
        None if bias is None else as_array(bias)[None],
        eps,
        torch.get_num_threads(),
    )
    return out, sums
