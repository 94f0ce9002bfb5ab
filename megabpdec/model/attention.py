"""What a block computes in a batch, and what it sees there.

One transformer block, for the encoder and the decoder of every family.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Dropout, DropoutSite, Linear, RotaryEmbedding, Select, activate, norm, pick
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Attend, Packing
from megabpdec_kernels.linear import linear


class AttentionContext(NamedTuple):
    rows: Tensor | None  # those that ask, and are computed. None: all of them
    key_rows: Tensor | None  # likewise, those that answer
    packing: Packing
    dropout_keys: Tensor
    rotations: tuple[RotaryEmbedding, RotaryEmbedding] | None  # of the queries and of the keys


class AttentionContexts:
    def __init__(self, batch: Batch, architecture: Architecture, dtype: torch.dtype) -> None:
        self.batch, self._architecture, self._dtype = batch, architecture, dtype
        self._key_offsets = batch.offsets if batch.key_offsets is None else batch.key_offsets
        self._by_level: dict[int, AttentionContext] = {}

    def tokens(self, level: int) -> AttentionContext:
        if level not in self._by_level:
            batch = self.batch
            packing = self._packing(batch.offsets, self._key_offsets, batch.limits[level])
            self._by_level[level] = AttentionContext(None, batch.key_rows, packing, batch.dropout_keys, self._rotations)
        return self._by_level[level]

    def targets(self) -> AttentionContext:
        """The tokens that are targets, seeing as far as the last layer does."""
        batch, rows = self.batch, self.batch.target_rows
        packing = self._packing(batch.target_offsets, self._key_offsets, batch.target_limits)
        rotations = self._rotations and (self._rotations[0].of_rows(rows), self._rotations[1])
        return AttentionContext(rows, batch.key_rows, packing, batch.dropout_keys.index_select(0, rows), rotations)

    @cached_property
    def written(self) -> tuple[AttentionContext, AttentionContext]:
        """A decoder's own inputs: looking back at one another, and across at the tokens."""
        batch, offsets = self.batch, self.batch.target_offsets
        positions, keys = batch.target_positions, batch.target_dropout_keys
        assert positions is not None and keys is not None
        rotation = self._rotation(positions)
        back = self._packing(offsets, offsets, (positions + 1) * (batch.target_limits > 0))
        across = self._packing(offsets, self._key_offsets, batch.target_limits)
        return AttentionContext(None, None, back, keys, rotation and (rotation, rotation)), AttentionContext(
            None, None, across, keys, None
        )

    @cached_property
    def _rotations(self) -> tuple[RotaryEmbedding, RotaryEmbedding] | None:
        rotation = self._rotation(self.batch.positions)
        return rotation and (rotation, rotation.of_rows(self.batch.key_rows))

    def _rotation(self, positions: Tensor) -> RotaryEmbedding | None:
        return RotaryEmbedding.at(positions, self._architecture, self._dtype) if self._architecture.is_modern else None

    def _packing(self, query_offsets: Tensor, key_offsets: Tensor, limits: Tensor) -> Packing:
        return Packing(query_offsets, key_offsets, limits, self.batch.max_length, self.batch.max_length)


class QueryKeyValue(Linear):
    def project(self, hidden: Tensor, part: slice) -> Tensor:
        return linear(hidden, self.weight[part], None if self.bias is None else self.bias[part])

    def forward(self, hidden: Tensor, view: AttentionContext, source: Tensor | None) -> tuple[Tensor, ...]:  # type: ignore[override]
        if view.rows is None and view.key_rows is None and source is None:
            return super().forward(hidden).chunk(3, -1)
        width = len(self.weight) // 3
        query = self.project(pick(hidden, view.rows), slice(width))
        keys = pick(hidden if source is None else source, view.key_rows)
        return query, *self.project(keys, slice(width, None)).chunk(2, -1)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend) -> None:
        super().__init__()
        hidden, bias = architecture.hidden, not architecture.is_modern
        self.attend, self.head_size = attend, architecture.head_size
        self.qkv = QueryKeyValue(hidden, 3 * hidden, bias)
        self.weight_dropout = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.output = Linear(hidden, hidden, bias)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, view: AttentionContext, source: Tensor | None = None) -> Tensor:
        """Keys and values come from `source`, or else from `hidden` too."""
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in self.qkv(hidden, view, source))
        if view.rotations:
            query, key = view.rotations[0].apply(query), view.rotations[1].apply(key)
        mixed = self.attend(query, key, value, view.packing, self.weight_dropout.noise(view.dropout_keys))
        return self.dropout(self.output(mixed.flatten(1)), view.dropout_keys)


class MLP(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__()
        self.architecture = architecture
        hidden, width, is_gated = architecture.hidden, architecture.mlp, architecture.is_modern
        self.up = Linear(hidden, 2 * width if is_gated else width, bias=not is_gated)
        self.output = Linear(width, hidden, bias=not is_gated)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, view: AttentionContext) -> Tensor:
        wide = self.up(hidden)
        if self.architecture.is_modern:
            wide, gate = wide.chunk(2, -1)
            wide = activate(wide, self.architecture.activation) * gate
        else:
            wide = activate(wide, self.architecture.activation)
        return self.dropout(self.output(wide), view.dropout_keys)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend) -> None:
        super().__init__()
        self.norm_first = architecture.norm_first
        # ModernBERT's embeddings end in a norm, so its first attention has none.
        self.attention_norm = norm(architecture, present=not (site.name == "encoder.0" and architecture.is_modern))
        self.attention = Attention(architecture, site / "attention", attend)
        self.mlp_norm = norm(architecture)
        self.mlp = MLP(architecture, site / "mlp")
        self.select = Select()

    def forward(self, hidden: Tensor, view: AttentionContext, source: Tensor | None = None) -> Tensor:
        source = self.attention_norm(source) if self.norm_first and source is not None else source
        hidden = self.sublayer(self.attention, self.attention_norm, hidden, view, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, view._replace(rows=None))

    def sublayer(
        self, part: nn.Module, normalise: nn.Module, hidden: Tensor, view: AttentionContext, *rest: Tensor | None
    ) -> Tensor:
        residual = hidden if view.rows is None else self.select(hidden, view.rows)
        if self.norm_first:
            return residual + part(normalise(hidden), view, *rest)
        return normalise(residual + part(hidden, view, *rest))
