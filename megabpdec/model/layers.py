"""The small modules that the model is made of: linear layers, norms, embedding tables, RoPE and seeded dropout."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec import _native
from megabpdec.config.schema import Activation
from megabpdec.model.architecture import Architecture
from megabpdec_kernels.dropout import DropoutSeeds, dropout
from megabpdec_kernels.embedding import deterministic_embedding
from megabpdec_kernels.layer_norm import layer_norm, rms_norm, upcast_on_cpu
from megabpdec_kernels.linear import linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by `train.precision`


class Linear(nn.Linear):
    # The relative sizes of the matrices that are stacked in the weight. Tensor parallelism shards each separately.
    parts: tuple[int, ...] = (1,)

    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


def split_parts(stacked: Tensor, parts: tuple[int, ...], dim: int) -> tuple[Tensor, ...]:
    """Splits a tensor in the proportions of `parts`."""
    unit = stacked.shape[dim] // sum(parts)
    return stacked.split_with_sizes([unit * part for part in parts], dim)


class LayerNorm(nn.LayerNorm):
    def forward(self, values: Tensor) -> Tensor:
        return layer_norm(values, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight, self.eps)


def build_norm(architecture: Architecture, present: bool = True, width: int | None = None) -> nn.Module:
    width = width or architecture.hidden
    if not present:
        return nn.Identity()
    if architecture.norm == "rms_norm":
        return RMSNorm(width, architecture.norm_eps)
    return LayerNorm(width, architecture.norm_eps, bias=architecture.norm_bias)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


def activate(values: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation](values)


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """`F.embedding`, with a gradient that is deterministic and is summed in fp32."""
    if torch.compiler.is_compiling():  # compiled blocks look up only distinct rows, so no gradients collide
        return F.embedding(ids, upcast_on_cpu(table)).to(table.dtype)
    if table.is_cuda:
        return deterministic_embedding(table, ids)
    if table.is_cpu and table.element_size() == 2:  # convert only the rows in use to fp32
        rows, ids = ids.unique(return_inverse=True)
        table = F.embedding(rows, table)
    return F.embedding(ids, upcast_on_cpu(table)).to(table.dtype)


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return look_up(self.weight, ids)


def pick(values: Tensor, indices: Tensor | None) -> Tensor:
    """`values[indices]`, with a deterministic backward pass. None picks all."""
    return values if indices is None else values.index_select(0, indices)


class Select(nn.Module):
    """Picks tokens by index. It is a module so that sequence parallelism can replace it."""

    def forward(self, values: Tensor, indices: Tensor) -> Tensor:
        return pick(values, indices)


class SelectOrZero(nn.Module):
    """As `Select`, but -1 picks zeros, and the gradient is deterministic even if indices repeat."""

    def forward(self, values: Tensor, indices: Tensor) -> Tensor:
        return look_up(values, indices.clamp(min=0)) * (indices >= 0)[:, None]


class RotaryEmbedding(NamedTuple):
    """RoPE's tables for some tokens, each of shape [tokens, 1, head size]."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def build(cls, positions: Tensor, head_size: int, theta: float, dtype: torch.dtype) -> Self:
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device=positions.device) / head_size
        angles = positions[:, None, None].float() * (1 / theta**exponents)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def select(self, indices: Tensor) -> "RotaryEmbedding":
        return RotaryEmbedding(pick(self.cos, indices), pick(self.signed_sin, indices))

    def apply(self, values: Tensor) -> Tensor:
        # With the halves on an axis of their own, a compiled kernel can vectorise its loads.
        halves, cos, signed_sin = (tensor.unflatten(-1, (2, -1)) for tensor in (values, *self))
        return torch.addcmul(halves * cos, halves.roll(1, -2), signed_sin).flatten(-2)


def name_hash(name: str) -> int:
    """A seed that depends only on a name, and so not on the order in which modules are built."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


class DropoutSite(NamedTuple):
    """A named place in the model. Its name seeds the dropout there, so renaming a site changes every run."""

    name: str
    rate: float
    seed: int

    def __truediv__(self, part: str) -> Self:
        return self._replace(name=f"{self.name}.{part}")


class Dropout(nn.Module):
    """Has no RNG state: the mask hashes a token's seed with a feature's, so no layout or resume changes it."""

    site_seeds: Tensor  # the seeds: [features], or [heads, positions] for attention weights

    def __init__(self, site: DropoutSite, features: int, heads: int | None = None) -> None:
        super().__init__()
        self.rate = site.rate
        seeds = torch.from_numpy(_native.site_seeds(site.seed, name_hash(site.name), heads or 1, features))
        self.register_buffer("site_seeds", seeds.view(heads, features) if heads else seeds, persistent=False)

    def seeds(self, token_seeds: Tensor) -> DropoutSeeds | None:
        """What a kernel needs to compute the mask, or None if nothing is dropped."""
        return DropoutSeeds(self.rate, token_seeds, self.site_seeds) if self.training and self.rate else None

    def forward(self, values: Tensor, token_seeds: Tensor) -> Tensor:
        seeds = self.seeds(token_seeds)
        return dropout(values, seeds) if seeds else values


def next_seeds(token_seeds: Tensor) -> Tensor:
    """New dropout seeds, for a site that runs more than once. Seeds must be odd, so the multiplier is."""
    return torch.mul(token_seeds, 0x2545F491)
