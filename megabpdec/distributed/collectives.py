"""Collectives that autograd can pass through. Each is paired with the one that its gradient needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.distributed.parallel_dims import ParallelGroup

Collective = Callable[[Tensor, ParallelGroup], Tensor]

# Newer PyTorch has renamed these two, and the oldest that we accept has only the old names.
all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def identity(values: Tensor, axis: ParallelGroup) -> Tensor:
    return values.view_as(values)


def all_reduce(values: Tensor, axis: ParallelGroup) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)
    return total


def split(values: Tensor, axis: ParallelGroup) -> Tensor:
    return values.chunk(axis.size)[axis.index]


def all_gather(values: Tensor, axis: ParallelGroup) -> Tensor:
    gathered = values.new_empty((len(values) * axis.size, *values.shape[1:]))
    all_gather_into(gathered, values.contiguous(), group=axis.group)
    return gathered


def reduce_scatter(values: Tensor, axis: ParallelGroup) -> Tensor:
    total = values.new_empty((len(values) // axis.size, *values.shape[1:]))
    reduce_scatter_into(total, values.contiguous(), group=axis.group)
    return total


def paired(values: Tensor, axis: ParallelGroup, forward: Collective, backward: Collective) -> Tensor:
    return _Paired.apply(values, axis, forward, backward)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, axis: ParallelGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.axis, ctx.reverse = axis, backward
        # A view, since a collective writes its result in place. Compiling a function that returns such a tensor,
        # PyTorch 2.11 lists it among the outputs twice, and gives `backward` the other one's gradient: zeros.
        return identity(forward(values, axis), axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(gradient, ctx.axis), None, None, None
