"""The kinds of layer. Each takes the state one layer on, so the model and the pipeline needn't tell them apart.

A decoder layer of the user's own. Every rank of a tensor group holds all of it, and gives it every token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.attention import Attention, AttentionContext, AttentionContexts, Block
from megabpdec.model.layers import Dropout, DropoutSite, Embedding, Select, name_hash, norm, pick
from megabpdec.utils.plugins import blamed_on
from megabpdec_kernels.attention import Attend


class State(NamedTuple):
    """What passes from layer to layer. The last leaves the targets' rows in both: the decoder's, then the encoder's."""

    hidden: Tensor
    targets: Tensor | None = None  # the encoder's output at them once it is known, or a decoder's own stream


class Layer(nn.Module):
    recomputes = False

    def advance(self, state: State, views: AttentionContexts) -> State:
        raise NotImplementedError

    def run(self, *inputs: Any) -> Tensor:
        if self.recomputes and self.training:
            return checkpoint(self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self(*inputs)


class TransformerLayer(Block, Layer):
    """A layer of the encoder or of BPDec's decoder. `level` picks its key limits, and None the targets alone."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, level: int | None) -> None:
        super().__init__(architecture, site, attend)
        self.level = level

    def advance(self, state: State, views: AttentionContexts) -> State:
        view = views.targets() if self.level is None else views.tokens(self.level)
        return state._replace(hidden=self.run(state.hidden, view))


class EMDLayer(Block, Layer):
    """DeBERTa's decoder, which is the encoder's last layer: the targets ask it several times, with their positions."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend) -> None:
        super().__init__(architecture, site, attend)
        self.passes = architecture.decoder_layers
        self.decoder_positions = Embedding(architecture.max_positions, architecture.hidden)

    def advance(self, state: State, views: AttentionContexts) -> State:
        batch, view, source = views.batch, views.targets(), state.hidden
        positions = batch.positions.index_select(0, batch.target_rows)
        decoded, asking = self.select(source, batch.target_rows) + self.decoder_positions(positions), view
        for _ in range(self.passes):
            asking = asking._replace(rows=None, dropout_keys=redrawn(asking.dropout_keys))
            decoded = self.run(decoded, asking, source)
        is_output_read = not self.training or batch.hands_over or batch.pair_labels is not None
        return State(decoded, self.run(source, view) if is_output_read else decoded)


class CrossAttentionLayer(Block, Layer):
    """A layer of an encoder-decoder's decoder."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, is_last: bool) -> None:
        super().__init__(architecture, site, attend)
        self.is_last = is_last
        self.cross_attention_norm = norm(architecture)
        self.cross_attention = Attention(architecture, site / "cross_attention", attend)

    def forward(self, hidden: Tensor, back: AttentionContext, across: AttentionContext, source: Tensor) -> Tensor:  # type: ignore[override]
        hidden = self.sublayer(self.attention, self.attention_norm, hidden, back)
        hidden = self.sublayer(self.cross_attention, self.cross_attention_norm, hidden, across, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, back)

    def advance(self, state: State, views: AttentionContexts) -> State:
        written = self.run(state.targets, *views.written, state.hidden)
        return State(written if self.is_last else state.hidden, written)


def redrawn(dropout_keys: Tensor) -> Tensor:
    """Other keys, for a site that is passed again. A product of odd numbers is odd, as keys must be."""
    return torch.mul(dropout_keys, 0x2545F491)


USE_OUR_DROPOUT = "Call the `dropout` of its second argument, which is the same on any layout and after a resume"


class LayerTools:
    """What such a layer is given beside its input. A micro-batch's sequences lie back to back, each reordered."""

    def __init__(self, layer: "OwnLayer", view: AttentionContext, positions: Tensor) -> None:
        self.positions = positions
        self._layer, self._view, self._dropout_keys = layer, view, view.dropout_keys

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Within each sequence, as far as this layer may see. All are [tokens, heads, head size]."""
        view = self._view
        key, value = pick(key, view.key_rows), pick(value, view.key_rows)
        if view.rotations:
            query, key = view.rotations[0].apply(query), view.rotations[1].apply(key)
        return self._layer.attend(query, key, value, view.packing, self._layer.in_weights.noise(self._next_keys()))

    def dropout(self, values: Tensor) -> Tensor:
        """At `model.dropout`, and the same on any layout. `values` is [tokens, hidden]."""
        return self._layer.in_rows(values, self._next_keys())

    def _next_keys(self) -> Tensor:
        self._dropout_keys = redrawn(self._dropout_keys)
        return self._dropout_keys


class OwnLayer(Layer):
    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, level: int) -> None:
        super().__init__()
        self.attend, self.level, self.is_last = attend, level, level == architecture.decoder_layers
        self.own = build_own(architecture, site.name, site.seed)
        self.in_weights = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.in_rows = Dropout(site / "rows", architecture.hidden)
        self.select = Select()

    def forward(self, hidden: Tensor, view: AttentionContext, positions: Tensor) -> Tensor:
        return self.own(hidden, LayerTools(self, view, positions))

    def advance(self, state: State, views: AttentionContexts) -> State:
        random_state = torch.get_rng_state if state.hidden.is_cpu else torch.cuda.get_rng_state
        before, hidden = random_state(), self.run(state.hidden, views.tokens(self.level), views.batch.positions)
        if not torch.equal(random_state(), before):
            raise UserError(f"{type(self.own).__name__} draws from PyTorch's generator. {USE_OUR_DROPOUT}.")
        if not torch.is_tensor(hidden) or hidden.shape != state.hidden.shape:
            raise UserError(f"{type(self.own).__name__} must return one tensor, of its input's shape.")
        return state._replace(hidden=self.select(hidden, views.batch.target_rows) if self.is_last else hidden)


def build_own(architecture: Architecture, name: str, seed: int) -> nn.Module:
    """With the weights that its own constructor draws, from a seed that depends on the layer's name."""
    build: Callable[..., nn.Module] | None = architecture.own_decoder
    if build is None:
        raise UserError("This decoder is code of your own, which a checkpoint can't run. Pass its class as `decoder`.")
    title = f"{build.__module__}:{getattr(build, '__name__', build)}"
    with blamed_on(title), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(name_hash(f"{seed}/{name}"))
        layer = build(architecture.hidden, architecture.heads)
    if fault := _fault(layer):
        raise UserError(f"{title} can't be a decoder layer: {fault}.")
    return layer


def _fault(layer: object) -> str | None:
    """Each of these would quietly make a run depend on its layout or on its restarts."""
    if not isinstance(layer, nn.Module):
        return "it is not a torch.nn.Module"
    parameters = dict(layer.named_parameters())
    if unsaved := [name for name in layer.state_dict() if name not in parameters]:
        return f"{unsaved[0]} is a buffer or a tied weight, which checkpoints don't hold. Use persistent=False"
    if frozen := [name for name, parameter in parameters.items() if not parameter.requires_grad]:
        return f"{frozen[0]} is frozen. Make it a buffer with persistent=False"
    if any(isinstance(module, nn.modules.dropout._DropoutNd) and module.p for module in layer.modules()):
        return f"nn.Dropout draws from PyTorch's generator. {USE_OUR_DROPOUT}"
    if mixers := [module for module in layer.modules() if isinstance(module, nn.MultiheadAttention | nn.RNNBase)]:
        return f"{type(mixers[0]).__name__} would see other sequences and hidden tokens. Call `attend` instead"
    return None
