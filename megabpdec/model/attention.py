"""Attention, the MLP and the transformer block, which the encoder and the decoder of every family share.

There is no attention mask. Each sequence's tokens are sorted by when they become visible, so a query sees a prefix of
its sequence's keys. The length of that prefix is the query's key limit. A batch has several levels of key limits:
level 0 is for the encoder, and level n is for the decoder's nth layer. The keys that the encoder sees stay in written
order, so a local layer's sliding window is one range of them.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture, AttentionSpec
from megabpdec.model.layers import (
    Dropout,
    DropoutSite,
    Linear,
    RotaryEmbedding,
    Select,
    activate,
    build_norm,
    name_hash,
    pick,
    split_parts,
)
from megabpdec.model.relative import RelativePositions
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Attend, RelativeTerms, VarlenMetadata, with_window
from megabpdec_kernels.linear import linear


class Positions(NamedTuple):
    """The written positions of some tokens. They are gathered only on request, since that launches a kernel."""

    of_all_tokens: Tensor
    indices: Tensor | None = None

    def gather(self) -> Tensor:
        return pick(self.of_all_tokens, self.indices)


class AttentionContext(NamedTuple):
    """What one attention call needs to know about the micro-batch."""

    query_indices: Tensor | None  # the tokens that are queries, and so get an output. None means all
    key_indices: Tensor | None  # the tokens that are keys. None means all
    query_positions: Positions
    key_positions: Positions
    varlen: VarlenMetadata  # cu_seqlens and key limits
    dropout_seeds: Tensor  # one for each query
    rope: tuple[RotaryEmbedding, RotaryEmbedding] | None  # the tables for the queries and for the keys
    step_seed: Tensor | None = None  # for the dropout of relative embeddings

    def apply_rope(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return (self.rope[0].apply(query), self.rope[1].apply(key)) if self.rope else (query, key)


class AttentionContexts:
    """Builds the attention contexts of one micro-batch. Layers with the same RoPE theta share its tables."""

    def __init__(self, batch: Batch, head_size: int, dtype: torch.dtype) -> None:
        self.batch, self._head_size, self._dtype = batch, head_size, dtype
        self._cu_seqlens_k = batch.cu_seqlens if batch.key_cu_seqlens is None else batch.key_cu_seqlens
        self._keys = Positions(batch.positions, batch.key_indices)
        self._tables: dict[tuple[Positions, float], RotaryEmbedding] = {}
        self._by_level: dict[tuple[AttentionSpec, int], AttentionContext] = {}
        self._seq2seq: dict[AttentionSpec, tuple[AttentionContext, AttentionContext]] = {}

    def for_tokens(self, spec: AttentionSpec, level: int) -> AttentionContext:
        """Every token is a query, with the key limits of `level`."""
        if (spec, level) not in self._by_level:
            batch, queries = self.batch, Positions(self.batch.positions)
            varlen = self._varlen(batch.cu_seqlens, self._cu_seqlens_k, batch.key_limits[level])
            self._by_level[spec, level] = self._context(spec, queries, self._keys, varlen, batch.dropout_seeds)
        return self._by_level[spec, level]

    def for_targets(self, spec: AttentionSpec) -> AttentionContext:
        """Only the targets are queries, with the key limits of the last layer."""
        batch, targets = self.batch, Positions(self.batch.positions, self.batch.target_indices)
        varlen = self._varlen(batch.target_cu_seqlens, self._cu_seqlens_k, batch.target_key_limits)
        return self._context(spec, targets, self._keys, varlen, pick(batch.dropout_seeds, batch.target_indices))

    def for_seq2seq(self, spec: AttentionSpec) -> tuple[AttentionContext, AttentionContext]:
        """For a decoder with inputs of its own: causal self-attention, and cross-attention to the encoder."""
        if spec not in self._seq2seq:
            batch, cu_seqlens = self.batch, self.batch.target_cu_seqlens
            assert batch.target_positions is not None and batch.target_dropout_seeds is not None
            inputs, seeds = Positions(batch.target_positions), batch.target_dropout_seeds
            causal = self._varlen(cu_seqlens, cu_seqlens, (batch.target_positions + 1) * (batch.target_key_limits > 0))
            cross = self._varlen(cu_seqlens, self._cu_seqlens_k, batch.target_key_limits)
            self_attention = self._context(spec, inputs, inputs, causal, seeds)
            cross_attention = self._context(AttentionSpec(), inputs, self._keys, cross, seeds)
            self._seq2seq[spec] = self_attention, cross_attention
        return self._seq2seq[spec]

    def _context(
        self, spec: AttentionSpec, queries: Positions, keys: Positions, varlen: VarlenMetadata, seeds: Tensor
    ) -> AttentionContext:
        rope = (self._rope(queries, spec.rope_theta), self._rope(keys, spec.rope_theta)) if spec.rope_theta else None
        if spec.radius is not None:
            varlen = with_window(varlen, queries.gather(), keys.gather(), spec.radius)
        step_seed = self._step_seed if spec.is_relative else None
        return AttentionContext(queries.indices, keys.indices, queries, keys, varlen, seeds, rope, step_seed)

    @cached_property
    def _step_seed(self) -> Tensor:
        """A tensor, since compiled blocks would be compiled again for each new number."""
        return self.batch.dropout_seeds.new_full((), name_hash(f"step/{self.batch.step}") % 2**31 | 1)

    def _rope(self, positions: Positions, theta: float) -> RotaryEmbedding:
        key = (positions, theta)  # tensors hash by identity
        if key not in self._tables:
            if positions.indices is None:
                self._tables[key] = RotaryEmbedding.build(positions.of_all_tokens, self._head_size, theta, self._dtype)
            else:
                self._tables[key] = self._rope(Positions(positions.of_all_tokens), theta).select(positions.indices)
        return self._tables[key]

    def _varlen(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, key_limits: Tensor) -> VarlenMetadata:
        return VarlenMetadata(cu_seqlens_q, cu_seqlens_k, key_limits, self.batch.max_seqlen, self.batch.max_seqlen)


class QueryKeyValue(Linear):
    """The fused QKV projection. It projects only the tokens that are queries, and only those that are keys."""

    def forward(  # type: ignore[override]
        self, hidden: Tensor, context: AttentionContext, source: Tensor | None, buckets: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values and, given the `buckets`' embeddings, also their queries and keys."""
        of_tokens = self._of_tokens(hidden, context, source)
        if buckets is None:
            return of_tokens
        rows = len(self.weight) // sum(self.parts) * sum(self.parts[:2])
        return *of_tokens, *split_parts(self._project(buckets, slice(rows)), self.parts[:2], -1)

    def _of_tokens(self, hidden: Tensor, context: AttentionContext, source: Tensor | None) -> tuple[Tensor, ...]:
        if context.query_indices is None and context.key_indices is None and source is None:
            return split_parts(super().forward(hidden), self.parts, -1)
        width = len(self.weight) // sum(self.parts) * self.parts[0]
        query = self._project(pick(hidden, context.query_indices), slice(width))
        key_inputs = pick(hidden if source is None else source, context.key_indices)
        return query, *self._project(key_inputs, slice(width, None)).chunk(2, -1)

    def _project(self, hidden: Tensor, rows: slice) -> Tensor:
        return linear(hidden, self.weight[rows], None if self.bias is None else self.bias[rows])


class Attention(nn.Module):
    """Multi-head attention. `attend` is the kernel."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, spec: AttentionSpec) -> None:
        super().__init__()
        hidden, width, bias = architecture.hidden, architecture.attention_width, architecture.attention_bias
        self.attend, self.spec, self.head_size = attend, spec, architecture.head_size
        queries_per_key = architecture.heads // architecture.num_kv_heads
        self.qkv = QueryKeyValue(hidden, width + 2 * width // queries_per_key, bias)
        self.qkv.parts = (queries_per_key, 1, 1)
        self.relative = RelativePositions(architecture, site / "relative", spec.is_causal) if spec.is_relative else None
        products = 1 + (architecture.content_terms if spec.is_relative else 0)
        self.softmax_scale = (products * self.head_size) ** -0.5 if architecture.scale_attention else 1.0
        self.weight_dropout = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.output = Linear(width, hidden, bias)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, context: AttentionContext, source: Tensor | None = None) -> Tensor:
        """Queries come from `hidden`. Keys and values come from `source` if it is given, and else from `hidden`."""
        query, key, value, relative = self._project(hidden, context, source)
        query, key = context.apply_rope(query, key)
        key, value = (_for_each_query_head(part, query) for part in (key, value))
        seeds = self.weight_dropout.seeds(context.dropout_seeds)
        attended = self.attend(query, key, value, context.varlen, seeds, self.softmax_scale, relative)
        return self.dropout(self.output(attended.flatten(1)), context.dropout_seeds)

    def _project(
        self, hidden: Tensor, context: AttentionContext, source: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, RelativeTerms | None]:
        def by_head(part: Tensor) -> Tensor:
            return part.unflatten(-1, (-1, self.head_size))

        relative = self.relative
        buckets = relative.embeddings(context.step_seed) if relative and relative.embeddings else None
        shared = buckets if relative and relative.shares_projections else None
        query, key, value, *of_buckets = map(by_head, self.qkv(hidden, context, source, shared))
        if not relative:
            return query, key, value, None

        def table(term: str, index: int, projection: nn.Module | None) -> Tensor | None:
            if term not in relative.terms:
                return None
            return by_head(projection(buckets)) if projection else _for_each_query_head(of_buckets[index], query)

        terms = RelativeTerms(
            context.query_positions.gather(),
            context.key_positions.gather(),
            relative.buckets,
            bias=relative.head_bias() if relative.head_bias else None,
            keys=table("c2p", 1, relative.key),
            queries=table("p2c", 0, relative.query),
        )
        return query, key, value, terms


def _for_each_query_head(part: Tensor, query: Tensor) -> Tensor:
    """In grouped-query attention, repeats each key or value head for the query heads that share it."""
    return part.repeat_interleave(query.shape[1] // part.shape[1], 1) if part.shape[1] < query.shape[1] else part


class MLP(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__()
        hidden, bias = architecture.hidden, architecture.mlp_bias
        self.activation, self.is_gated = architecture.activation, architecture.gated_mlp
        parts = (1, 1) if self.is_gated else (1,)
        self.up = Linear(hidden, len(parts) * architecture.mlp, bias)
        self.up.parts = parts
        self.output = Linear(architecture.mlp, hidden, bias)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        wide = self.up(hidden)
        if self.is_gated:
            wide, gate = wide.chunk(2, -1)
            wide = activate(wide, self.activation) * gate
        else:
            wide = activate(wide, self.activation)
        return self.dropout(self.output(wide), context.dropout_seeds)


class TransformerBlock(nn.Module):
    """Attention, then the MLP, each with a norm and a residual connection. `encoder_layer` is None in a decoder."""

    def __init__(
        self, architecture: Architecture, site: DropoutSite, attend: Attend, encoder_layer: int | None = None
    ) -> None:
        super().__init__()
        self.pre_norm = architecture.pre_norm
        self.attention_norm = build_norm(architecture, present=encoder_layer != 0 or architecture.first_attention_norm)
        self.attention = Attention(architecture, site / "attention", attend, architecture.attention_spec(encoder_layer))
        self.mlp_norm = build_norm(architecture)
        self.mlp = MLP(architecture, site / "mlp")
        self.select = Select()

    def forward(self, hidden: Tensor, context: AttentionContext, source: Tensor | None = None) -> Tensor:
        if self.pre_norm and source is not None:
            source = self.attention_norm(source)
        residual = hidden if context.query_indices is None else self.select(hidden, context.query_indices)
        hidden = self.sublayer(self.attention, self.attention_norm, residual, hidden, context, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, hidden, context)

    def sublayer(self, module: nn.Module, norm: nn.Module, residual: Tensor, hidden: Tensor, *args: object) -> Tensor:
        if self.pre_norm:
            return residual + module(norm(hidden), *args)
        return norm(residual + module(hidden, *args))
