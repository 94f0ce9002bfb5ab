"""One transformer block, for the encoder and the decoder of every family."""

from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.parts import Dropout, Linear, Select, Site, activate, norm, pick
from megabpdec.model.views import View
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.linear import linear


class QueryKeyValue(Linear):
    def project(self, hidden: Tensor, part: slice) -> Tensor:
        return linear(hidden, self.weight[part], None if self.bias is None else self.bias[part])

    def forward(self, hidden: Tensor, view: View, source: Tensor | None) -> tuple[Tensor, ...]:  # type: ignore[override]
        if view.rows is None and view.key_rows is None and source is None:
            return super().forward(hidden).chunk(3, -1)
        width = len(self.weight) // 3
        query = self.project(pick(hidden, view.rows), slice(width))
        keys = pick(hidden if source is None else source, view.key_rows)
        return query, *self.project(keys, slice(width, None)).chunk(2, -1)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, site: Site, attend: Attend) -> None:
        super().__init__()
        hidden, bias = architecture.hidden, not architecture.is_modern
        self.attend, self.head_size = attend, architecture.head_size
        self.qkv = QueryKeyValue(hidden, 3 * hidden, bias)
        self.weight_dropout = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.output = Linear(hidden, hidden, bias)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, view: View, source: Tensor | None = None) -> Tensor:
        """Keys and values come from `source`, or else from `hidden` too."""
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in self.qkv(hidden, view, source))
        if view.rotations:
            query, key = view.rotations[0].apply(query), view.rotations[1].apply(key)
        mixed = self.attend(query, key, value, view.packing, self.weight_dropout.noise(view.dropout_keys))
        return self.dropout(self.output(mixed.flatten(1)), view.dropout_keys)


class MLP(nn.Module):
    def __init__(self, architecture: Architecture, site: Site) -> None:
        super().__init__()
        self.architecture = architecture
        hidden, width, is_gated = architecture.hidden, architecture.mlp, architecture.is_modern
        self.up = Linear(hidden, 2 * width if is_gated else width, bias=not is_gated)
        self.output = Linear(width, hidden, bias=not is_gated)
        self.dropout = Dropout(site / "output", hidden)

    def forward(self, hidden: Tensor, view: View) -> Tensor:
        wide = self.up(hidden)
        if self.architecture.is_modern:
            wide, gate = wide.chunk(2, -1)
            wide = activate(wide, self.architecture.activation) * gate
        else:
            wide = activate(wide, self.architecture.activation)
        return self.dropout(self.output(wide), view.dropout_keys)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, site: Site, attend: Attend) -> None:
        super().__init__()
        self.norm_first = architecture.norm_first
        # ModernBERT's embeddings end in a norm, so its first attention has none.
        self.attention_norm = norm(architecture, present=not (site.name == "encoder.0" and architecture.is_modern))
        self.attention = Attention(architecture, site / "attention", attend)
        self.mlp_norm = norm(architecture)
        self.mlp = MLP(architecture, site / "mlp")
        self.select = Select()

    def forward(self, hidden: Tensor, view: View, source: Tensor | None = None) -> Tensor:
        source = self.attention_norm(source) if self.norm_first and source is not None else source
        hidden = self.sublayer(self.attention, self.attention_norm, hidden, view, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, view._replace(rows=None))

    def sublayer(
        self, part: nn.Module, normalise: nn.Module, hidden: Tensor, view: View, *rest: Tensor | None
    ) -> Tensor:
        residual = hidden if view.rows is None else self.select(hidden, view.rows)
        if self.norm_first:
            return residual + part(normalise(hidden), view, *rest)
        return normalise(residual + part(hidden, view, *rest))
