"""Matmuls and the linear layer: in C++ on the CPUs where that is faster, and otherwise PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from megabpdec_kernels import _cpu
from megabpdec_kernels.instruction_sets import CUSTOM_MATMULS, as_array


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _uses_custom_matmul(values, weight):
        return F.linear(values, weight, bias)
    return _Linear.apply(values, weight, bias)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
    """`out = left @ right`, or `out += left @ right`. Autograd doesn't see it."""
    if _uses_custom_matmul(left, right):
        _matmul_into(out, left, right, accumulate)
    elif accumulate:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)


def cpu_matmul(kernel: str, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
    """`out = addend + left @ right`, summed in fp32. `addend` is a row, a matrix, or `out` itself."""
    operands = [as_array(operand if 1 in operand.stride() else operand.contiguous()) for operand in (left, right)]
    addends = None if addend is None else as_array(addend.contiguous().expand(out.shape))
    _cpu.matmul(kernel, operands[0], operands[1], addends, as_array(out), torch.get_num_threads())


def _uses_custom_matmul(left: Tensor, right: Tensor) -> bool:
    if not left.is_cpu or left.dtype not in CUSTOM_MATMULS or torch.is_autocast_enabled("cpu"):
        return False
    return left.ndim == 2 and left.numel() > 0 and right.numel() > 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return _matmul(values, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _matmul(grad_out, weight, None) if needs_input else None,
            _matmul(grad_out.T, values, None) if needs_weight else None,
            grad_out.sum(0) if needs_bias else None,
        )


# Operators, so that `torch.compile` keeps them, and profiles and FLOP counters see them.
@torch.library.custom_op("megabpdec::matmul", mutates_args=())
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    out = _empty_output(left, right, bias)
    cpu_matmul(CUSTOM_MATMULS[out.dtype], out, left, right, bias)
    return out


@torch.library.custom_op("megabpdec::matmul_into", mutates_args=["out"])
def _matmul_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool) -> None:
    cpu_matmul(CUSTOM_MATMULS[out.dtype], out, left, right, out if accumulate else None)


def _empty_output(left: Tensor, right: Tensor, _: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


_matmul.register_fake(_empty_output)
register_flop_formula(torch.ops.megabpdec.matmul)(lambda left, right, *_, **__: 2 * left.numel() * right[1])
register_flop_formula(torch.ops.megabpdec.matmul_into)(lambda out, left, *_, **__: 2 * out.numel() * left[1])
