"""The model families (FAMILIES), and `Architecture`: all that is needed to build a model, as checkpoints store it.

To add a family, add a row to FAMILIES. Other code reads a row's properties and never tests a family's name.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from megabpdec.config.loading import choose
from megabpdec.config.schema import SHAPE_SETTINGS, Activation, ModelConfig
from megabpdec.errors import UserError


class AttentionSpec(NamedTuple):
    """How one layer's attention uses positions. No kernel has windows or a relative bias yet, so both are refused."""

    window: int | None = None  # sliding window: how far from a query its keys may be. None is global attention
    rope_base: float | None = None  # RoPE's theta. None is no RoPE
    relative_bias: bool = False  # whether scores get a learned term for the distance from query to key


class HFType(NamedTuple):
    """The constants of a new model that will be exported as one `transformers` model type."""

    norm_eps: float = 1e-5
    token_types: int = 2
    positions_follow_pad: bool = False  # RoBERTa counts positions from its padding id + 1
    usual_vocab_size: int = 30_522  # the planner assumes this when it has no tokenizer


@dataclass(frozen=True)
class FamilySpec:
    """One model family. The defaults describe BERT."""

    hf_types: dict[str, HFType]  # the `transformers` model types that it exports to; the first is the default
    norm: str = "layer_norm"  # a name in layers.NORMS
    pre_norm: bool = False  # pre-LN: a norm before each sublayer and at the end of the stack. Otherwise post-LN
    has_embedding_norm: bool = True
    has_first_attention_norm: bool = True  # False where the embeddings' norm takes its place
    gated_mlp: bool = False  # GeGLU
    mlp_ratio: float = 4  # the MLP's default width, as a multiple of the hidden size
    has_biases: bool = True  # in the blocks' linear layers and in every norm
    has_head_bias: bool = True  # in the LM head's dense layer. The logits always have a bias
    has_rope: bool = False  # otherwise learned position embeddings
    has_token_types: bool = True
    # The encoder's layers take these in turn. Under RoPE, one without a base gets `Architecture.rotary_base`.
    attention_pattern: tuple[AttentionSpec, ...] = (AttentionSpec(),)


FAMILIES = {
    "bert": FamilySpec(
        hf_types={
            "bert": HFType(norm_eps=1e-12),
            "roberta": HFType(token_types=1, positions_follow_pad=True, usual_vocab_size=50_265),
            "xlm-roberta": HFType(token_types=1, positions_follow_pad=True, usual_vocab_size=250_002),
        }
    ),
    "megatron": FamilySpec(hf_types={"megatron-bert": HFType()}, pre_norm=True, has_embedding_norm=False),
    "modern": FamilySpec(
        hf_types={"modernbert": HFType(usual_vocab_size=50_368)},
        pre_norm=True,
        has_first_attention_norm=False,
        gated_mlp=True,
        mlp_ratio=1.5,
        has_biases=False,
        has_head_bias=False,
        has_rope=True,
        has_token_types=False,
    ),
}


def hf_types() -> dict[str, str]:
    """Maps each `transformers` model type to the name of its family."""
    return {hf_type: name for name, family in FAMILIES.items() for hf_type in family.hf_types}


@with_config(ConfigDict(extra="forbid"))  # ignoring a field from a later release would change the maths
@dataclass(frozen=True)
class Architecture:
    """A model's sizes and constants. Checkpoints store these fields, so their names can't change."""

    export_as: str  # the `transformers` model type, which also determines the family
    layers: int
    decoder_layers: int
    hidden: int
    heads: int
    mlp: int
    vocab_size: int
    max_positions: int
    position_offset: int = 0  # the row of the position embeddings that the first token uses
    token_types: int = 2
    norm_eps: float = 1e-12
    activation: Activation = "gelu"
    head_activation: Activation | None = None  # set if it differs from `activation`, as it does in Megatron
    rotary_base: float = 10_000.0  # RoPE's theta
    decoder_kind: str = "bpdec"  # a name in decoders.DECODERS
    has_pair_head: bool = False
    # Whether a pre-LN decoder ends in a norm. One that starts as the identity doesn't: its input is normalised already.
    has_decoder_norm: bool = True
    # The class of a custom decoder layer. It is never saved or loaded, so that no checkpoint can name code to run.
    custom_decoder: Annotated[Any, Field(exclude=True), BeforeValidator(lambda _: None)] = None

    @property
    def family(self) -> str:
        return choose(hf_types(), self.export_as, "model.export_as")

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def activation_in_head(self) -> Activation:
        return self.head_activation or self.activation

    def attention_spec(self, encoder_layer: int | None) -> AttentionSpec:
        """The self-attention of the encoder layer with this index. None stands for any decoder layer."""
        pattern = self.family_spec.attention_pattern
        spec = AttentionSpec() if encoder_layer is None else pattern[encoder_layer % len(pattern)]
        if self.family_spec.has_rope and spec.rope_base is None:
            return spec._replace(rope_base=self.rotary_base)
        return spec

    def encoder_only(self) -> Self:
        no_decoder = replace(self, decoder_layers=0, decoder_kind="bpdec", has_decoder_norm=True, custom_decoder=None)
        return replace(no_decoder, has_pair_head=False)

    def with_constants_of(self, saved: Self) -> Self:
        """A resumed run keeps the constants that no setting controls, even if this release would choose others."""
        constants = ("position_offset", "token_types", "norm_eps", "activation", "head_activation", "rotary_base")
        return replace(self, **{name: getattr(saved, name) for name in (*constants, "has_decoder_norm")})


def choose_hf_type(model: ModelConfig) -> str:
    """The `transformers` model type that `model.family` and `model.export_as` select."""
    implied = choose(hf_types(), model.export_as, "model.export_as") if model.export_as else "bert"
    family = model.family or implied
    allowed = list(choose(FAMILIES, family, "model.family").hf_types)
    if model.export_as and model.export_as not in allowed:
        raise UserError(f"model.family={family} can't be exported as {model.export_as}. Remove model.export_as.")
    return model.export_as or allowed[0]


def new_encoder(model: ModelConfig, seq_len: int, vocab_size: int, pad_id: int) -> Architecture:
    """The encoder of a run that starts from random weights."""
    export_as = choose_hf_type(model)
    family = FAMILIES[hf_types()[export_as]]
    constants = family.hf_types[export_as]
    hidden = model.hidden or 768
    encoder = Architecture(
        export_as=export_as,
        layers=model.layers or 12,
        decoder_layers=0,
        hidden=hidden,
        heads=model.heads or max(1, hidden // 64),
        mlp=model.mlp or int(hidden * family.mlp_ratio),
        vocab_size=vocab_size,
        max_positions=model.max_positions or max(512, seq_len),
        position_offset=pad_id + 1 if constants.positions_follow_pad else 0,
        token_types=constants.token_types,
        norm_eps=constants.norm_eps,
    )
    _check_sizes(encoder, seq_len)
    return encoder


def continued_encoder(model: ModelConfig, seq_len: int, source: Architecture) -> Architecture:
    """The encoder of a run that starts from `model.init_from`, whose architecture is `source`."""
    if source.family_spec.has_rope:  # there is no table of positions to outgrow
        source = replace(source, max_positions=model.max_positions or max(source.max_positions, seq_len))
    for name in SHAPE_SETTINGS:
        if getattr(model, name) not in (None, getattr(source, name)):
            raise UserError(
                f"model.{name} is {getattr(model, name)}, but {model.init_from} has {getattr(source, name)}. "
                f"Remove model.{name}: model.init_from sets it."
            )
    _check_sizes(source, seq_len)
    return source


def _check_sizes(encoder: Architecture, seq_len: int) -> None:
    hidden, heads = encoder.hidden, encoder.heads
    if hidden % heads:
        raise UserError(f"model.hidden={hidden} can't be divided among model.heads={heads}. Change either.")
    if encoder.family_spec.has_rope and encoder.head_size % 2:
        raise UserError(f"RoPE needs an even head size, but model.hidden / model.heads is {hidden // heads}.")
    if seq_len > encoder.max_positions:
        raise UserError(
            f"data.seq_len={seq_len} is more than the model's {encoder.max_positions} positions. "
            "Raise model.max_positions, or lower data.seq_len."
        )
