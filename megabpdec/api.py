"""The Python API: `load` opens a checkpoint as a PyTorch module, for studying a run."""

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
from megabpdec.model.decoders import decoder_of
from megabpdec.model.model import Model
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec.objectives.builder import BatchBuilder
from megabpdec.objectives.custom import Example, length_of
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec_kernels.attention.torch_attention import torch_attention


def load(
    path: str | PathLike[str], step: int | None = None, decoder: Callable[..., nn.Module] | None = None
) -> "TrainedModel":
    """Opens a run's last checkpoint, or that of `step`. For a custom decoder, pass its layers' class as `decoder`."""
    return TrainedModel(open_checkpoint(Path(path), step, DistContext()), decoder)


class TrainedModel(nn.Module):
    """A checkpoint's model, without dropout. It is in fp32 on the CPU until it is moved."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Callable[..., nn.Module] | None = None,
        weights: dict[str, Tensor] | None = None,  # to use instead of the checkpoint's, such as an average
    ) -> None:
        super().__init__()
        metadata = checkpoint.metadata
        config, architecture = metadata.config, replace(metadata.architecture, custom_decoder=decoder)
        self.tokenizer, self._max_positions = checkpoint.tokenizer, architecture.max_positions
        data = config.data.model_copy(update={"seq_len": architecture.max_positions})
        spec = ObjectiveSpec(config.objective, data, config.decoder, bool(architecture.window))
        self._builder, self._is_seq2seq = BatchBuilder(spec, self.tokenizer, config.run.seed), spec.is_seq2seq

        lacks_decoder_code = decoder_of(architecture).is_custom and not decoder
        self._full_model = None if lacks_decoder_code else Model(architecture, torch_attention)
        self._heads = architecture.lm_heads
        self._encoder_model = Model(replace(architecture.encoder_only(), lm_heads=self._heads), torch_attention)
        names = (self._full_model or self._encoder_model).full_shapes.keys()
        if self._full_model and names != metadata.writers.keys():
            raise ValueError(f"The weights of {decoder} don't have the same names as those in {checkpoint.path}")
        given = weights or {}
        parameters = {name: nn.Parameter(given[name] if name in given else checkpoint.read(name)) for name in names}
        self._encoder_model.assign(parameters)
        if self._full_model:
            self._full_model.assign(parameters)
        self.eval()

    @property
    def encoder(self) -> list[nn.Module]:
        return list((self._full_model or self._encoder_model).encoder.values())

    @property
    def decoder(self) -> list[nn.Module]:
        return list(self._require_full_model().decoder.values())

    def encode(self, text: Example | ArrayLike) -> Tensor:
        """The encoder's output for each input: [inputs, hidden]. Given plain ids, every token sees every other."""
        if not isinstance(text, Example):
            text = Example(text, [0] if self._is_seq2seq else np.full(np.shape(text), NO_LABEL))
        batch = self._batch(text)
        in_written_order = batch.positions[: batch.counts["inputs"]].argsort()
        return self._encoder_model.run_layers(replace(batch, target_indices=in_written_order))["encoded"]

    def logits(self, example: Example, from_decoder: bool = True, head: str | None = None) -> Tensor:
        """The logits for each label that isn't -100, in written order: [labels, vocabulary].

        `head` names one of a mixture's LM heads. The default is the exported one.
        """
        if head not in (None, *self._heads):
            raise ValueError(f"This model has no LM head named {head}. It has {', '.join(self._heads) or 'just one'}")
        model = self._require_full_model() if from_decoder else self._encoder_model
        batch = self._batch(example)
        if self._is_seq2seq and not from_decoder:
            raise ValueError("An encoder-decoder predicts only from its decoder")
        assert model.head
        decoded = model.head.decoder_norm(model.run_layers(batch)["decoded"])[: batch.counts["targets"]]
        if not self._is_seq2seq:  # the targets are sorted by when they become visible
            decoded = decoded[batch.positions[batch.target_indices[: len(decoded)]].argsort(stable=True)]
        assert self._encoder_model.head
        return self._encoder_model.head.heads[self._heads.index(head) if head else 0].logits(decoded)

    def _require_full_model(self) -> Model:
        if not self._full_model:
            raise ValueError("This run has a custom decoder. Pass its class: load(path, decoder=YourLayer)")
        return self._full_model

    def _batch(self, example: Example) -> Batch:
        if length_of(example) > self._max_positions:
            raise ValueError(f"This model reads at most {self._max_positions} tokens")
        return self._builder.from_example(example).to(next(self.parameters()).device)
