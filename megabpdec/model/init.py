"""Weight initialisation, and the weights' names and shapes. A weight's initial value depends only on seed and name."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import build_custom_module, decoder_of
from megabpdec.model.detection import DELTAS, GENERATOR, build_model, generator_seed
from megabpdec.model.heads import EXTRA
from megabpdec.model.layers import name_hash
from megabpdec.model.model import EMBEDDING_TABLES, OUTPUT_MATRIX, WORD_EMBEDDINGS
from megabpdec.model.relative import distance_buckets
from megabpdec_kernels.attention.torch_attention import torch_attention

Weights = Callable[[str], Tensor]  # reads one unsharded weight by name, so that no rank has to hold them all

INIT_STD = 0.02
MIN_BIAS = -8  # a relative bias below this would start with almost no gradient
MIN_GAIN = 1e-3  # a norm's gain below this is not inverted: its feature carries nothing worth recovering


@cache
def shapes(architecture: Architecture) -> dict[str, torch.Size]:
    """The unsharded shape of every weight."""
    return build_model(architecture, torch_attention).full_shapes


def pair_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    """The shapes of the pair head's weights, whether or not this model has one."""
    rows = {"pair.pooler": architecture.hidden, "pair.classifier": 2}
    weights = {f"{module}.weight": torch.Size([count, architecture.hidden]) for module, count in rows.items()}
    return weights | {f"{module}.bias": torch.Size([count]) for module, count in rows.items()}


def parameter_count(architecture: Architecture) -> int:
    return sum(shape.numel() for shape in shapes(architecture).values())


def in_decoder(name: str) -> bool:
    """Whether this weight is the decoder's. Those that it keeps in the encoder or the head are named `decoder_...`."""
    return name.removeprefix(GENERATOR).startswith("decoder.") or ".decoder_" in name


def in_extra_head(name: str) -> bool:
    """Whether this weight belongs to an LM head that isn't exported."""
    return name.startswith(f"head.{EXTRA}")


def with_heads_of(read: Weights, earlier: Architecture, architecture: Architecture) -> Weights:
    """Given a reader of the weights of `earlier`, or of their optimizer state, returns one for `architecture`.

    Each LM head continues the head of the same name. If there is none, it starts as a copy of the exported head.
    """

    def read_renamed(name: str) -> Tensor:
        if not name.startswith("head.") or in_decoder(name) or not architecture.lm_heads:
            return read(name)
        head, inner = architecture.lm_heads[0], name.removeprefix("head.")
        if in_extra_head(name):
            head, inner = inner.removeprefix(EXTRA).split(".", 1)
        return read(f"head.{EXTRA}{head}.{inner}" if head in earlier.lm_heads[1:] else f"head.{inner}")

    return read_renamed


def with_whole_tables(stored: Weights, architecture: Architecture) -> Weights:
    """Given a reader of what a checkpoint stores, returns one that also has a discriminator's embedding tables."""

    def read(name: str) -> Tensor:
        if not architecture.generator or name not in EMBEDDING_TABLES:
            return stored(name)
        shared = stored(GENERATOR + name)
        return shared + stored(DELTAS[name]) if architecture.stops_gradient else shared

    return read


def with_shared_tables(discriminator: Weights, generator: Weights, architecture: Architecture) -> Weights:
    """What a checkpoint stores of two networks. However they are shared, the discriminator keeps its tables."""
    tables = {delta: table for table, delta in DELTAS.items()}

    def read(name: str) -> Tensor:
        inner = name.removeprefix(GENERATOR)
        if name in tables:
            return discriminator(tables[name]) - generator(tables[name])
        if name == inner or (inner in EMBEDDING_TABLES and not architecture.stops_gradient):
            return discriminator(inner)
        return generator(inner)

    return read


def random_weights(architecture: Architecture, seed: int) -> Weights:
    def read(name: str) -> Tensor:
        if architecture.generator and name.startswith(GENERATOR):
            return random_weights(architecture.generator, generator_seed(seed))(name.removeprefix(GENERATOR))
        if name in DELTAS.values():
            return torch.zeros(shapes(architecture)[name])
        layer, is_custom, custom_name = name.partition(".own.")
        if is_custom:
            return build_custom_module(architecture, layer, seed).get_parameter(custom_name).detach()
        shape = (shapes(architecture) | pair_shapes(architecture))[name]
        if len(shape) == 1:
            return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
        std = _initial_std(architecture, name, fan_in=shape[1])
        weight = torch.normal(0, std, shape, generator=torch.Generator().manual_seed(name_hash(f"{seed}/{name}")))
        if name.endswith(".qkv.weight") and not architecture.scale_attention:  # the queries start with that scale
            weight[: architecture.attention_width] *= architecture.head_size**-0.5
        if name.endswith(".head_bias.weight") and architecture.positions == "none":
            weight += _locality_bias(architecture, in_decoder(name))
        return weight

    return read


def _locality_bias(architecture: Architecture, is_decoder: bool) -> Tensor:
    """ALiBi's slopes, so that each head starts out favouring tokens within some distance.

    A bias grows by about the learning rate in a step. From zeros, a short run would end before it told tokens apart.
    """
    buckets = distance_buckets(architecture, architecture.attention_spec(None if is_decoder else 0).is_causal).long()
    lengths = (torch.arange(len(buckets)) - len(buckets) // 2).abs().float()
    shortest = torch.zeros(architecture.relative_rows).scatter_reduce(0, buckets, lengths, "amin", include_self=False)
    slopes = 2 ** (-8 * torch.arange(architecture.heads) / architecture.heads)
    return (-shortest[:, None] * slopes).clamp(min=MIN_BIAS)


def _initial_std(architecture: Architecture, name: str, fan_in: int) -> float:
    if architecture.pre_norm and name.endswith(".output.weight"):  # or the residual stream grows with depth
        return INIT_STD / (2 * architecture.layers) ** 0.5
    if architecture.scale_logits and name == (WORD_EMBEDDINGS if architecture.tie_embeddings else OUTPUT_MATRIX):
        return INIT_STD * fan_in**0.5  # which gives the logits their usual size
    # With no norm to scale them up, the layers' outputs soon swamp the embeddings, and the model stalls at guessing
    # frequent tokens. Tied embeddings must stay small, since they also scale the logits.
    if name in EMBEDDING_TABLES and not (architecture.embedding_norm or architecture.tie_embeddings):
        return 10 * INIT_STD
    if architecture.lm_head == "two_layer" and name.endswith("dense.weight"):  # no norm follows, so keep the scale
        return (2 / fan_in) ** 0.5
    return INIT_STD


def with_fresh_decoder(encoder: Weights, architecture: Architecture, seed: int) -> Weights:
    """A trained encoder with a new decoder. BPDec's starts near the identity, so that the trained head still fits."""
    fresh = random_weights(architecture, seed)
    starts_as_identity = decoder_of(architecture).starts_as_identity
    encoder_norm = f"encoder.{architecture.owner_of_weights(architecture.layers - 1)}.mlp_norm"
    if architecture.conv_kernel and architecture.layers == 1:
        encoder_norm = "encoder.0.conv.norm"
    decoder_norm = f"decoder.{architecture.decoder_layers - 1}.mlp_norm"

    def read(name: str) -> Tensor:
        if not in_decoder(name):
            return encoder(name)
        if not starts_as_identity:
            return fresh(name)
        module, _, parameter = name.rpartition(".")
        if not architecture.pre_norm:
            # A post-LN block normalises its input, which would undo the gain and bias of the encoder's last norm.
            # So the first sublayer removes them, and the decoder's last norm puts them back.
            if name == "decoder.0.attention.output.bias" and architecture.norm_bias:
                return -encoder(f"{encoder_norm}.bias")
            if name == "decoder.0.attention_norm.weight":
                gain = encoder(f"{encoder_norm}.weight")
                return torch.where(gain.abs() > MIN_GAIN, 1 / gain, 0)
            if module == decoder_norm:
                return encoder(f"{encoder_norm}.{parameter}")
        return torch.zeros(shapes(architecture)[name]) if module.endswith(".output") else fresh(name)

    return read
