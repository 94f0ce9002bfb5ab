"""The model families. Each is a row of properties, and each property is a setting that overrides the row.

To add a family, add a row to FAMILIES. Other code reads the properties and never tests a family's name.
"""

from dataclasses import dataclass, fields, replace
from typing import Annotated

from pydantic import Field

from megabpdec.config.loading import choose
from megabpdec.config.schema import (
    Activation,
    Bucketing,
    ConvActivation,
    LayerType,
    LMHeadKind,
    ModelConfig,
    Norm,
    PositionKind,
    RelativeTerm,
)
from megabpdec.errors import UserError

NO_EXPORT = "none"  # as `model.export_as`


@dataclass(frozen=True, kw_only=True)
class Properties:
    """What sets one encoder apart from another of its size. The defaults are BERT's.

    `ModelConfig` has a setting for each field, and explains it there.
    """

    norm: Norm = "layer_norm"
    pre_norm: bool = False
    norm_eps: float = 1e-12
    embedding_norm: bool = True
    first_attention_norm: bool = True
    activation: Activation = "gelu"
    gated_mlp: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    lm_head_bias: bool = True
    logit_bias: bool = True
    kv_heads: int | None = None  # None: as many as there are query heads
    head_dim: int = 0  # 0: the hidden size over the heads
    scale_attention: bool = True
    positions: PositionKind = "learned"
    relative_terms: tuple[RelativeTerm, ...] = ()
    relative_bucketing: Bucketing = "t5"
    relative_buckets: int = 32
    relative_distance: int = 128
    relative_norm: bool = True
    share_relative_projections: bool = True
    conv_kernel: int = 0
    conv_activation: ConvActivation = "gelu"
    rope_theta: Annotated[float, Field(alias="rotary_base")] = 10_000.0  # checkpoints store it under Megatron's name
    local_rope_theta: float = 0  # 0: `rope_theta`
    window: int = 0
    layer_types: tuple[LayerType, ...] = ("global", "local", "local")
    token_types: int = 2
    embedding_size: int = 0
    lm_head: LMHeadKind = "dense_norm"
    lm_head_size: int = 0  # 0: the hidden size
    head_activation: Activation | None = None  # None: `activation`
    tie_embeddings: bool = True
    scale_logits: bool = False
    layer_groups: int = 0
    layers_per_group: int = 1


PROPERTIES = tuple(field.name for field in fields(Properties))


@dataclass(frozen=True, kw_only=True)
class Family(Properties):
    name: str  # as `model.family`
    mlp_ratio: float = 4  # the MLP's default width, as a multiple of the hidden size
    positions_follow_pad: bool = False  # RoBERTa counts positions from its padding id + 1
    detector_adds_cls: bool = False  # DeBERTa's detector adds [CLS]'s output to each token's, and normalises the sum
    usual_vocab_size: int = 30_522  # the planner assumes this when it has no tokenizer


_ROBERTA = Family(
    name="bert",
    norm_eps=1e-5,
    token_types=1,
    head_activation="gelu",
    positions_follow_pad=True,
    usual_vocab_size=50_265,
)
_MODERN = Family(
    name="modern",
    pre_norm=True,
    norm_eps=1e-5,
    first_attention_norm=False,
    gated_mlp=True,
    attention_bias=False,
    mlp_bias=False,
    norm_bias=False,
    lm_head_bias=False,
    positions="rope",
    token_types=0,
    mlp_ratio=1.5,
    usual_vocab_size=50_368,
)
_EUROBERT = replace(
    _MODERN,
    name="eurobert",
    norm="rms_norm",
    embedding_norm=False,
    first_attention_norm=True,
    activation="silu",
    lm_head="none",
    logit_bias=False,
    tie_embeddings=False,
    mlp_ratio=4,
    usual_vocab_size=128_256,
)

# By the `transformers` model type that a row exports to. Of rows with one name, `model.export_as` selects the others.
FAMILIES = {
    "bert": Family(name="bert"),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, usual_vocab_size=250_002),
    "camembert": replace(_ROBERTA, usual_vocab_size=32_005),
    "megatron-bert": Family(name="megatron", pre_norm=True, norm_eps=1e-5, embedding_norm=False),
    "modernbert": _MODERN,
    "eurobert": _EUROBERT,
    "ultrabert": replace(
        _EUROBERT,
        name="ultrabert",
        norm_eps=1e-6,
        rope_theta=2_560_000.0,
        local_rope_theta=10_000.0,
        window=256,
        layer_types=("local", "local", "global"),
        lm_head="two_layer",
        head_activation="gelu_pytorch_tanh",
        mlp_ratio=1.5,
        usual_vocab_size=49_152,
    ),
    "albert": Family(
        name="albert", activation="gelu_pytorch_tanh", embedding_size=128, layer_groups=1, usual_vocab_size=30_000
    ),
    "distilbert": Family(name="distilbert", token_types=0),
    "deberta-v2": Family(  # with the properties of DeBERTa-v3, whose class this is too
        name="deberta",
        norm_eps=1e-7,
        positions="none",
        relative_terms=("c2p", "p2c"),
        relative_bucketing="deberta",
        relative_buckets=256,
        relative_distance=512,
        token_types=0,
        detector_adds_cls=True,
        usual_vocab_size=128_100,
    ),
    "electra": Family(name="electra", head_activation="gelu"),
    "mpnet": replace(_ROBERTA, name="mpnet", relative_terms=("bias",), token_types=0, usual_vocab_size=30_527),
    "t5": replace(
        _EUROBERT,
        name="t5",
        norm_eps=1e-6,
        activation="relu",
        gated_mlp=False,
        scale_attention=False,
        positions="none",
        relative_terms=("bias",),
        tie_embeddings=True,
        scale_logits=True,
        usual_vocab_size=32_128,
    ),
}


def choose_hf_type(model: ModelConfig) -> str:
    """The key in FAMILIES that `model.family` and `model.export_as` select."""
    export_as = choose({name: name for name in (*FAMILIES, NO_EXPORT)}, model.export_as or "bert", "model.export_as")
    if export_as in FAMILIES and model.family in (None, FAMILIES[export_as].name):
        return export_as
    first_rows: dict[str, str] = {}
    for hf_type, family in FAMILIES.items():
        first_rows.setdefault(family.name, hf_type)
    if model.family in FAMILIES and model.family not in first_rows:
        settings = f"model.family={FAMILIES[model.family].name} model.export_as={model.family}"
        raise UserError(f"{model.family} is a transformers model type, not a family. Set {settings}.")
    return choose(first_rows, model.family or "bert", "model.family")
