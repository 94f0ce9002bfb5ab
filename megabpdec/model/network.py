"""The whole model: embeddings, encoder, decoder and head."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megabpdec.model.architecture import Architecture
from megabpdec.model.block import Block, Queries
from megabpdec.model.ends import Embeddings, Head, Sums
from megabpdec.model.parts import Rotation, Select, Site, norm
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Attend, Packing
from megabpdec_kernels.fusion import COMPILE_SETTINGS

WORDS = "embeddings.words.weight"
TIED = {"head.vocabulary.weight": WORDS}


class State(NamedTuple):
    """What passes from layer to layer."""

    hidden: Tensor
    encoded: Tensor | None = None  # the encoder's output at the targets, once it is known


class EncoderEnd(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.feeds_decoder = architecture.decoder_layers > 0
        self.norm = norm(architecture, present=architecture.norm_first)
        self.select = Select()

    def forward(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        hidden = self.norm(hidden)
        encoded = self.select(hidden, batch.target_rows)
        return hidden if self.feeds_decoder else encoded, encoded


class Model(nn.Module):
    """Built without memory or values: whoever shards it gives it both."""

    def __init__(
        self, architecture: Architecture, attend: Attend, dropout: float = 0, seed: int = 0, recompute: bool = False
    ) -> None:
        super().__init__()
        self.architecture, self.recompute, self.is_fused = architecture, recompute, False

        def block(name: str) -> Block:
            return Block(architecture, Site(name, dropout, seed), attend, is_first=name == "encoder.0")

        def blocks(stack: str, count: int) -> nn.ModuleDict:
            return nn.ModuleDict({str(index): block(f"{stack}.{index}") for index in range(count)})

        with torch.device("meta"):
            self.embeddings: Embeddings | None = Embeddings(architecture, Site("embeddings", dropout, seed))
            self.encoder = blocks("encoder", architecture.layers)
            self.encoder_end: EncoderEnd | None = EncoderEnd(architecture)
            self.decoder = blocks("decoder", architecture.decoder_layers)
            self.head: Head | None = Head(architecture)
        self.head.vocabulary.weight = self.embeddings.words.weight

    def forward(self, batch: Batch, state: State | None = None) -> State | Sums:
        """Run the layers that this model holds: a pipeline stage starts from a state, or ends in one."""
        if self.is_fused:  # the number of sequences is the one size that varies
            for offsets in (batch.offsets, batch.target_offsets):
                torch._dynamo.mark_dynamic(offsets, 0)
        hidden, encoded = state or State(self.embeddings(batch))  # type: ignore[misc]
        rotation = (
            Rotation.at(batch.positions, self.architecture, hidden.dtype) if self.architecture.is_modern else None
        )
        for block in self.encoder.values():
            hidden = self._run(block, hidden, _all_tokens(batch, 0, rotation))
        if self.encoder_end:
            hidden, encoded = self.encoder_end(hidden, batch)
        for index, block in self.decoder.items():
            level = 1 + int(index)
            is_last = level == self.architecture.decoder_layers  # no loss depends on its other rows
            hidden = self._run(
                block, hidden, _targets(batch, rotation) if is_last else _all_tokens(batch, level, rotation)
            )
        return self.head(encoded, hidden, batch) if self.head else State(hidden, encoded)

    def _run(self, block: nn.Module, hidden: Tensor, queries: Queries) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(block, hidden, queries, use_reentrant=False, preserve_rng_state=False)
        return block(hidden, queries)

    def fuse(self) -> None:
        """Compile each block, and the passes over the logits. Blocks of one kind share their compiled code."""
        self.is_fused = True
        for block in (*self.encoder.values(), *self.decoder.values()):
            block.compile(**COMPILE_SETTINGS)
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
            self.head = None

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters under the names that checkpoints use."""
        return ((TIED.get(name, name), parameter) for name, parameter in self.named_parameters())


def _all_tokens(batch: Batch, level: int, rotation: Rotation | None) -> Queries:
    packing = Packing(batch.offsets, batch.offsets, batch.limits[level], batch.max_length, batch.max_length)
    return Queries(None, packing, batch.dropout_keys, rotation)


def _targets(batch: Batch, rotation: Rotation | None) -> Queries:
    packing = Packing(batch.target_offsets, batch.offsets, batch.target_limits, batch.max_length, batch.max_length)
    return Queries(batch.target_rows, packing, batch.dropout_keys.index_select(0, batch.target_rows), rotation)
