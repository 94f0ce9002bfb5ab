"""The whole model: embeddings, encoder, decoder and heads."""

from collections.abc import Collection, Iterator

import torch
from torch import nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.attention import AttentionContexts, Block
from megabpdec.model.decoders import CrossAttentionLayer, EMDLayer, Layer, OwnLayer, State, TransformerLayer
from megabpdec.model.heads import Embeddings, LMHead, PairHead, Sums
from megabpdec.model.layers import DropoutSite, Select, norm
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.fusion import compile_settings, fuse

WORDS = "embeddings.words.weight"
TIED = {"head.vocabulary.weight": WORDS}


class EncoderEnd(Layer):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.norm = norm(architecture, present=architecture.norm_first)
        self.select = Select()

    def advance(self, state: State, views: AttentionContexts) -> State:
        hidden, kind = self.norm(state.hidden), self.architecture.decoder_kind
        if kind == "cross":
            return State(hidden, state.targets)
        if kind == "emd":  # the last layer has decoded already
            return State(hidden, self.norm(state.targets))
        encoded = self.select(hidden, views.batch.target_rows)
        return State(hidden if self.architecture.decoder_layers else encoded, encoded)


class Model(nn.Module):
    """Built without memory or values: whoever shards it gives it both."""

    def __init__(
        self, architecture: Architecture, attend: Attend, dropout: float = 0, seed: int = 0, recompute: bool = False
    ) -> None:
        super().__init__()
        self.architecture, self.is_fused = architecture, False

        def stack(name: str, count: int) -> nn.ModuleDict:
            sites = [DropoutSite(f"{name}.{index}", dropout, seed) for index in range(count)]
            layers = [_layer(architecture, site, attend, index, count) for index, site in enumerate(sites)]
            for layer in layers:
                layer.recomputes = recompute
            return nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)})

        with torch.device("meta"):
            self.embeddings: Embeddings | None = Embeddings(architecture, DropoutSite("embeddings", dropout, seed))
            self.encoder = stack("encoder", architecture.layers)
            self.encoder_end: EncoderEnd | None = EncoderEnd(architecture)
            self.decoder = stack("decoder", architecture.decoder_blocks)
            self.head: LMHead | None = LMHead(architecture)
            self.pair = PairHead(architecture) if architecture.has_pair_head else None
        self.head.vocabulary.weight = self.embeddings.words.weight

    def forward(self, batch: Batch, state: State | None = None) -> State | Sums:
        """Run the layers that this model holds: a pipeline stage starts from a state, or ends in one."""
        decoded, encoded = state = self.advance(batch, state)
        if not self.head:
            return state
        sums = self.head(encoded, decoded, batch)
        return self.pair(encoded, batch, sums) if self.pair else sums

    def advance(self, batch: Batch, state: State | None = None) -> State:
        """Through all but the heads."""
        if self.is_fused:  # the number of sequences is the one size that varies
            for offsets in filter(torch.is_tensor, (batch.offsets, batch.key_offsets, batch.target_offsets)):
                torch._dynamo.mark_dynamic(offsets, 0)
        state = state or self._embedded(batch)
        views = AttentionContexts(batch, self.architecture, state.hidden.dtype)
        for layer in (*self.encoder.values(), self.encoder_end, *self.decoder.values()):
            if isinstance(layer, Layer):
                state = layer.advance(state, views)
        return state

    def _embedded(self, batch: Batch) -> State:
        assert self.embeddings
        hidden = self.embeddings(batch.input_ids, batch.positions, batch.token_types, batch.dropout_keys)
        if (ids := batch.target_ids) is None:
            return State(hidden)
        return State(hidden, self.embeddings(ids, batch.target_positions, 0 * ids, batch.target_dropout_keys))

    def state_rows(self, batch: Batch) -> list[int]:
        """The rows in each part of the state that this pipeline stage starts from."""
        tokens, targets = len(batch.input_ids), len(batch.labels)
        if self.encoder and self.architecture.decoder_kind != "cross":
            return [tokens]
        return [tokens if self.encoder or self.decoder else targets, targets]

    def apply_compile(self) -> None:
        """Compile the embeddings' norm, the passes over the logits, and each block. Blocks of a kind share code."""
        self.is_fused = True
        # A block has up to four variants, in training and in validation. Past this limit, one more is an error.
        torch._dynamo.config.recompile_limit = max(16, torch._dynamo.config.recompile_limit)
        for block in (*self.encoder.values(), *self.decoder.values()):
            if isinstance(block, Block):
                block.compile(**compile_settings())
        if self.embeddings:  # not the look-ups, whose compiled gradients would be added with atomics
            vars(self.embeddings)["combine"] = fuse(self.embeddings.combine)
        if self.head:
            self.head.vocabulary.is_fused = True

    def keep_layers(self, names: Collection[str]) -> None:
        """Drop every layer but these, named as `embeddings`, `encoder.3`, `decoder.0` or `head`."""
        for stack_name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            for index in [index for index in stack if f"{stack_name}.{index}" not in names]:
                del stack[index]
        if "embeddings" not in names:
            self.embeddings = None
        if f"encoder.{self.architecture.layers - 1}" not in names:
            self.encoder_end = None
        if "head" not in names:
            self.head = self.pair = None

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters under the names that checkpoints use."""
        return ((TIED.get(name, name), parameter) for name, parameter in self.named_parameters())

    def assign(self, weights: dict[str, nn.Parameter]) -> None:
        """For a model that isn't sharded. It takes those that it needs, without copying them."""
        self.load_state_dict({name: weights[TIED.get(name, name)] for name in self.state_dict()}, assign=True)


def _layer(architecture: Architecture, site: DropoutSite, attend: Attend, index: int, count: int) -> Layer:
    kind, is_last = architecture.decoder_kind, index == count - 1
    if site.name.startswith("encoder"):
        is_decoder = is_last and kind == "emd"
        return EMDLayer(architecture, site, attend) if is_decoder else TransformerLayer(architecture, site, attend, 0)
    if kind == "cross":
        return CrossAttentionLayer(architecture, site, attend, is_last)
    if kind == "own":
        return OwnLayer(architecture, site, attend, 1 + index)
    return TransformerLayer(architecture, site, attend, None if is_last else 1 + index)  # no loss needs its other rows
