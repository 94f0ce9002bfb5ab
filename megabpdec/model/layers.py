"""The floating-point types, by the names that settings give them.

Seeds that depend on a name, and not on the order in which things are built.

The small modules that blocks and heads are made of.
"""

import hashlib
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec import _native
from megabpdec.config.schema import Activation
from megabpdec.model.architecture import Architecture
from megabpdec_kernels.dropout import Noise, dropout
from megabpdec_kernels.embedding import deterministic_embedding
from megabpdec_kernels.layer_norm import layer_norm, widened_on_cpu
from megabpdec_kernels.linear import linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def name_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


class DropoutSite(NamedTuple):
    """A named place in the model. Dropout there depends on the name, and never on the layout."""

    name: str
    rate: float
    seed: int

    def __truediv__(self, part: str) -> Self:
        return self._replace(name=f"{self.name}.{part}")


class Dropout(nn.Module):
    site_keys: Tensor

    def __init__(self, site: DropoutSite, places: int, heads: int | None = None) -> None:
        super().__init__()
        self.rate = site.rate
        keys = torch.from_numpy(_native.site_keys(site.seed, name_hash(site.name), heads or 1, places))
        self.register_buffer("site_keys", keys.view(heads, places) if heads else keys, persistent=False)

    def noise(self, token_keys: Tensor) -> Noise | None:
        return Noise(self.rate, token_keys, self.site_keys) if self.training and self.rate else None

    def forward(self, values: Tensor, token_keys: Tensor) -> Tensor:
        noise = self.noise(token_keys)
        return dropout(values, noise) if noise else values


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    if table.is_cuda and not torch.compiler.is_compiling():  # compiled blocks look up only rows that are distinct
        return deterministic_embedding(table, ids)
    if table.is_cpu and table.element_size() == 2 and not torch.compiler.is_compiling():
        rows, ids = ids.unique(return_inverse=True)  # only those are widened, and each gets one gradient
        table = F.embedding(rows, table)
    return F.embedding(ids, widened_on_cpu(table)).to(table.dtype)


class Linear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, values: Tensor) -> Tensor:
        return layer_norm(values, self.weight, self.bias, self.eps)


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return look_up(self.weight, ids)


def pick(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)  # values[rows] has no repeatable backward pass


class Select(nn.Module):
    """Picks rows. A module, so that sequence parallelism can replace it."""

    def forward(self, values: Tensor, rows: Tensor) -> Tensor:
        return pick(values, rows)


class RotaryEmbedding(NamedTuple):
    """Rotary positions, as [tokens, 1, head size] tables."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, architecture: Architecture, dtype: torch.dtype) -> Self:
        size = architecture.head_size
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
        angles = positions[:, None, None].float() * (1 / architecture.rotary_base**exponents)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def of_rows(self, rows: Tensor | None) -> "RotaryEmbedding":
        return RotaryEmbedding(pick(self.cos, rows), pick(self.signed_sin, rows))

    def apply(self, values: Tensor) -> Tensor:
        return torch.addcmul(values * self.cos, values.roll(values.shape[-1] // 2, -1), self.signed_sin)


def norm(architecture: Architecture, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    return LayerNorm(architecture.hidden, architecture.norm_eps, bias=not architecture.is_modern)


def activate(values: Tensor, activation: Activation) -> Tensor:
    return F.gelu(values, approximate="none" if activation == "gelu" else "tanh")
