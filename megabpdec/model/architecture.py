"""The shape of a model: all that is needed to build it, and what a checkpoint records of it."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from megabpdec.config.schema import SHAPE_KEYS, Activation, Config, DecoderKind, Family, is_own
from megabpdec.errors import UserError
from megabpdec.utils.plugins import import_named

FAMILY_OF: dict[str, Family] = {
    "bert": "bert",
    "roberta": "bert",
    "xlm-roberta": "bert",
    "megatron-bert": "megatron",
    "modernbert": "modern",
}


@with_config(ConfigDict(extra="forbid"))  # a field that we don't know would change the maths
@dataclass(frozen=True)
class Architecture:
    export_as: str  # the `transformers` model type
    layers: int
    decoder_layers: int
    hidden: int
    heads: int
    mlp: int
    vocab_size: int
    max_positions: int
    position_offset: int = 0  # RoBERTa counts positions from its pad id + 1
    token_types: int = 2
    norm_eps: float = 1e-12
    activation: Activation = "gelu"
    head_activation: Activation | None = None  # if not the blocks': Megatron's usually isn't
    rotary_base: float = 10_000.0
    decoder_kind: DecoderKind = "bpdec"
    has_pair_head: bool = False
    # In the pre-LN families. A new decoder over a trained encoder has none, since its input has had that norm already.
    has_decoder_norm: bool = True
    # The class of a user's own decoder layer. It is never written or read, so no checkpoint can name code to run.
    own_decoder: Annotated[Any, Field(exclude=True), BeforeValidator(lambda _: None)] = None

    def encoder_only(self) -> Self:
        return replace(
            self, decoder_layers=0, decoder_kind="bpdec", has_pair_head=False, has_decoder_norm=True, own_decoder=None
        )

    def with_constants_of(self, saved: Self) -> Self:
        """What no setting decides must not change under a run, whatever a later release would choose."""
        constants = ("position_offset", "token_types", "norm_eps", "activation", "head_activation", "rotary_base")
        return replace(self, **{name: getattr(saved, name) for name in (*constants, "has_decoder_norm")})

    @property
    def decoder_blocks(self) -> int:
        """DeBERTa's decoder borrows the encoder's last."""
        return 0 if self.decoder_kind == "emd" else self.decoder_layers

    @property
    def family(self) -> Family:
        return FAMILY_OF[self.export_as]

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def activation_in_head(self) -> Activation:
        return self.head_activation or self.activation

    @property
    def norm_first(self) -> bool:
        return self.family != "bert"

    @property
    def is_modern(self) -> bool:
        """Rotary positions, GeGLU and no biases."""
        return self.family == "modern"


def new_architecture(config: Config, vocab_size: int, pad_id: int) -> Architecture:
    model = config.model
    family = model.family or FAMILY_OF[model.export_as or "bert"]
    types = [name for name in FAMILY_OF if FAMILY_OF[name] == family]
    export_as = model.export_as or types[0]
    if export_as not in types:
        raise UserError(f"model.family={family} can't be exported as {export_as}. Set model.export_as={types[0]}.")
    hidden = model.hidden or 768
    is_roberta = export_as.endswith("roberta")
    architecture = Architecture(
        export_as=export_as,
        layers=model.layers or 12,
        decoder_layers=0,
        hidden=hidden,
        heads=model.heads or max(1, hidden // 64),
        mlp=model.mlp or (hidden * 3 // 2 if family == "modern" else hidden * 4),
        vocab_size=vocab_size,
        max_positions=model.max_positions or max(512, config.data.seq_len),
        position_offset=pad_id + 1 if is_roberta else 0,
        token_types=1 if is_roberta else 2,
        norm_eps=1e-12 if export_as == "bert" else 1e-5,
    )
    return _checked(_for_pretraining(architecture, config), config)


def continued_architecture(config: Config, source: Architecture, name: str) -> Architecture:
    """The encoder of `source`, with this run's decoder."""
    if source.is_modern:  # rotary positions have no table to outgrow
        longest = config.model.max_positions or max(source.max_positions, config.data.seq_len)
        source = replace(source, max_positions=longest)
    for key in SHAPE_KEYS:
        if getattr(config.model, key) not in (None, getattr(source, key)):
            raise UserError(
                f"model.{key} is {getattr(config.model, key)}, but {name} has {getattr(source, key)}. "
                f"Remove model.{key}: model.init_from sets it."
            )
    if "decoder" not in config.model.init_with:
        starts_as_identity = source.norm_first and config.decoder.kind == "bpdec" and config.decoder.layers > 0
        source = replace(source, has_decoder_norm=not starts_as_identity)
    return _checked(_for_pretraining(source, config), config)


def _for_pretraining(encoder: Architecture, config: Config) -> Architecture:
    kind: Any = config.decoder.kind
    return replace(
        encoder,
        decoder_layers=config.decoder.layers,
        decoder_kind="own" if is_own(kind) else kind,
        has_pair_head=config.objective.pair != "none",
        own_decoder=import_named(kind, "decoder.kind") if is_own(kind) else None,
    )


def _checked(architecture: Architecture, config: Config) -> Architecture:
    hidden, heads = architecture.hidden, architecture.heads
    if hidden % heads:
        raise UserError(f"model.hidden={hidden} can't be divided among model.heads={heads}. Change either.")
    if architecture.is_modern and architecture.head_size % 2:
        raise UserError(
            f"Rotary positions need an even head size, but model.hidden / model.heads is {hidden // heads}."
        )
    if config.data.seq_len > architecture.max_positions:
        raise UserError(
            f"data.seq_len={config.data.seq_len} is more than the model's {architecture.max_positions} positions "
            "(model.max_positions). Raise that, or use shorter rows."
        )
    return architecture
