"""One transformer block, for the encoder and the decoder of every family."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.parts import Dropout, Rotation, Select, Site, activate, norm
from megabpdec_kernels.attention import Attend, Packing


class Queries(NamedTuple):
    """The rows that a block computes, and what they see. Every row is a key."""

    rows: Tensor | None  # None: all of them
    packing: Packing
    dropout_keys: Tensor
    rotation: Rotation | None


class QueryKeyValue(nn.Linear):
    def project(self, hidden: Tensor, part: slice) -> Tensor:
        return F.linear(hidden, self.weight[part], None if self.bias is None else self.bias[part])

    def forward(self, hidden: Tensor, rows: Tensor | None) -> tuple[Tensor, ...]:  # type: ignore[override]
        if rows is None:
            return super().forward(hidden).chunk(3, -1)
        width = len(self.weight) // 3
        query = self.project(hidden.index_select(0, rows), slice(width))
        return query, *self.project(hidden, slice(width, None)).chunk(2, -1)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, site: Site, attend: Attend) -> None:
        super().__init__()
        hidden, bias = architecture.hidden, not architecture.is_modern
        self.attend, self.head_size = attend, architecture.head_size
        self.qkv = QueryKeyValue(hidden, 3 * hidden, bias)
        self.weight_dropout = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.output = nn.Linear(hidden, hidden, bias)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, queries: Queries) -> Tensor:
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in self.qkv(hidden, queries.rows))
        if queries.rotation:
            query, key = queries.rotation.apply(query, queries.rows), queries.rotation.apply(key)
        mixed = self.attend(query, key, value, queries.packing, self.weight_dropout.noise(queries.dropout_keys))
        return self.dropout(self.output(mixed.flatten(1)), queries.dropout_keys)


class MLP(nn.Module):
    def __init__(self, architecture: Architecture, site: Site) -> None:
        super().__init__()
        self.architecture = architecture
        hidden, width, is_gated = architecture.hidden, architecture.mlp, architecture.is_modern
        self.up = nn.Linear(hidden, 2 * width if is_gated else width, bias=not is_gated)
        self.output = nn.Linear(width, hidden, bias=not is_gated)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, queries: Queries) -> Tensor:
        wide = self.up(hidden)
        if self.architecture.is_modern:
            wide, gate = wide.chunk(2, -1)
            wide = activate(wide, self.architecture.activation) * gate
        else:
            wide = activate(wide, self.architecture.activation)
        return self.dropout(self.output(wide), queries.dropout_keys)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, site: Site, attend: Attend, is_first: bool = False) -> None:
        super().__init__()
        self.norm_first = architecture.norm_first
        # ModernBERT's embeddings end in a norm, so its first attention has none.
        self.attention_norm = norm(architecture, present=not (is_first and architecture.is_modern))
        self.attention = Attention(architecture, site / "attention", attend)
        self.mlp_norm = norm(architecture)
        self.mlp = MLP(architecture, site / "mlp")
        self.select = Select()

    def forward(self, hidden: Tensor, queries: Queries) -> Tensor:
        residual = hidden if queries.rows is None else self.select(hidden, queries.rows)
        if self.norm_first:
            hidden = residual + self.attention(self.attention_norm(hidden), queries)
            return hidden + self.mlp(self.mlp_norm(hidden), queries)
        hidden = self.attention_norm(residual + self.attention(hidden, queries))
        return self.mlp_norm(hidden + self.mlp(hidden, queries))
