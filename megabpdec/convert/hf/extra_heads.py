"""Heads that an exported model's class has no place for. Each is a file beside the weights, under our tensor names.

`transformers` ignores these files, and `model.init_from` reads them.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.weights import Tensors, list_tensors
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.hf_folder import HFFolder
from megabpdec.model.architecture import Architecture
from megabpdec.model.model import OUTPUT_MATRIX

DETECTOR = "detector."  # what the names of a discriminator's head begin with
DETECTOR_FILE = "detector.safetensors"
LM_HEAD_FILE = "masked_lm_head.safetensors"  # it holds no tensor if the head is only the word embeddings


def detector_of(model: Pretrained) -> dict[str, Tensor]:
    """A discriminator's head. A masked LM that continued a discriminator has trained away from it, and has none."""
    return {name: each for name, each in model.passthrough.items() if name.startswith(DETECTOR) and not model.has_head}


def discriminator_class_of(model: Pretrained) -> str | None:
    """The class that holds the model with its detector, if it has one and there is such a class."""
    hf_class, detector = hf_class_of(model.architecture), detector_of(model)
    return hf_class.discriminator_class if detector and all(map(hf_class.has_tensor, detector)) else None


def as_discriminator(architecture: Architecture, adds_cls: bool) -> Architecture:
    """For building a detector where there may be no generator."""
    encoder = architecture.encoder_only()
    return replace(encoder, generator=encoder, detector_adds_cls=adds_cls)


def detector_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    """The shapes of the head that detects replaced tokens, whether or not this model has one. Only some have a norm."""
    hidden = architecture.hidden
    weights = {"norm": [hidden], "dense": [hidden, hidden], "classifier": [1, hidden]}
    shapes = {f"{DETECTOR}{module}.weight": torch.Size(shape) for module, shape in weights.items()}
    return shapes | {f"{DETECTOR}{module}.bias": torch.Size(shape[:1]) for module, shape in weights.items()}


def read_extra_head(folder: HFFolder, file: str) -> Tensors | None:
    """None if the folder has no such file."""
    found = folder.find(file)
    return list_tensors(folder, found[0]) if found else None


class EncoderWithHead(nn.Module):
    """Stands in for the masked-LM class that T5 lacks. `head` has the output matrix, unless that is tied."""

    def __init__(self, encoder: Any, head: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.scale = self.config.d_model**-0.5 if self.config.scale_decoder_outputs else 1.0
        embeddings = encoder.get_input_embeddings().weight
        self.matrix = nn.Parameter(head[OUTPUT_MATRIX]) if OUTPUT_MATRIX in head else embeddings

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.modeling_outputs import MaskedLMOutput

        hidden = self.base_model(*args, **kwargs).last_hidden_state
        logits: Any = F.linear(hidden * self.scale, self.matrix)
        return MaskedLMOutput(logits=logits)


def stored_lm_head(folder: Path) -> dict[str, Tensor]:
    tensors = read_extra_head(HFFolder(str(folder), folder), LM_HEAD_FILE) or {}
    return {name: tensor.read() for name, tensor in tensors.items()}
