"""A decoder layer of the user's own. Every rank of a tensor group holds all of it, and gives it every token."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Layer, State, redrawn
from megabpdec.model.parts import Dropout, Select, Site, pick
from megabpdec.model.seeds import name_hash
from megabpdec.model.views import View, Views
from megabpdec.own_code import blamed_on
from megabpdec_kernels.attention import Attend

USE_OUR_DROPOUT = "Call the `dropout` of its second argument, which is the same on any layout and after a resume"


class LayerTools:
    """What such a layer is given beside its input. A micro-batch's sequences lie back to back, each reordered."""

    def __init__(self, layer: "OwnLayer", view: View, positions: Tensor) -> None:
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
    def __init__(self, architecture: Architecture, site: Site, attend: Attend, level: int) -> None:
        super().__init__()
        self.attend, self.level, self.is_last = attend, level, level == architecture.decoder_layers
        self.own = build_own(architecture, site.name, site.seed)
        self.in_weights = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.in_rows = Dropout(site / "rows", architecture.hidden)
        self.select = Select()

    def forward(self, hidden: Tensor, view: View, positions: Tensor) -> Tensor:
        return self.own(hidden, LayerTools(self, view, positions))

    def advance(self, state: State, views: Views) -> State:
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
