"""Heads that an exported model's class has no place for. Each is a file beside the weights, under our tensor names.

`transformers` ignores these files, and `model.init_from` reads them.
"""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.weights import Tensors, list_tensors
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.hf_folder import HFFolder
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import DETECTOR

DETECTOR_FILE = "detector.safetensors"
LM_HEAD_FILE = "masked_lm_head.safetensors"  # it holds no tensor if the head is only the word embeddings


def detector_of(model: Pretrained) -> dict[str, Tensor]:
    """A discriminator's head. It is empty for any other model."""
    return {name: each for name, each in model.passthrough.items() if name.startswith(DETECTOR)}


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


def stored_lm_head(folder: Path) -> dict[str, Tensor]:
    tensors = read_extra_head(HFFolder(str(folder), folder), LM_HEAD_FILE) or {}
    return {name: tensor.read() for name, tensor in tensors.items()}
