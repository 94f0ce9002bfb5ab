"""Whole tensors by name: their shapes, and their values before training."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import build_own
from megabpdec.model.layers import name_hash
from megabpdec.model.model import Model
from megabpdec_kernels.attention.torch_attention import torch_attention

Weights = Callable[[str], Tensor]  # reads one whole tensor, so that nobody has to hold them all

STD = 0.02
LEAST_GAIN = 1e-3  # a feature with less carries nothing worth recovering


@cache
def shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in Model(architecture, torch_attention).named_weights()}


def pair_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    """The pooler of `[CLS]`, and the two-way classifier on it that NSP and SOP use."""
    rows = {"pair.pooler": architecture.hidden, "pair.classifier": 2}
    weights = {f"{module}.weight": torch.Size([count, architecture.hidden]) for module, count in rows.items()}
    return weights | {f"{module}.bias": torch.Size([count]) for module, count in rows.items()}


def in_decoder(name: str) -> bool:
    return name.startswith(("decoder.", "head.decoder_norm.")) or ".decoder_positions." in name


def random_weights(architecture: Architecture, seed: int) -> Weights:
    def read(name: str) -> Tensor:
        layer, is_own, part = name.partition(".own.")
        if is_own:
            return build_own(architecture, layer, seed).get_parameter(part).detach()
        shape = (shapes(architecture) | pair_shapes(architecture))[name]
        if len(shape) == 1:
            return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
        # In a pre-LN stack the residual stream grows with depth unless its inputs are scaled down.
        feeds_residual = architecture.norm_first and name.endswith(".output.weight")
        std = STD / (2 * architecture.layers) ** 0.5 if feeds_residual else STD
        return torch.normal(0, std, shape, generator=torch.Generator().manual_seed(name_hash(f"{seed}/{name}")))

    return read


def with_fresh_decoder(encoder: Weights, architecture: Architecture, seed: int) -> Weights:
    """A trained encoder under a new decoder. BPDec's starts near the identity, so that the head still fits."""
    fresh = random_weights(architecture, seed)
    if architecture.decoder_kind != "bpdec":
        return lambda name: fresh(name) if in_decoder(name) else encoder(name)
    encoder_norm = f"encoder.{architecture.layers - 1}.mlp_norm"
    decoder_norm = f"decoder.{architecture.decoder_layers - 1}.mlp_norm"

    def read(name: str) -> Tensor:
        module, _, kind = name.rpartition(".")
        if not in_decoder(name):
            return encoder(name)
        # Post-LN blocks normalise whatever passes, which only leaves alone what has no gain or bias.
        # So the first sublayer takes the encoder's off, and the decoder's last norm puts them back.
        if module == decoder_norm and not architecture.norm_first:
            return encoder(f"{encoder_norm}.{kind}")
        if name == "decoder.0.attention.output.bias" and not architecture.norm_first:
            return -encoder(f"{encoder_norm}.bias")
        if name == "decoder.0.attention_norm.weight" and not architecture.norm_first:
            gain = encoder(f"{encoder_norm}.weight")
            return torch.where(gain.abs() > LEAST_GAIN, 1 / gain, 0)
        return torch.zeros(shapes(architecture)[name]) if module.endswith(".output") else fresh(name)

    return read


def parameter_count(architecture: Architecture) -> int:
    return sum(shape.numel() for shape in shapes(architecture).values())
