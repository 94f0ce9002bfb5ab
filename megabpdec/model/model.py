"""The whole model (embeddings, encoder, decoder, heads), and `Task`, the interface through which it is trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.attention import AttentionContexts, TransformerBlock
from megabpdec.model.decoders import Activations, EncoderEnd, Extent, Layer, decoder_of
from megabpdec.model.heads import LMHead, PairHead, Sums
from megabpdec.model.layers import Dropout, DropoutSite, Embedding, Linear, build_norm
from megabpdec.model.relative import RelativePositions
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.cross_entropy import SoftTargets
from megabpdec_kernels.fusion import compile_settings, fuse

WORD_EMBEDDINGS = "embeddings.words.weight"
OUTPUT_MATRIX = "head.vocabulary.weight"  # checkpoints have it only if it isn't tied to the word embeddings
EMBEDDING_TABLES = (WORD_EMBEDDINGS, "embeddings.positions.weight", "embeddings.types.weight")


class Sent(NamedTuple):
    """The result of a pipeline stage other than the last."""

    activations: tuple[Tensor, ...]  # the next stage's inputs, in the model's precision
    sums: Sums  # those that this stage already knows


class Task(nn.Module, ABC):
    """What the engine trains. It owns its networks, on the meta device until loaded, and returns named loss sums."""

    architecture: Architecture
    full_shapes: dict[str, torch.Size]  # of every stage's weights, before sharding
    layers_using: dict[str, list[str]]  # for each weight, in order. A tied or shared weight has several

    @abstractmethod
    def keep_layers(self, names: Collection[str]) -> None:
        """Drops all but these consecutive layers, which are named like `embeddings`, `encoder.3` or `head`."""

    @abstractmethod
    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This stage's parameters, under the names that checkpoints use."""

    @abstractmethod
    def input_shapes(self, batch: Batch, sequence_shards: int) -> list[tuple[int, ...]]:
        """The shapes of what this stage receives, if sequence parallelism splits the tokens among so many ranks."""

    @abstractmethod
    def forward(self, batch: Batch, received: Sequence[Tensor] = ()) -> Sums | Sent:
        """The last stage returns the sums. `batch.counts` has their denominators."""


class Embeddings(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__()
        width = architecture.embedding_width
        self.position_offset, self.last_type = architecture.position_offset, architecture.token_types - 1
        self.words = Embedding(architecture.vocab_size, width)
        num_positions = architecture.position_offset + architecture.max_positions
        self.positions = Embedding(num_positions, width) if architecture.has_position_table else None
        self.types = Embedding(architecture.token_types, width) if architecture.token_types else None
        self.norm = build_norm(architecture, present=architecture.embedding_norm, width=width)
        self.dropout = Dropout(site, width)
        is_factorised = architecture.embedding_size > 0
        self.projection = Linear(width, architecture.hidden, architecture.mlp_bias) if is_factorised else nn.Identity()

    def forward(
        self, ids: Tensor, positions: Tensor, token_types: Tensor, dropout_seeds: Tensor, added: Sequence[Tensor] = ()
    ) -> Tensor:
        return self.projection(self.combine([*self.look_up(ids, positions, token_types), *added], dropout_seeds))

    def look_up(self, ids: Tensor, positions: Tensor, token_types: Tensor) -> list[Tensor]:
        parts = [self.words(ids)]
        if self.types is not None:  # RoBERTa has one type for both segments of a pair
            parts.append(self.types(token_types.clamp(max=self.last_type)))
        if self.positions is not None:
            parts.append(self.positions(positions + self.position_offset))
        return parts

    def combine(self, parts: list[Tensor], dropout_seeds: Tensor) -> Tensor:
        return self.dropout(self.norm(sum(parts[1:], parts[0])), dropout_seeds)


class Model(Task):
    """The pretraining task. `attend` is the attention kernel, and `recompute` turns on activation checkpointing."""

    def __init__(
        self, architecture: Architecture, attend: Attend, dropout: float = 0, seed: int = 0, recompute: bool = False
    ) -> None:
        super().__init__()
        self.architecture, self.decoder_spec = architecture, decoder_of(architecture)
        self.is_compiled = False
        # Only on the stage with the head. It is not a submodule, so that ZeRO and checkpoints leave it alone.
        self.teacher: Callable[[Batch], SoftTargets] | None = None
        self._receives: dict[str, Extent] = {}
        self._sends: dict[str, Extent] = {}
        self._stored_as: dict[str, str] = {}  # for parameters that checkpoints know by another name

        def build_stack(name: str, count: int, build: Callable[[int, DropoutSite, Attend], Layer]) -> nn.ModuleDict:
            layers = [build(index, DropoutSite(f"{name}.{index}", dropout, seed), attend) for index in range(count)]
            for layer in layers:
                layer.recomputes = recompute
            return nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)})

        with torch.device("meta"):
            self.embeddings: Embeddings | None = Embeddings(architecture, DropoutSite("embeddings", dropout, seed))
            self.encoder = build_stack("encoder", architecture.layers, self.decoder_spec.build_encoder_layer)
            self.encoder_end: EncoderEnd | None = EncoderEnd(architecture)
            self.decoder = build_stack("decoder", self.decoder_spec.num_blocks, self.decoder_spec.build_layer)
            self._build_heads(attend, dropout, seed, recompute)
        self._share_weights()

        # A weight that several modules use goes by its name in the first of them.
        first_names = {parameter: self._stored_as.get(name, name) for name, parameter in self.named_parameters()}
        self._weight_names = {name: first_names[each] for name, each in self.named_parameters(remove_duplicate=False)}
        self.full_shapes = {name: parameter.shape for name, parameter in self.named_weights()}
        self.layers_using = {name: [] for name in self.full_shapes}
        for name, weight_name in self._weight_names.items():
            self.layers_using[weight_name].append(self._layer_of(name))

    def _build_heads(self, attend: Attend, dropout: float, seed: int, recompute: bool) -> None:
        architecture = self.architecture
        assert self.embeddings and not architecture.generator, "`build_model` builds a discriminator"
        self.head: LMHead | None = LMHead(architecture, follows_decoder=self.decoder_spec.num_blocks > 0)
        self.pair = PairHead(architecture) if architecture.has_pair_head else None
        for head in self.head.heads if architecture.tie_embeddings else ():
            head.vocabulary.weight = self.embeddings.words.weight

    def _share_weights(self) -> None:
        """Modules that share weights have the same parameters, but each keeps its own dropout and window."""
        shared: dict[tuple[object, str], nn.Parameter] = {}

        def share(owner: nn.Module, group: object) -> None:
            for name, parameter in list(owner.named_parameters()):
                module, _, attribute = name.rpartition(".")
                setattr(owner.get_submodule(module), attribute, shared.setdefault((group, name), parameter))

        for stack in (self.encoder, self.decoder):
            for relative in stack.modules():
                if isinstance(relative, RelativePositions):
                    for tables in filter(None, (relative.head_bias, relative.embeddings)):
                        share(tables, stack)
        for index, layer in enumerate(self.encoder.values()):
            share(layer, self.architecture.weight_set(index))

    def _layer_of(self, parameter_name: str) -> str:
        stack, index, *_ = parameter_name.split(".")
        layer = f"{stack}.{index}" if index.isdigit() else stack
        return {"encoder_end": f"encoder.{self.architecture.layers - 1}", "pair": "head"}.get(layer, layer)

    def forward(self, batch: Batch, received: Sequence[Tensor] = ()) -> Sums | Sent:
        soft = None
        if self.head and batch.for_teacher:  # first, so that its temporaries are freed before activations are saved
            assert self.teacher
            soft = self.teacher(batch.for_teacher)
        activations = self.run_layers(batch, received)
        if not self.head:
            return Sent(tuple(activations[name] for name in self._sends), {})
        sums = self.head(activations.get("encoded"), activations["decoded"], batch, soft)
        return self.pair(activations["encoded"], batch, sums) if self.pair else sums

    def run_layers(self, batch: Batch, received: Sequence[Tensor] = ()) -> Activations:
        """Runs all of this stage's layers but the heads."""
        if self.is_compiled:  # the number of sequences is the only size that varies between micro-batches
            for lengths in filter(torch.is_tensor, (batch.cu_seqlens, batch.key_cu_seqlens, batch.target_cu_seqlens)):
                torch._dynamo.mark_dynamic(lengths, 0)
        activations = self._embed(batch) if self.embeddings else dict(zip(self._receives, received, strict=True))
        contexts = AttentionContexts(batch, self.architecture.head_size, next(iter(activations.values())).dtype)
        for layer in cast(Iterable[Layer], self.encoder.values()):
            activations = layer.advance(activations, contexts)
        if self.encoder_end:
            activations = self.decoder_spec.end_encoder(self.encoder_end, activations, batch)
        for layer in cast(Iterable[Layer], self.decoder.values()):
            activations = layer.advance(activations, contexts)
        return activations

    def _embed(self, batch: Batch) -> Activations:
        assert self.embeddings
        return self.decoder_spec.embed(self.embeddings, batch)

    def keep_layers(self, names: Collection[str]) -> None:
        order = [*self.decoder_spec.passes_by_layer(), "head"]
        kept = [index for index, name in enumerate(order) if name in names]
        for stack_name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            for index in list(stack):
                if f"{stack_name}.{index}" not in names:
                    del stack[index]
        if "embeddings" not in names:
            self.embeddings = None
            self._receives = self.decoder_spec.stage_inputs(order[kept[0]].partition(".")[0])
        if f"encoder.{self.architecture.layers - 1}" not in names:
            self.encoder_end = None
        if "head" not in names:
            self.head = self.pair = None
            self._sends = self.decoder_spec.stage_inputs(order[kept[-1] + 1].partition(".")[0])

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((self._weight_names[name], parameter) for name, parameter in self.named_parameters())

    def input_shapes(self, batch: Batch, sequence_shards: int) -> list[tuple[int, ...]]:
        lengths = {"tokens": len(batch.input_ids), "targets": len(batch.labels)}
        return [(lengths[extent] // sequence_shards, self.architecture.hidden) for extent in self._receives.values()]

    def apply_compile(self) -> None:
        """Applies torch.compile to each block, the embeddings' norm and the loss. Blocks of one class share code."""
        self.is_compiled = True
        # A block has up to five variants, each in training and in validation. Exceeding this limit is an error.
        torch._dynamo.config.recompile_limit = max(16, torch._dynamo.config.recompile_limit)
        for layer in (*self.encoder.values(), *self.decoder.values()):
            if isinstance(layer, TransformerBlock):
                layer.compile(**compile_settings())
        if self.embeddings:  # not the look-ups: compiled, their gradients would be added with atomics
            vars(self.embeddings)["combine"] = fuse(self.embeddings.combine)
        for head in self.head.heads if self.head else ():
            head.vocabulary.is_fused = True

    def assign(self, weights: dict[str, nn.Parameter]) -> None:
        """Gives the model the weights that it needs from `weights`, without copying or sharding them."""
        self.load_state_dict({name: weights[self._weight_names[name]] for name in self.state_dict()}, assign=True)
