"""`Architecture`: all that is needed to build a model, as checkpoints store it, and how settings become one."""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from megabpdec.config.schema import (
    DECODER_RULES,
    GROWN_SETTINGS,
    SHAPE_SETTINGS,
    Activation,
    GeneratorConfig,
    ModelConfig,
)
from megabpdec.errors import UserError
from megabpdec.model.families import FAMILIES, PROPERTIES, Properties, choose_hf_type

# The shape settings that no weight depends on, so that a run may give them other values than `model.init_from` has.
FREE_SETTINGS = ("rope_theta", "local_rope_theta", "window", "layer_types", "export_as")


class AttentionSpec(NamedTuple):
    """How one layer's attention uses positions."""

    radius: int | None = None  # of a sliding window: how far from a query its keys may be. None is global attention
    rope_theta: float | None = None  # None is no RoPE
    is_relative: bool = False  # whether it has the model's relative terms
    is_causal: bool = False  # whether its buckets are only for earlier keys, as in T5's decoder


# Ignoring a field from a later release would change the maths.
@with_config(ConfigDict(extra="forbid", serialize_by_alias=True))
@dataclass(frozen=True, kw_only=True)
class Architecture(Properties):
    """A model's properties and sizes. Checkpoints store these fields, so their names can't change.

    Fields that have no effect are reset, so that they can't make two architectures differ.
    """

    export_as: str  # the `transformers` model type, or NO_EXPORT
    family: str = ""  # only a label. By default it is that of `export_as`
    layers: int
    decoder_layers: int
    hidden: int
    heads: int
    mlp: int
    vocab_size: int
    max_positions: int
    position_offset: int = 0  # the row of the position embeddings that the first token uses
    decoder_kind: str = "bpdec"  # a name in decoders.DECODERS
    has_pair_head: bool = False
    # Whether a pre-LN decoder ends in a norm. One that starts as the identity doesn't: its input is normalised already.
    has_decoder_norm: bool = True
    # The class of a custom decoder layer. It is never saved or loaded, so that no checkpoint can name code to run.
    custom_decoder: Annotated[Any, Field(exclude=True), BeforeValidator(lambda _: None)] = None
    lm_heads: tuple[str, ...] = ()  # their names, beginning with the exported head's. Empty for one without a name
    # Only in replaced-token detection, where this encoder has a detector in place of its LM head, and no decoder.
    generator: "Architecture | None" = None
    stops_gradient: bool = False  # from the discriminator to the embeddings that it shares with the generator
    detector_adds_cls: bool = False
    # The `Architecture` of the teacher, for counting FLOPs and memory. Checkpoints hold nothing of the teacher.
    teacher: Annotated[Any, Field(exclude=True), BeforeValidator(lambda _: None)] = None

    def __post_init__(self) -> None:
        def reset(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if not self.family and self.export_as in FAMILIES:
            reset("family", FAMILIES[self.export_as].name)
        layer_types = _repeated(self.layer_types, self.layers)
        if self.window and "local" in layer_types:
            # Keep the shortest pattern that gives these layers.
            patterns = (layer_types[:period] for period in range(1, self.layers + 1))
            reset("layer_types", next(each for each in patterns if _repeated(each, self.layers) == layer_types))
        else:
            reset("window", 0)
            reset("layer_types", Properties.layer_types)
        reset("rope_theta", float(self.rope_theta if self.has_rope else Properties.rope_theta))
        has_local_theta = self.has_rope and self.window and self.local_rope_theta
        reset("local_rope_theta", float(self.local_rope_theta if has_local_theta else self.rope_theta))
        if not self.has_position_table:
            reset("position_offset", 0)
        if self.head_dim * self.heads == self.hidden:
            reset("head_dim", 0)
        reset("relative_terms", tuple(sorted(set(self.relative_terms))))
        for is_used, names in (
            (self.relative_terms, ("relative_bucketing", "relative_buckets", "relative_distance")),
            (self.content_terms, ("relative_norm", "share_relative_projections")),
            (self.conv_kernel, ("conv_activation",)),
        ):
            for name in () if is_used else names:
                reset(name, getattr(Properties, name))
        if self.norm == "rms_norm":
            reset("norm_bias", False)
        if self.kv_heads == self.heads:
            reset("kv_heads", None)
        if self.lm_head == "none":
            reset("lm_head_bias", False)
        if self.lm_head == "none" or self.head_activation == self.activation:
            reset("head_activation", None)
        reset("lm_head_size", (self.lm_head_size or self.hidden) if self.lm_head == "two_layer" else 0)
        if not self.layer_groups or (self.layer_groups, self.layers_per_group) == (self.layers, 1):
            reset("layer_groups", 0)
            reset("layers_per_group", 1)
        if self.generator:  # its tables are this encoder's
            tables = {name: getattr(self, name) for name in ("vocab_size", "max_positions", "position_offset")}
            reset("generator", replace(self.generator, **tables))
        else:
            reset("stops_gradient", False)
            reset("detector_adds_cls", False)

    @property
    def has_rope(self) -> bool:
        return self.positions == "rope"

    @property
    def has_position_table(self) -> bool:
        """Whether the embeddings have one. If not, the model can take inputs of any length."""
        return self.positions == "learned"

    @property
    def content_terms(self) -> int:
        """How many of DeBERTa's two terms a score has."""
        return len({"c2p", "p2c"}.intersection(self.relative_terms))

    @property
    def relative_rows(self) -> int:
        """Of each relative table."""
        if self.relative_bucketing == "t5":
            return self.relative_buckets
        return 2 * (self.relative_buckets or self.relative_distance)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def attention_width(self) -> int:
        """Of all heads' queries together."""
        return self.heads * self.head_size

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden

    @property
    def output_width(self) -> int:
        """Of the vectors that are projected onto the vocabulary."""
        return self.hidden if self.lm_head == "none" else self.embedding_width

    @property
    def activation_in_head(self) -> Activation:
        return self.head_activation or self.activation

    def is_local(self, encoder_layer: int) -> bool:
        return bool(self.window) and self.layer_types[encoder_layer % len(self.layer_types)] == "local"

    def attention_spec(self, encoder_layer: int | None) -> AttentionSpec:
        """The self-attention of the encoder layer with this index. None stands for any decoder layer."""
        is_local = encoder_layer is not None and self.is_local(encoder_layer)
        theta, rules = self.local_rope_theta if is_local else self.rope_theta, DECODER_RULES.get(self.decoder_kind)
        return AttentionSpec(
            radius=self.window // 2 if is_local else None,
            rope_theta=theta if self.has_rope else None,
            is_relative=bool(self.relative_terms),
            is_causal=encoder_layer is None and bool(rules and rules.is_seq2seq),
        )

    def weight_set(self, encoder_layer: int) -> tuple[int, int]:
        """The layer's group, and its index in that group. Layers that agree in both share their weights."""
        if not self.layer_groups:
            return encoder_layer, 0
        repeat, index = divmod(encoder_layer, self.layers_per_group)
        repeats_per_group = self.layers // self.layers_per_group / self.layer_groups
        return int(repeat / repeats_per_group), index  # in floating point, to round as `transformers` does

    def owner_of_weights(self, encoder_layer: int) -> int:
        """The first layer that uses this layer's weights. They are named after it."""
        return next(index for index in range(self.layers) if self.weight_set(index) == self.weight_set(encoder_layer))

    def settings(self) -> dict[str, Any]:
        """The `model` settings that describe this encoder, whatever its family's defaults are."""
        values = {name: getattr(self, name) for name in SHAPE_SETTINGS}
        return values | {"head_activation": self.activation_in_head}

    def encoder_only(self) -> Self:
        no_decoder = replace(self, decoder_layers=0, decoder_kind="bpdec", has_decoder_norm=True, custom_decoder=None)
        return replace(no_decoder, has_pair_head=False, lm_heads=(), generator=None, teacher=None)

    def with_constants_of(self, saved: Self) -> Self:
        """A resumed run keeps its properties and constants, even if this release would choose others."""
        kept = (*PROPERTIES, "position_offset", "has_decoder_norm", "generator", "detector_adds_cls")
        return replace(self, **{name: getattr(saved, name) for name in kept})


def _repeated(pattern: tuple[str, ...], length: int) -> tuple[str, ...]:
    return tuple(islice(cycle(pattern), length))


def _given(model: ModelConfig, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(model, name) for name in names if getattr(model, name) is not None}


def new_encoder(model: ModelConfig, seq_len: int, vocab_size: int, pad_id: int) -> Architecture:
    """The encoder of a run that starts from random weights."""
    hf_type = choose_hf_type(model)
    family, hidden = FAMILIES[hf_type], model.hidden or 768
    encoder = Architecture(
        export_as=model.export_as or hf_type,
        family=family.name,
        layers=model.layers or 12,
        decoder_layers=0,
        hidden=hidden,
        heads=model.heads or max(1, hidden // (model.head_dim or 64)),
        mlp=model.mlp or int(hidden * family.mlp_ratio),
        vocab_size=vocab_size,
        max_positions=model.max_positions or max(512, seq_len),
        position_offset=pad_id + 1 if family.positions_follow_pad else 0,
        **{name: getattr(family, name) for name in PROPERTIES} | _given(model, PROPERTIES),
    )
    if encoder.positions == "none" and not encoder.relative_terms:
        raise UserError(
            "With model.positions=none, the model can't tell the order of tokens. Set model.relative_terms."
        )
    _check(encoder, seq_len)
    return encoder


def continued_encoder(model: ModelConfig, seq_len: int, source: Architecture) -> Architecture:
    """The encoder of a run that starts from `model.init_from`, whose architecture is `source`."""
    encoder = replace(source, **_given(model, FREE_SETTINGS))
    if not source.has_position_table:
        encoder = replace(encoder, max_positions=model.max_positions or max(source.max_positions, seq_len))
    for name, value in _given(model, SHAPE_SETTINGS).items():
        if name not in FREE_SETTINGS and replace(encoder, **{name: value}) != encoder:
            found = (encoder.settings() | {"kv_heads": encoder.num_kv_heads, "head_dim": encoder.head_size})[name]
            can_grow = name in (*GROWN_SETTINGS, "kv_heads") and value > found and not model.grow
            raise UserError(
                f"model.{name} is {str(value).lower()}, but {model.init_from} has {str(found).lower()}. "
                f"Remove model.{name}: model.init_from sets it."
                + (" To start a larger model from its weights, set model.grow=true." if can_grow else "")
            )
    _check(encoder, seq_len)
    return encoder


def generator_for(encoder: Architecture, model: ModelConfig, settings: GeneratorConfig) -> Architecture:
    """The encoder's own generator if it has one, or else a smaller model with the encoder's properties and tables."""
    if encoder.generator:
        for name in ("layers", "hidden"):
            given, found = getattr(settings, name), getattr(encoder.generator, name)
            if given not in (None, found):
                raise UserError(
                    f"generator.{name} is {given}, but the generator that this run continues has {found}. "
                    f"Remove generator.{name}."
                )
        return replace(encoder.generator, **_given(model, tuple(name for name in FREE_SETTINGS if name != "export_as")))
    groups, per_group = encoder.layer_groups, encoder.layers_per_group
    layers = settings.layers or max(1, groups, encoder.layers // per_group // 2) * per_group
    generator, hidden = replace(encoder.encoder_only(), layers=layers), settings.hidden or encoder.hidden
    if hidden != encoder.hidden:
        heads, remainder = divmod(hidden * encoder.heads, encoder.hidden)
        queries_per_key = encoder.heads // encoder.num_kv_heads
        if remainder or heads % queries_per_key:
            unit = math.lcm(encoder.hidden * queries_per_key, encoder.heads) // encoder.heads
            raise UserError(f"generator.hidden={hidden} must be a multiple of {unit}, to have whole attention heads.")
        generator = replace(generator, hidden=hidden, heads=heads, kv_heads=heads // queries_per_key)
        width = 0 if hidden == encoder.embedding_width else encoder.embedding_width
        generator = replace(generator, embedding_size=width, mlp=max(1, encoder.mlp * hidden // encoder.hidden))
    try:
        _check(generator, seq_len=0)
    except UserError as error:
        raise UserError(f"The generator can't have {layers} layers of hidden size {hidden}. {error}") from None
    return generator


def bucket_fault(encoder: Architecture) -> str | None:
    """What the numbers of buckets and their distance lack, if their rule isn't defined for them."""
    buckets, is_t5 = encoder.relative_buckets, encoder.relative_bucketing == "t5"
    if not (buckets or is_t5):
        return None
    fewest, shortest = (4, buckets // 2 + 1) if is_t5 else (2, buckets // 2 + 2)
    if buckets < fewest:
        return f"at least {fewest} buckets"
    return f"a distance of at least {shortest} for {buckets} buckets" if encoder.relative_distance < shortest else None


def _check(encoder: Architecture, seq_len: int) -> None:
    hidden, heads, layers = encoder.hidden, encoder.heads, encoder.layers
    groups, per_group = encoder.layer_groups, encoder.layers_per_group
    if hidden % heads and not encoder.head_dim:
        raise UserError(f"model.hidden={hidden} can't be divided among model.heads={heads}. Change either.")
    if heads % encoder.num_kv_heads:
        raise UserError(f"model.heads={heads} must be a multiple of model.kv_heads={encoder.kv_heads}.")
    if encoder.has_rope and encoder.head_size % 2:
        setting = "model.head_dim" if encoder.head_dim else "model.hidden / model.heads"
        raise UserError(f"RoPE needs an even head size, but {setting} is {encoder.head_size}.")
    if fault := bucket_fault(encoder):
        raise UserError(f"Relative positions need {fault}. Change model.relative_buckets or model.relative_distance.")
    if encoder.conv_kernel and encoder.conv_kernel % 2 == 0:
        raise UserError(f"model.conv_kernel={encoder.conv_kernel} must be odd, to reach equally far on both sides.")
    if layers % per_group:
        raise UserError(f"model.layers={layers} must be a multiple of model.layers_per_group={per_group}.")
    if groups * per_group > layers:
        raise UserError(f"model.layer_groups={groups} needs model.layers of at least {groups * per_group}.")
    if encoder.tie_embeddings and encoder.output_width != encoder.embedding_width:
        raise UserError(
            "With model.lm_head=none, nothing narrows the output to model.embedding_size, so the embeddings can't be "
            "tied. Set model.tie_embeddings=false."
        )
    if seq_len > encoder.max_positions:
        raise UserError(
            f"data.seq_len={seq_len} is more than the model's {encoder.max_positions} positions. "
            "Raise model.max_positions, or lower data.seq_len."
        )
