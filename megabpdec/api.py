"""A checkpoint as a PyTorch module, for studying a run from Python. docs/extending.md describes it."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.distributed.context import DistContext
from megabpdec.model.init import shapes
from megabpdec.model.model import Model
from megabpdec.objectives.batch import NO_LABEL, Batch, Capacity
from megabpdec.objectives.builder import BatchBuilder
from megabpdec.objectives.custom import Example, add_example, length_of
from megabpdec_kernels.attention.torch_attention import torch_attention


class TrainedModel(nn.Module):
    """Without dropout, in fp32 on the CPU until it is moved."""

    def __init__(self, checkpoint: Checkpoint, decoder: Callable[..., nn.Module] | None = None) -> None:
        super().__init__()
        config, architecture = checkpoint.record.config, replace(checkpoint.record.architecture, own_decoder=decoder)
        self.tokenizer, self._longest = checkpoint.tokenizer(), architecture.max_positions
        self._is_written = architecture.decoder_kind == "cross"
        self._drafter = BatchBuilder(config.updated("data", seq_len=self._longest), self.tokenizer)
        self._whole = (
            None if architecture.decoder_kind == "own" and not decoder else Model(architecture, torch_attention)
        )
        self._alone = Model(architecture.encoder_only(), torch_attention)
        wanted = shapes((self._whole or self._alone).architecture)
        if self._whole and wanted.keys() != checkpoint.record.writers.keys():
            raise ValueError(f"The weights of {decoder} aren't named as those in {checkpoint.path}")
        weights = {name: nn.Parameter(checkpoint.read(name)) for name in wanted}
        for network in filter(None, (self._whole, self._alone)):
            network.assign(weights)
        self.eval()

    @property
    def encoder(self) -> list[nn.Module]:
        return list((self._whole or self._alone).encoder.values())

    @property
    def decoder(self) -> list[nn.Module]:
        return list(self._with_decoder().decoder.values())

    def encode(self, text: Example | ArrayLike) -> Tensor:
        """The encoder's output for each input: [inputs, hidden]. Plain ids all see one another."""
        if not isinstance(text, Example):
            text = Example(text, [0] if self._is_written else np.full(np.shape(text), NO_LABEL))
        batch = self._batch(text)
        every_row = batch.positions[: batch.counts["inputs"]].argsort()
        return self._alone.advance(replace(batch, target_rows=every_row, target_ids=None)).hidden

    def logits(self, example: Example, from_decoder: bool = True) -> Tensor:
        """For each label but -100, in written order: [labels, vocabulary]."""
        network, batch = self._with_decoder() if from_decoder else self._alone, self._batch(example)
        if self._is_written and not from_decoder:
            raise ValueError("An encoder-decoder predicts only from its decoder")
        assert network.head
        decoded = network.head.decoder_norm(network.advance(batch).hidden)[: batch.counts["targets"]]
        order = batch.positions[batch.target_rows[: len(decoded)]].argsort(stable=True)
        return network.head.logits(decoded if self._is_written else decoded[order])

    def _with_decoder(self) -> Model:
        if not self._whole:
            raise ValueError("This run's decoder is code of your own. Pass its class: load(path, decoder=YourLayer)")
        return self._whole

    def _batch(self, example: Example) -> Batch:
        if length_of(example) > self._longest:
            raise ValueError(f"This model reads at most {self._longest} tokens")
        draft = self._drafter.start(rows=0)
        add_example(draft, self._drafter.context, example, 0, 0, self._is_written)
        return self._drafter.finish(draft, Capacity()).to(next(self.parameters()).device)


def load(
    path: str | PathLike[str], step: int | None = None, decoder: Callable[..., nn.Module] | None = None
) -> TrainedModel:
    """A run's last checkpoint, or its `step`. No code is run but `decoder`: the class of a decoder of your own."""
    return TrainedModel(open_checkpoint(Path(path), step, DistContext()), decoder)
