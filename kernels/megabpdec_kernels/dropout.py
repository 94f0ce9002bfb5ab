"""Counter-based dropout, which needs no generator state.

Each token has a seed, and so has each place at a dropout site: a feature, or a head and a key slot. Both are odd
32-bit hashes. An element is kept where their product, wrapped to int32, reaches a threshold. That is one
multiplication for each element, in any tiling and on any shard of the tokens, heads or features.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels import _cpu
from megabpdec_kernels.instruction_sets import as_array


class DropoutSeeds(NamedTuple):
    """The rate and the seeds that define one dropout mask."""

    rate: float
    token_seeds: Tensor  # int32 [tokens]
    site_seeds: Tensor  # int32 [features], or [heads, at least the longest sequence] for attention

    @property
    def threshold(self) -> int:
        return min(round(self.rate * 2**32), 2**32 - 1) - 2**31

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)


def reference_dropout(values: Tensor, seeds: DropoutSeeds) -> Tensor:
    """`values` is [tokens, features], or [heads, tokens, key slots]."""
    draws = seeds.token_seeds[:, None] * seeds.site_seeds[..., None, : values.shape[-1]]
    return values * (draws >= seeds.threshold) * seeds.scale


def dropout(values: Tensor, seeds: DropoutSeeds) -> Tensor:
    """As `reference_dropout`, but the backward pass draws the mask again instead of storing it."""
    if torch.compiler.is_compiling():  # the compiler fuses the plain version with its neighbours
        return reference_dropout(values, seeds)
    return _Dropout.apply(values, seeds)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, seeds: DropoutSeeds) -> Tensor:
        ctx.seeds = seeds
        return _drop(values, seeds)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _drop(gradient, ctx.seeds), None


def _drop(values: Tensor, seeds: DropoutSeeds) -> Tensor:
    if not values.is_cpu or values.dtype == torch.float64:
        return reference_dropout(values, seeds)
    dtype, values = values.dtype, (values if values.dtype == torch.bfloat16 else values.float()).contiguous()
    out = torch.empty_like(values)
    _cpu.dropout(
        as_array(values if values.ndim == 3 else values[None]),
        as_array(out),
        seeds.token_seeds.contiguous().numpy(),
        torch.atleast_2d(seeds.site_seeds).contiguous().numpy(),
        seeds.threshold,
        seeds.scale,
        torch.get_num_threads(),
    )
    return out.to(dtype)
