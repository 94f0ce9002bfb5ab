"""Collectives along the first dimension of a tensor, and a way for autograd to pass through them."""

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


def identity(values: Tensor, group: ParallelGroup) -> Tensor:
    return values.view_as(values)


def all_reduce(values: Tensor, group: ParallelGroup) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group.group)
    return total


def split(values: Tensor, group: ParallelGroup) -> Tensor:
    """This rank's chunk, without communication."""
    return values.chunk(group.size)[group.index]


def all_gather(values: Tensor, group: ParallelGroup) -> Tensor:
    gathered = values.new_empty((len(values) * group.size, *values.shape[1:]))
    all_gather_into(gathered, values.contiguous(), group=group.group)
    return gathered


def reduce_scatter(values: Tensor, group: ParallelGroup) -> Tensor:
    total = values.new_empty((len(values) // group.size, *values.shape[1:]))
    reduce_scatter_into(total, values.contiguous(), group=group.group)
    return total


def differentiable(values: Tensor, group: ParallelGroup, forward: Collective, backward: Collective) -> Tensor:
    """Apply `forward` to the values now, and `backward` to their gradient in the backward pass."""
    return _Differentiable.apply(values, group, forward, backward)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ParallelGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.backward_collective = group, backward
        # A view, since a collective writes its result in place. Compiling a function that returns such a tensor,
        # PyTorch 2.11 lists it among the outputs twice, and gives `backward` the other one's gradient: zeros.
        return identity(forward(values, group), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backward_collective(gradient, ctx.group), None, None, None
