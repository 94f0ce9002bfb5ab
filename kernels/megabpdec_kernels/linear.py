"""Matrix products and the linear layer: in C++ on the CPUs where that is faster, and otherwise PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from megabpdec_kernels import _cpu
from megabpdec_kernels.instruction_sets import OWN_PRODUCTS, as_array


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_ours(values, weight):
        return F.linear(values, weight, bias)
    return _Linear.apply(values, weight, bias)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, adds: bool = False) -> None:
    """`out = left @ right`, or `out += left @ right`. Autograd doesn't see it."""
    if _is_ours(left, right):
        _multiply_into(out, left, right, adds)
    elif adds:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)


def cpu_multiply(kernel: str, out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    """`out = start + left @ right`, summed in fp32. `start` is a row, a matrix, or `out` itself."""
    factors = [as_array(factor if 1 in factor.stride() else factor.contiguous()) for factor in (left, right)]
    starts = None if start is None else as_array(start.contiguous().expand(out.shape))
    _cpu.multiply(kernel, factors[0], factors[1], starts, as_array(out), torch.get_num_threads())


def _is_ours(left: Tensor, right: Tensor) -> bool:
    if not left.is_cpu or left.dtype not in OWN_PRODUCTS or torch.is_autocast_enabled("cpu"):
        return False
    return left.ndim == 2 and left.numel() > 0 and right.numel() > 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return _product(values, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        wants_values, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _product(gradient, weight, None) if wants_values else None,
            _product(gradient.T, values, None) if wants_weight else None,
            gradient.sum(0) if wants_bias else None,
        )


# Operators, so that `torch.compile` keeps them, and profiles and FLOP counters see them.
@torch.library.custom_op("megabpdec::product", mutates_args=())
def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    out = _room(left, right, bias)
    cpu_multiply(OWN_PRODUCTS[out.dtype], out, left, right, bias)
    return out


@torch.library.custom_op("megabpdec::multiply_into", mutates_args=["out"])
def _multiply_into(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    cpu_multiply(OWN_PRODUCTS[out.dtype], out, left, right, out if adds else None)


def _room(left: Tensor, right: Tensor, _: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


_product.register_fake(_room)
register_flop_formula(torch.ops.megabpdec.product)(lambda left, right, *_, **__: 2 * left.numel() * right[1])
register_flop_formula(torch.ops.megabpdec.multiply_into)(lambda out, left, *_, **__: 2 * out.numel() * left[1])
