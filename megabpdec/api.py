"""The Python API: `load` opens a checkpoint as a PyTorch module, for studying a run."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.distributed.context import DistContext
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import decoder_of
from megabpdec.model.detection import GENERATOR, DetectorHead
from megabpdec.model.init import Weights, with_whole_tables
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
    """A checkpoint's model, without dropout. It is in fp32 on the CPU until it is moved.

    In replaced-token detection, `encoder`, `encode` and `detect` are the discriminator's, and the rest the generator's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Callable[..., nn.Module] | None = None,
        weights: dict[str, Tensor] | None = None,  # to use instead of the checkpoint's, such as an average
    ) -> None:
        super().__init__()
        metadata = checkpoint.metadata
        config, whole = metadata.config, metadata.architecture
        architecture, prefix = (
            replace(whole.generator or whole, custom_decoder=decoder),
            GENERATOR if whole.generator else "",
        )
        self.tokenizer, self._max_positions = checkpoint.tokenizer, architecture.max_positions
        data = config.data.model_copy(update={"seq_len": architecture.max_positions})
        spec = ObjectiveSpec(config.objective, data, config.decoder, bool(architecture.window))
        self._builder, self._is_seq2seq = BatchBuilder(spec, self.tokenizer, config.run.seed), spec.is_seq2seq

        lacks_decoder_code = decoder_of(architecture).is_custom and not decoder
        self._full_model = None if lacks_decoder_code else Model(architecture, torch_attention)
        self._heads = architecture.lm_heads
        self._encoder_model = Model(replace(architecture.encoder_only(), lm_heads=self._heads), torch_attention)
        names = (self._full_model or self._encoder_model).full_shapes.keys()
        stored = {name.removeprefix(prefix) for name in metadata.writers if name.startswith(prefix)}
        if self._full_model and names != stored:
            raise ValueError(f"The weights of {decoder} don't have the same names as those in {checkpoint.path}")
        given = weights or {}
        read = with_whole_tables(lambda name: given[name] if name in given else checkpoint.read(name), whole)
        parameters = {name: nn.Parameter(read(prefix + name)) for name in names}
        self._encoder_model.assign(parameters)
        if self._full_model:
            self._full_model.assign(parameters)
        self._discriminator = _read_discriminator(whole, read) if whole.generator else None
        self._detector = _read_detector(whole, read) if whole.generator else None
        self.eval()

    @property
    def encoder(self) -> list[nn.Module]:
        return list((self._discriminator or self._full_model or self._encoder_model).encoder.values())

    @property
    def decoder(self) -> list[nn.Module]:
        return list(self._require_full_model().decoder.values())

    def encode(self, text: Example | ArrayLike) -> Tensor:
        """The encoder's output for each input: [inputs, hidden]. Given plain ids, every token sees every other."""
        if self._discriminator and isinstance(text, Example):  # it has no hidden keys
            text = text.inputs
        if not isinstance(text, Example):
            text = Example(text, [0] if self._is_seq2seq else np.full(np.shape(text), NO_LABEL))
        batch = self._batch(text)
        in_written_order = batch.positions[: batch.counts["inputs"]].argsort()
        model = self._discriminator or self._encoder_model
        return model.run_layers(replace(batch, target_indices=in_written_order))["encoded"]

    def detect(self, ids: ArrayLike) -> Tensor:
        """A discriminator's logit for each id, which is positive if that token seems replaced: [inputs]."""
        if not self._detector:
            raise ValueError("Only a run of objective.kind=rtd has a discriminator")
        hidden = self.encode(ids)
        return self._detector(hidden, torch.tensor([0, len(hidden)], device=hidden.device), len(hidden))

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


def _read_discriminator(architecture: Architecture, read: Weights) -> Model:
    encoder = Model(architecture.encoder_only(), torch_attention)
    encoder.head = None
    encoder.assign({name: nn.Parameter(read(name)) for name, _ in encoder.named_weights()})
    return encoder


def _read_detector(architecture: Architecture, read: Weights) -> DetectorHead:
    detector = DetectorHead(architecture)
    detector.load_state_dict({name: read(f"detector.{name}") for name in detector.state_dict()})
    return detector
