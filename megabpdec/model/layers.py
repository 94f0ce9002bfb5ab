"""The kinds of layer. Each takes the state one layer on, so the model and the pipeline needn't tell them apart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megabpdec.model.architecture import Architecture
from megabpdec.model.block import Attention, Block
from megabpdec.model.parts import Embedding, Site, norm
from megabpdec.model.views import View, Views
from megabpdec_kernels.attention import Attend


class State(NamedTuple):
    """What passes from layer to layer. The last leaves the targets' rows in both: the decoder's, then the encoder's."""

    hidden: Tensor
    targets: Tensor | None = None  # the encoder's output at them once it is known, or a decoder's own stream


class Layer(nn.Module):
    recomputes = False

    def advance(self, state: State, views: Views) -> State:
        raise NotImplementedError

    def run(self, *inputs: Any) -> Tensor:
        if self.recomputes and self.training:
            return checkpoint(self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self(*inputs)


class SelfAttending(Block, Layer):
    """A layer of the encoder or of BPDec's decoder. `level` picks its key limits, and None the targets alone."""

    def __init__(self, architecture: Architecture, site: Site, attend: Attend, level: int | None) -> None:
        super().__init__(architecture, site, attend)
        self.level = level

    def advance(self, state: State, views: Views) -> State:
        view = views.targets() if self.level is None else views.tokens(self.level)
        return state._replace(hidden=self.run(state.hidden, view))


class EnhancedMask(Block, Layer):
    """DeBERTa's decoder, which is the encoder's last layer: the targets ask it several times, with their positions."""

    def __init__(self, architecture: Architecture, site: Site, attend: Attend) -> None:
        super().__init__(architecture, site, attend)
        self.passes = architecture.decoder_layers
        self.decoder_positions = Embedding(architecture.max_positions, architecture.hidden)

    def advance(self, state: State, views: Views) -> State:
        batch, view, source = views.batch, views.targets(), state.hidden
        positions = batch.positions.index_select(0, batch.target_rows)
        decoded, asking = self.select(source, batch.target_rows) + self.decoder_positions(positions), view
        for _ in range(self.passes):
            asking = asking._replace(rows=None, dropout_keys=redrawn(asking.dropout_keys))
            decoded = self.run(decoded, asking, source)
        is_output_read = not self.training or batch.hands_over or batch.pair_labels is not None
        return State(decoded, self.run(source, view) if is_output_read else decoded)


class CrossAttending(Block, Layer):
    """A layer of an encoder-decoder's decoder."""

    def __init__(self, architecture: Architecture, site: Site, attend: Attend, is_last: bool) -> None:
        super().__init__(architecture, site, attend)
        self.is_last = is_last
        self.cross_attention_norm = norm(architecture)
        self.cross_attention = Attention(architecture, site / "cross_attention", attend)

    def forward(self, hidden: Tensor, back: View, across: View, source: Tensor) -> Tensor:  # type: ignore[override]
        hidden = self.sublayer(self.attention, self.attention_norm, hidden, back)
        hidden = self.sublayer(self.cross_attention, self.cross_attention_norm, hidden, across, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, back)

    def advance(self, state: State, views: Views) -> State:
        written = self.run(state.targets, *views.written, state.hidden)
        return State(written if self.is_last else state.hidden, written)


def redrawn(dropout_keys: Tensor) -> Tensor:
    """Other keys, for a site that is passed again. A product of odd numbers is odd, as keys must be."""
    return torch.mul(dropout_keys, 0x2545F491)
