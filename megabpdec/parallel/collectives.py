"""Collectives that autograd can pass through. Each is paired with the one that its gradient needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.parallel.layout import Axis

Collective = Callable[[Tensor, Axis], Tensor]


def unchanged(values: Tensor, axis: Axis) -> Tensor:
    return values.view_as(values)


def add(values: Tensor, axis: Axis) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)
    return total


def own_rows(values: Tensor, axis: Axis) -> Tensor:
    return values.chunk(axis.size)[axis.index]


def all_rows(values: Tensor, axis: Axis) -> Tensor:
    gathered = values.new_empty((len(values) * axis.size, *values.shape[1:]))
    dist.all_gather_into_tensor(gathered, values.contiguous(), group=axis.group)
    return gathered


def add_own_rows(values: Tensor, axis: Axis) -> Tensor:
    total = values.new_empty((len(values) // axis.size, *values.shape[1:]))
    dist.reduce_scatter_tensor(total, values.contiguous(), group=axis.group)
    return total


def paired(values: Tensor, axis: Axis, forward: Collective, backward: Collective) -> Tensor:
    return _Paired.apply(values, axis, forward, backward)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, axis: Axis, forward: Collective, backward: Collective) -> Tensor:
        ctx.axis, ctx.reverse = axis, backward
        return forward(values, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(gradient, ctx.axis), None, None, None
