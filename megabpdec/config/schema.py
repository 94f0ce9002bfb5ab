"""Every setting of a pretraining run: its type, its default, its description, and when it may change.

docs/config.md is generated from this file, so a setting's docstring is its entry in the manual.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from megabpdec.config.fields import (
    BUDGET,
    BY_PHASE,
    LOCAL_PATH,
    MAX_BATCH,
    MAX_LAYERS,
    MAX_LENGTH,
    MAX_PHASES,
    MAX_WIDTH,
    OPERATIONAL,
    SAMPLE_ORDER,
    STICKY_OPERATIONAL,
    TUNABLE,
    BatchSize,
    BelowOne,
    ChangeRule,
    Count,
    Duration,
    Integer,
    Interval,
    Listed,
    NonNegativeFloat,
    NonNegativeInt,
    OffIfNull,
    PositiveFloat,
    PositiveInt,
    Section,
    Sections,
    Share,
    SmallCount,
    StepRange,
    StepsOrShare,
    Tokens,
    as_list,
    in_steps,
    require,
)
from megabpdec.config.names import flatten_settings, split_phase
from megabpdec.config.units import MAX_EPOCHS, Amount

# Each group has several ways to say one thing, so giving one of its settings unsets the others.
BUDGET_SETTINGS = ("train.steps", "train.tokens", "train.epochs")
ALTERNATIVES = (BUDGET_SETTINGS, ("train.global_batch", "train.batch_tokens"))

Split = Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=3), Listed]
Blend = str | list[str] | dict[str, str | float]
SampleFormat = Literal["full-sentences", "doc-sentences", "segment-pair", "sentence-pair"]
Activation = Literal["gelu", "gelu_pytorch_tanh", "silu", "relu"]
Norm = Literal["layer_norm", "rms_norm"]
PositionKind = Literal["learned", "rope", "none"]
RelativeTerm = Literal["bias", "c2p", "p2c"]
Bucketing = Literal["t5", "deberta"]
ConvActivation = Literal[Activation, "tanh"]
LayerType = Literal["global", "local"]
LayerTypes = Annotated[tuple[LayerType, ...], Field(min_length=1, max_length=MAX_LAYERS), Listed]
Theta = Annotated[float, Field(gt=1, le=1e15)]
DecayShape = Literal["linear", "cosine", "1-sqrt"]
ValidationMetric = Literal[
    "valid_export_loss", "valid_loss", "valid_encoder_loss", "valid_mask_loss", "valid_mask_accuracy"
]
LMHeadKind = Literal["dense_norm", "two_layer", "none"]


def is_custom(kind: str) -> bool:
    """Whether an objective's or a decoder's kind names the user's custom code, as `module:name`."""
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", kind))


def alternatives_to(setting: str) -> list[str]:
    prefix, name = split_phase(setting)
    return [prefix + other for group in ALTERNATIVES if name in group for other in group if other != name]


class DataConfig(Section):
    """A sample is one training example of up to `seq_len` tokens. It may pack several sequences."""

    train: Annotated[Blend | None, LOCAL_PATH, BY_PHASE] = None
    """The training data: a dataset's prefix, a glob or a list of prefixes (weighted by size), or a blend with weights,
    written `30 a 70 b` or `{a: 30, b: 70}`."""
    temperature: Annotated[Share | None, BY_PHASE] = None
    """Weight each entry of `data.train` by its tokens (or its given weight) to this power, so that small ones are read
    more often. 1 is by size, and 0 is equally. mT5's and XLM-R's alpha of 0.3 is 0.3 here."""
    valid: Annotated[Blend | None, LOCAL_PATH, BY_PHASE] = None
    """The validation data, in the same forms. It must not overlap `data.train`."""
    split: Annotated[Split | None, ChangeRule(on_resume="allow")] = None
    """Instead of `data.valid`, split each dataset's documents into training, validation and unused parts, in
    proportions such as `949,50,1`."""
    split_by: Annotated[Literal["spread", "end"], ChangeRule(on_resume="allow", sticky=True)] = "spread"
    """`spread` takes validation documents from all over each dataset. `end` takes its last, as Megatron-LM does."""
    tokenizer: Annotated[str | None, LOCAL_PATH] = None
    """A tokenizer's folder or Hugging Face name. Default: the dataset's or, unless that one extends it, the
    tokenizer of `model.init_from`."""
    seq_len: Annotated[int, Field(ge=3, le=MAX_LENGTH), Integer, SAMPLE_ORDER, BY_PHASE] = 512
    """The sequence length: the most tokens in a sample, special tokens included."""
    format: Annotated[SampleFormat, SAMPLE_ORDER, BY_PHASE] = "full-sentences"
    """How text is packed into a sample. `full-sentences` makes one sequence, which may cross documents. The others
    make one sequence for each document (`doc-sentences`) or for each pair (`segment-pair`, `sentence-pair`)."""
    short_share: Annotated[Share, SAMPLE_ORDER, BY_PHASE] = 0.1
    """With `segment-pair`, the share of documents that are cut into shorter pairs (BERT's `short_seq_prob`)."""
    skip: Annotated[list[StepRange], Listed, ChangeRule(on_resume="allow")] = []
    """Ranges of steps whose data is skipped, such as `1200-1300`. Step 1200 then trains on the data of step 1301."""
    cache: Annotated[str | None, LOCAL_PATH] = None
    """The folder for large datasets' sample indices and hashes. Default: `~/.cache/megabpdec`."""

    @property
    def has_validation(self) -> bool:
        return bool(self.valid or (self.split and self.split[1] > 0))

    @property
    def has_pairs(self) -> bool:
        return self.format.endswith("-pair")

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.split and self.valid), "set data.valid or data.split, not both")
        require(not self.split or self.split[0] > 0, "data.split leaves nothing to train on")
        require(all(first <= last for first, last in self.skip), "each range in data.skip must run forwards")
        return self


class ModelConfig(Section):
    """The encoder. The settings from `norm` to `layers_per_group` are its properties, whose defaults are its
    [family's](models.md#families). With `init_from`, its sizes and properties come from that model."""

    family: str | None = None
    """`bert` (the default), `megatron`, `modern`, `eurobert`, `ultrabert`, `albert`, `distilbert`, `deberta`,
    `electra`, `mpnet` or `t5`."""
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), Integer] | None = None
    """The number of encoder layers. Default: 12."""
    hidden: Annotated[int, Field(ge=1, le=MAX_WIDTH), Integer] | None = None
    """The hidden size. Default: 768."""
    heads: PositiveInt | None = None
    """The number of attention heads. Default: `hidden` / 64."""
    mlp: Annotated[int, Field(ge=1, le=4 * MAX_WIDTH), Integer] | None = None
    """The MLP's intermediate size. Default: 4 times `hidden`, or 1.5 times in `modern` and `ultrabert`."""
    max_positions: Annotated[int, Field(ge=1, le=MAX_LENGTH), Integer] | None = None
    """The longest sequence that the model accepts. Default: 512, or the longest `data.seq_len` if that is more.
    With `init_from`, a larger value than that model's extends its positions."""
    export_as: str | None = None
    """The `transformers` model type that `export` writes. Default: the family's. The `bert` family can also be
    exported as `roberta`, `xlm-roberta` or `camembert`. `none` gives up the export, and so allows properties that no
    `transformers` class has."""
    norm: Norm | None = None
    """LayerNorm or RMSNorm."""
    pre_norm: bool | None = None
    """Normalise each sublayer's input and the last layer's output (pre-LN), instead of each residual sum (post-LN)."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of every norm."""
    embedding_norm: bool | None = None
    """Normalise the embeddings."""
    first_attention_norm: bool | None = None
    """Whether the first layer's attention has a norm. ModernBERT's has none, since it follows the embeddings' norm."""
    activation: Activation | None = None
    """The MLP's activation function."""
    gated_mlp: bool | None = None
    """Multiply the activation by a gate, which gives GeGLU with `gelu` and SwiGLU with `silu`."""
    attention_bias: bool | None = None
    """Biases in attention's projections."""
    mlp_bias: bool | None = None
    """Biases in the MLP, and in the projection of factorised embeddings."""
    norm_bias: bool | None = None
    """Biases in LayerNorm. RMSNorm has none."""
    lm_head_bias: bool | None = None
    """Biases in the LM head's dense layers."""
    logit_bias: bool | None = None
    """A bias in the projection onto the vocabulary."""
    kv_heads: PositiveInt | None = None
    """Grouped-query attention: the number of key and value heads, which must divide `heads`. Default: `heads`."""
    head_dim: Annotated[int, Field(ge=0, le=MAX_WIDTH), Integer] | None = None
    """The size of an attention head. 0 is `hidden` / `heads`."""
    scale_attention: bool | None = None
    """Divide attention scores by the square root of the head size, or of 3 times that with `c2p` and `p2c`."""
    positions: PositionKind | None = None
    """Learned position embeddings, rotary ones (RoPE), or `none`, which leaves positions to `relative_terms`."""
    relative_terms: Annotated[tuple[RelativeTerm, ...], Field(max_length=3), Listed] | None = None
    """The terms that [relative positions](models.md#relative-positions) add to attention scores: a `bias` for each head
    (T5, MPNet), and DeBERTa's content-to-position (`c2p`) and position-to-content (`p2c`) terms. `[]` is none."""
    relative_bucketing: Bucketing | None = None
    """Whose rule puts distances into buckets: `t5`'s, which MPNet has too, or `deberta`'s."""
    relative_buckets: Annotated[int, Field(ge=0, le=MAX_WIDTH), Integer] | None = None
    """The number of buckets: in all for `t5`, and on each side for `deberta`, where 0 gives each distance its own."""
    relative_distance: Annotated[int, Field(ge=1, le=MAX_LENGTH), Integer] | None = None
    """The distance from which on all share one bucket."""
    relative_norm: bool | None = None
    """Normalise the buckets' embeddings, which `c2p` and `p2c` use."""
    share_relative_projections: bool | None = None
    """Project the buckets' embeddings with each layer's query and key weights, instead of weights of their own."""
    conv_kernel: Annotated[int, Field(ge=0, le=63), Integer] | None = None
    """The width of DeBERTa-v2's convolution beside the first layer: an odd number of tokens, or 0 for none."""
    conv_activation: ConvActivation | None = None
    """That convolution's activation function."""
    rope_theta: Annotated[Theta | None, BY_PHASE] = None
    """RoPE's base in global layers. It may differ from that of `init_from`."""
    local_rope_theta: Annotated[Theta | None, BY_PHASE] = None
    """RoPE's base in local layers. It may differ from that of `init_from`. Default: the family's, or `rope_theta`."""
    window: Annotated[Annotated[int, Field(ge=0, le=2 * MAX_LENGTH), Integer] | None, BY_PHASE] = None
    """The sliding window of local layers: a token attends to itself and to `window` // 2 tokens on each side. 0 makes
    every layer global. It may differ from that of `init_from`."""
    layer_types: Annotated[LayerTypes | None, BY_PHASE] = None
    """Which layers have the `window`: a list of `global` and `local`, which is repeated over the encoder's layers. It
    may differ from that of `init_from`. Default: `global,local,local`, or `local,local,global` in `ultrabert`."""
    token_types: Annotated[int, Field(ge=0, le=MAX_WIDTH), Integer] | None = None
    """The number of token type (segment) embeddings."""
    embedding_size: Annotated[int, Field(ge=0, le=MAX_WIDTH), Integer] | None = None
    """Factorised embeddings: their width, from which they are projected to `hidden`. 0 is no projection."""
    lm_head: LMHeadKind | None = None
    """What precedes the projection onto the vocabulary: a dense layer with its activation and a norm (`dense_norm`),
    two dense layers with their activations (`two_layer`), or nothing (`none`)."""
    lm_head_size: Annotated[int, Field(ge=0, le=4 * MAX_WIDTH), Integer] | None = None
    """The width between the layers of a `two_layer` head. 0 is `hidden`."""
    head_activation: Activation | None = None
    """The LM head's activation function. Default: the family's, or `activation`."""
    tie_embeddings: bool | None = None
    """Use the word embeddings as the projection onto the vocabulary."""
    scale_logits: bool | None = None
    """Divide the input of that projection by the square root of its width, as T5 1.0 does."""
    layer_groups: Annotated[int, Field(ge=0, le=MAX_LAYERS), Integer] | None = None
    """ALBERT's sharing: split the layers into this many consecutive groups, each of which repeats one layer's weights.
    0 shares nothing."""
    layers_per_group: Annotated[int, Field(ge=1, le=MAX_LAYERS), Integer] | None = None
    """With `layer_groups`, the number of distinct layers that each group repeats in turn."""
    dropout: Annotated[BelowOne, BY_PHASE] = 0.1
    """The dropout rate for embeddings, attention weights and each sublayer's output. With `init_from`, the default is
    that model's."""
    kernels: Annotated[Literal["auto", "triton", "torch"], OPERATIONAL] = "auto"
    """`auto` uses our Triton kernels on a GPU and our C++ kernels on a CPU. `torch` uses plain PyTorch for attention,
    matmuls and norms. `triton` on a CPU runs in Triton's interpreter."""
    init_from: Annotated[str | None, ChangeRule(between_ranks=True)] = None
    """Start from this encoder's shape and weights: a Hugging Face name or folder, a Megatron checkpoint, or a run."""
    new_tokenizer: bool = False
    """Adapt the `init_from` model to the data's tokenizer. Tokens in both vocabularies keep their embeddings, and a
    new token's embedding is made from those of its pieces. A tokenizer that only extends the model's doesn't need
    this."""
    grow: bool = False
    """Start a deeper or wider model from the weights of `init_from`. `layers`, `hidden`, `heads`, `kv_heads` and `mlp`
    may then be larger than that model's. See [Growing a model](continuing.md#growing-a-model)."""
    init_step: PositiveInt | None = None
    """If `init_from` is a run, the step of the checkpoint to start from. Default: its last."""
    init_with: Annotated[list[Literal["decoder", "optimizer", "data"]], Listed] = []
    """If `init_from` is a run, what else to take: its `decoder`, its `optimizer` state, its place in the `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.init_step or self.init_with or self.new_tokenizer:
            require(bool(self.init_from), "model.init_step, init_with and new_tokenizer need model.init_from")
        require(not self.grow or bool(self.init_from), "model.grow needs a smaller model in model.init_from")
        require(self.window != 1, "model.window=1 lets a token see only itself. Set 2 or more, or 0 for no window")
        return self


# The settings of `model` that describe the encoder, and that `model.init_from` therefore decides.
SHAPE_SETTINGS = tuple(takewhile(lambda name: name != "dropout", ModelConfig.model_fields))
PROPERTY_SETTINGS = SHAPE_SETTINGS[SHAPE_SETTINGS.index("norm") :]  # those whose defaults are in the family's row
GROWN_SETTINGS = ("layers", "hidden", "heads", "mlp")  # the sizes that `model.grow` can raise, besides `kv_heads`


@dataclass(frozen=True)
class DecoderRules:
    """What a kind of decoder means for the other settings, and so for the batches. Its layers are in `model/`."""

    unmasks: bool = True  # it takes `decoder.unmask` and `decoder.mix`; otherwise it predicts every target
    is_seq2seq: bool = False  # it writes a target text, and is exported with the encoder


# Only the kinds whose rules differ from BPDec's.
DECODER_RULES = {"emd": DecoderRules(unmasks=False), "cross": DecoderRules(unmasks=False, is_seq2seq=True)}


class DecoderConfig(Section):
    """The layers that follow the encoder in pretraining."""

    by_phase = True

    kind: str = "bpdec"
    """`bpdec`, `emd` (DeBERTa's decoder), `cross` (an encoder-decoder), or a custom layer as `module:name`."""
    layers: Annotated[int, Field(ge=0, le=MAX_LAYERS), Integer] = 2
    """The number of decoder layers (for `emd`, of passes through its one layer). 0 trains the encoder alone. For `rtd`
    the decoder is the generator's, and there is none unless you give this or `kind`."""
    unmask: Annotated[list[Share], Listed] | None = None
    """For each decoder layer, the share of the hidden keys (see `objective.hide`) that it may attend to. Default: 0.5
    in the first half of the layers, then 1."""
    mix: Share = 0.8
    """The probability that a target is predicted from the decoder's output instead of the encoder's. It is always 1
    for `emd` and `cross`."""
    mix_by: Literal["token", "sequence", "blend"] = "token"
    """Draw decoder or encoder for each `token` or each `sequence`, or `blend` their outputs with the weight `mix`."""

    @property
    def rules(self) -> DecoderRules:
        return DECODER_RULES.get(self.kind, DecoderRules())

    @property
    def shares(self) -> list[float]:
        """`unmask` with its default filled in: one share for each decoder layer that has its own key limits."""
        layers = self.layers if self.rules.unmasks else 0
        return self.unmask or [0.5 if layer < layers // 2 else 1.0 for layer in range(layers)]

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        if isinstance(given, dict) and not DECODER_RULES.get(str(given.get("kind")), DecoderRules()).unmasks:
            return {"mix": 1} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.rules.unmasks:
            require(not self.unmask, f"decoder.kind={self.kind} does no unmasking. Remove decoder.unmask")
            require(self.mix == 1, f"decoder.kind={self.kind} predicts every target. Remove decoder.mix")
            require(self.layers > 0, f"decoder.kind={self.kind} needs decoder.layers of at least 1")
        elif self.unmask is not None:
            sizes = f"decoder.unmask has {len(self.unmask)} shares but decoder.layers is {self.layers}"
            require(len(self.unmask) == self.layers, f"{sizes}: give one for each")
        return self


_RATE = ("rate", "initial_rate", "rate_steps")
_UNIT = ("unit", "ngram_words", "span_words", "span_p")
# For each kind of objective, the settings that it reads and that some other kind doesn't.
SETTINGS_OF_KIND = {
    "mlm": (*_RATE, *_UNIT, "mask_share", "random_share"),
    "rtd": (*_RATE, *_UNIT, "mask_share", "random_share"),
    "permutation": (*_RATE, *_UNIT),
    "causal": ("direction",),
    "prefix": ("suffix",),
    "span": (*_RATE, "mean_span"),
    "cm3": ("most_spans",),
}
SETTINGS_OF_CUSTOM = ("growth",)
XLNET_DEFAULTS = {"rate": 1 / 6, "unit": "window", "ngram_words": 5}
DEFAULTS_OF_KIND: dict[str, dict[str, Any]] = {
    "permutation": XLNET_DEFAULTS,
    "rtd": {"mask_share": 1, "random_share": 0},
}


class OneObjective(Section):
    by_phase = True

    kind: str = "mlm"
    """`mlm`, `rtd` ([replaced-token detection](detection.md)), `permutation`, `causal`, `prefix`, `span`, `cm3`, or a
    custom function as `module:name`."""
    rate: Share = 0.15
    """The masking rate: the share of non-special tokens that are prediction targets. For `permutation` the default is
    1/6. Validation uses this rate even while `initial_rate` applies to training."""
    initial_rate: Share | None = None
    """The masking rate at step 1, from which it moves linearly to `objective.rate`. Default: a constant rate."""
    rate_steps: Annotated[StepsOrShare, Field(gt=0)] | None = None
    """How long the masking rate takes to reach `objective.rate`: steps, or a share of the run. Default: all of it."""
    mask_share: Share = 0.8
    """The share of targets whose input is replaced by the mask token. For `rtd` the default is 1."""
    random_share: Share = 0.1
    """The share of targets whose input is replaced by a random token. The remaining targets keep their input. For
    `rtd` the default is 0."""
    unit: Literal["token", "word", "ngram", "span", "window"] = "token"
    """What is masked together: a `token`, a `word`, several words (`ngram` or `span`), or consecutive tokens as in
    XLNet (`window`). For `permutation` the default is `window`."""
    ngram_words: SmallCount = 3
    """The most words in an `ngram` unit, or tokens in a `window` unit. Length n is drawn with a probability
    proportional to 1/n. For `permutation` the default is 5."""
    span_words: SmallCount = 10
    """With `unit=span`, the longest span in words."""
    span_p: Share = 0.2
    """With `unit=span`, the parameter of the geometric distribution of lengths. A smaller one makes longer spans."""
    direction: Literal["forward", "backward", "both"] = "forward"
    """The reading direction of the `causal` objective: `forward`, `backward` or `both`."""
    suffix: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The largest share of a sequence that the `prefix` objective predicts."""
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """The mean length in tokens of the spans that the `span` objective corrupts."""
    most_spans: SmallCount = 5
    """The most spans that the `cm3` objective moves to the end of a sequence."""
    growth: Annotated[float, Field(ge=1, le=16)] = 1.0
    """The largest factor by which a custom objective may lengthen a sequence."""
    mode_token: str | None = None
    """A special token that replaces `[CLS]`, so that the model can tell the objectives of a mixture apart."""
    head: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """In a mixture, the name of this objective's LM head. Objectives with the same name share a head. Those
    without one share the head `default`."""
    distill: bool = True
    """Whether this objective's targets learn from `distill.teacher`, if there is one."""

    @property
    def highest_rate(self) -> float:
        return max(self.rate, self.initial_rate or 0)

    def unused_settings(self) -> list[str]:
        """The settings that differ from their defaults, although this kind of objective doesn't read them."""
        defaults = OneObjective(kind=self.kind)
        specific = set(SETTINGS_OF_CUSTOM).union(*SETTINGS_OF_KIND.values())
        unread = specific.difference(SETTINGS_OF_KIND.get(self.kind, SETTINGS_OF_CUSTOM))
        return sorted(name for name in unread if getattr(self, name) != getattr(defaults, name))

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return DEFAULTS_OF_KIND.get(str(given.get("kind")), {}) | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind not in SETTINGS_OF_KIND and not is_custom(self.kind):
            choices = f"{', '.join(SETTINGS_OF_KIND)}, or a custom function as module:name"
            raise ValueError(f"objective.kind can't be {self.kind[:100]!r}: choose {choices}")
        total = self.mask_share + self.random_share
        require(total <= 1 + 1e-9, "objective.mask_share and objective.random_share add up to more than 1")
        if self.rate_steps:
            require(self.initial_rate is not None, "objective.rate_steps needs an objective.initial_rate to start from")
        return self


class MixtureComponent(OneObjective):
    share: PositiveFloat = 1.0


class ObjectiveConfig(OneObjective):
    """What the model predicts. A target is a token that it must predict."""

    hide: Literal["targets", "mask", "none"] = "targets"
    """The hidden keys, which are the tokens that the encoder can't attend to: all `targets`, only the `mask` tokens,
    or `none`, as in BERT. For `rtd` they are the generator's, and the default is `none`."""
    handover: Annotated[StepsOrShare, TUNABLE] = 0.1
    """The length of the hand-over at the end of the run: steps, or a share of the run. A hand-over step trains the
    encoder as it will run after export, with no hidden keys and no decoder. 0 turns off all hand-over steps, those of
    `handover_every` too, which gives the paper's method."""
    handover_every: Annotated[NonNegativeInt, TUNABLE] = 20
    """Every Nth step before the final hand-over is a hand-over step too, so that a mid-run checkpoint can be exported.
    These steps begin after a tenth of the run, or after step 1,000 if that is sooner. 0 turns them off."""
    static_copies: Annotated[int, Field(ge=0, le=1 << 16), Integer, OffIfNull] = 0
    """Static masking: the number of fixed masks (and pairs) for each sample, which the epochs use in turn. BERT has
    10. 0 is dynamic masking."""
    pair: Literal["none", "nsp", "sop"] = "none"
    """Add next-sentence prediction (`nsp`) or sentence-order prediction (`sop`). It needs a `data.format` of pairs."""
    mixture: Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], MixtureComponent], Field(max_length=64)] = {}
    """Several objectives, each with a share of the samples: `{mlm: 3, causal: 1}`. An entry may also hold its own
    values of the settings from `kind` to `mode_token`: `{long: {kind: span, mean_span: 12, share: 1}, mlm: 3}`."""
    export_head: str | None = None
    """If a mixture has several LM heads, the name of the one that `export` writes."""
    discriminator_weight: Annotated[PositiveFloat, TUNABLE, BY_PHASE] = 10.0
    """For `rtd`, the weight of the discriminator's loss. The generator's has the weight 1. DeBERTa-v3's code has 10,
    and ELECTRA's has 50."""

    @property
    def detects(self) -> bool:
        """Whether this is replaced-token detection."""
        return self.kind == "rtd"

    @property
    def components(self) -> dict[str, MixtureComponent]:
        """The mixture's components by name. A single objective is a mixture of one."""
        if self.mixture:
            return self.mixture
        only = MixtureComponent(**{name: getattr(self, name) for name in OneObjective.model_fields})
        return {"own" if is_custom(self.kind) else "generator" if self.detects else self.kind: only}

    @property
    def is_masked_lm(self) -> bool:
        return all(component.kind == "mlm" for component in self.components.values())

    @property
    def hides_keys(self) -> bool:
        kinds = [component.kind for component in self.components.values()]
        return self.hide != "none" and any(kind in ("mlm", "rtd") or is_custom(kind) for kind in kinds)

    def overridden_settings(self) -> list[str]:
        """The settings that are given for the whole mixture, although every component has another value."""
        others = (OneObjective(kind=self.kind), *self.components.values())
        names = OneObjective.model_fields
        return [name for name in names if all(getattr(self, name) != getattr(other, name) for other in others)]

    @model_validator(mode="before")
    @classmethod
    def _components_inherit(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("mixture") or {}, dict):
            return given
        shared = {name: value for name, value in given.items() if name in OneObjective.model_fields}
        components = {}
        for name, entry in (given.get("mixture") or {}).items():
            if not isinstance(entry, dict):
                entry = {} if entry is None else {"share": entry}
            components[name] = shared | ({"kind": name} if name in SETTINGS_OF_KIND else {}) | entry
            require("kind" in components[name], f"objective.mixture's `{name}` needs a `kind`")
        kind = given.get("kind", "mlm")
        if components and "rtd" in (kind, *(component["kind"] for component in components.values())):
            raise ValueError("rtd can't be in a mixture. For it alone, set objective.kind=rtd objective.mixture=null")
        if components and kind not in ["mlm", *(component["kind"] for component in components.values())]:
            raise ValueError(f"objective.kind={kind} is not in the mixture. For it alone, set objective.mixture=null")
        return ({"hide": "none"} if kind == "rtd" else {}) | given | {"mixture": components}


class GeneratorConfig(Section):
    """The generator of [replaced-token detection](detection.md). It has the encoder's properties, and the settings
    `decoder.*` and `objective.hide` apply to it."""

    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), Integer] | None = None
    """Its number of layers. Default: half of the encoder's, as in DeBERTa-v3."""
    hidden: Annotated[int, Field(ge=1, le=MAX_WIDTH), Integer] | None = None
    """Its hidden size. Its heads and its MLP shrink in proportion. Default: the encoder's."""
    sharing: Literal["gdes", "plain"] = "gdes"
    """How it shares its embeddings with the encoder. With `gdes` (DeBERTa-v3), the discriminator's gradient is stopped
    before it reaches them. With `plain` (ELECTRA), both networks train them."""
    init_from: Annotated[str | None, ChangeRule(between_ranks=True)] = None
    """With `model.init_from`, the masked LM to continue as the generator. Default: the generator of that run or
    export if it has one, and otherwise a new one."""


class DistillConfig(Section):
    """Knowledge distillation from a frozen teacher, at the targets only."""

    teacher: Annotated[str | None, LOCAL_PATH, BY_PHASE] = None
    """The teacher: a Hugging Face name or folder, a Megatron checkpoint, or a run. It must have the same tokenizer."""
    weight: Annotated[Share, TUNABLE, BY_PHASE] = 0.5
    """The weight of the KL divergence from the teacher in the loss. The cross-entropy has the rest."""
    temperature: Annotated[PositiveFloat, TUNABLE, BY_PHASE] = 1.0
    """The softmax temperature of both models in the KL divergence."""


CPU_MICRO_BATCH = 32  # the default on a CPU, where a larger micro-batch is no faster


class TrainConfig(Section):
    """A run's budget is one of `steps`, `tokens` and `epochs`. With [phases](recipes.md#phases), each has its own, and
    one that is given here is divided among them in proportion to those."""

    by_phase = True

    steps: Annotated[PositiveInt, Count, BUDGET] = 100_000
    """The budget in optimizer steps. The learning rate schedule spans it."""
    tokens: Annotated[Tokens | None, BUDGET] = None
    """The budget in tokens, such as `50B`. Special tokens count, and padding doesn't."""
    epochs: Annotated[Annotated[float, Field(gt=0, le=MAX_EPOCHS)] | None, BUDGET] = None
    """The budget in epochs. An epoch of a blend is as many samples as its datasets have together."""
    global_batch: BatchSize = 256
    """The global batch size: the samples in one optimizer step, over all ranks."""
    batch_tokens: Tokens | None = None
    """The global batch size in tokens, such as `4M`. It sets `global_batch` to this over `data.seq_len`."""
    initial_batch: Duration = 0
    """Start with this smaller batch: samples, tokens, or a share of the global batch size. 0 keeps it constant."""
    batch_increment: Duration = 0
    """How much the batch grows at a time, in the same units. Default: `initial_batch`."""
    batch_rampup: Duration = 0
    """How long the batch takes to reach its full size: steps, tokens, epochs, or a share of the budget. It spends
    equally many steps at each size."""
    micro_batch: Annotated[PositiveInt | Literal["auto"] | None, STICKY_OPERATIONAL, BY_PHASE] = None
    """The micro-batch size: the most samples that a rank processes at once. Gradient accumulation makes up the global
    batch size, so this changes only speed, memory and rounding. `auto` is the largest that fits in memory. Default:
    `auto` on a GPU. On a CPU it is 32, or fewer if those can't fit."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], TUNABLE] = "auto"
    """`fp32`, or mixed precision in `bf16` or `fp16`. `auto` is bf16 where the GPU or CPU has it in hardware, fp16 on
    an older GPU, and otherwise fp32."""
    recompute: Annotated[bool, OPERATIONAL, BY_PHASE] = False
    """Activation checkpointing: save memory by recomputing each layer in the backward pass."""
    compile: Annotated[Literal["auto"] | bool, OPERATIONAL] = "auto"
    """Fuse each layer's small operations with `torch.compile`. `auto` does so on a GPU only."""
    profile: Annotated[StepRange | None, OPERATIONAL] = None
    """A range of steps to profile, such as `10-12`. Each rank writes a trace to `profile/` in the run's folder."""
    validate_every: Annotated[Interval, OPERATIONAL, BY_PHASE] = 1000
    """Steps, tokens or epochs between validations. The run also validates before its first step, and at the end of
    each phase. 0 turns all off."""
    validate_rows: Annotated[PositiveInt, replace(TUNABLE, in_study=True), BY_PHASE] = 1024
    """The most samples to validate on. The samples and their masks are the same every time, and for every seed."""

    @property
    def budget(self) -> Amount:
        if self.tokens or self.epochs:
            return Amount(self.tokens, "tokens") if self.tokens else Amount(self.epochs or 0, "epochs")
        return Amount(self.steps, "steps")

    @model_validator(mode="before")
    @classmethod
    def _one_of_each_group(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for group in ALTERNATIVES:
            stated = [name for name in group if given.get(name.removeprefix("train.")) is not None]
            require(len(stated) < 2, f"give only one of {' and '.join(stated)}")
        is_in_tokens = re.fullmatch(r"[\d.]+\s*([kmb]|[kmb]?\s*tok\w*)", str(given.get("global_batch")).lower())
        require(not is_in_tokens, "train.global_batch counts samples. Give a size in tokens as train.batch_tokens")
        return {
            name: value for name, value in given.items() if value is not None or name not in ("steps", "global_batch")
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        for size in (self.initial_batch, self.batch_increment):
            require(getattr(size, "unit", "") != "epochs", "a batch size can't be given in epochs")
        if self.initial_batch:
            require(bool(self.batch_rampup), "train.initial_batch needs train.batch_rampup, the time to grow in")
        return self

    def micro_batch_on(self, gpu: bool) -> int | Literal["auto"]:
        """`micro_batch`, or its default for that kind of device."""
        return self.micro_batch or ("auto" if gpu else CPU_MICRO_BATCH)


class OptimizerConfig(Section):
    name: Annotated[str, ChangeRule(sticky=True)] = "adamw"
    """The optimizer: `adamw`, `stable_adamw` (AdamW with update clipping), `muon`, or `lamb` (for very large batch
    sizes)."""
    lr: Annotated[NonNegativeFloat, TUNABLE, BY_PHASE] = 1e-4
    """The peak learning rate."""
    schedule: Annotated[Literal[DecayShape, "constant", "wsd"], TUNABLE, BY_PHASE] = "linear"
    """How the learning rate decays after the warm-up: `linear`, `cosine`, `1-sqrt` (one minus the square root of the
    progress), `constant`, or `wsd` (warmup-stable-decay), which stays at the peak until its cooldown."""
    warmup: Annotated[Duration, TUNABLE, BY_PHASE] = 0.06
    """The length of the warm-up: steps (`500`), tokens (`3B`), epochs (`0.5 epochs`), or a share of the schedule
    (`0.06`)."""
    cooldown: Annotated[Duration, TUNABLE, BY_PHASE] = 0.1
    """The length of the final decay of `wsd`, in the same units."""
    cooldown_shape: Annotated[DecayShape, TUNABLE, BY_PHASE] = "linear"
    """The shape of that decay: `linear`, `cosine` or `1-sqrt`."""
    final_lr: Annotated[NonNegativeFloat, TUNABLE, BY_PHASE] = 0.0
    """The learning rate that the schedule decays towards."""
    clip: Annotated[NonNegativeFloat, OffIfNull, TUNABLE, BY_PHASE] = 1.0
    """Gradient clipping: the largest global gradient norm. 0 turns clipping off."""
    betas: Annotated[tuple[BelowOne, BelowOne], Listed, TUNABLE, BY_PHASE] = (0.9, 0.98)
    """Adam's betas: the decay rates of the first and second moments."""
    eps: Annotated[PositiveFloat, TUNABLE, BY_PHASE] = 1e-6
    """Adam's epsilon, which is added to the square root of the second moment."""
    weight_decay: Annotated[NonNegativeFloat, OffIfNull, TUNABLE, BY_PHASE] = 0.01
    """Decoupled weight decay. It is not applied to biases or norms."""
    muon_rms: Annotated[PositiveFloat, TUNABLE, BY_PHASE] = 0.2
    """The RMS of Muon's update to a matrix, as a multiple of the learning rate. 0.2 is about that of AdamW's update.
    It scales the step of Muon's matrices, and not that of the other weights or the weight decay."""
    muon_momentum: Annotated[BelowOne, TUNABLE, BY_PHASE] = 0.95
    """The decay rate of Muon's Nesterov momentum."""
    muon_iterations: Annotated[int, Field(ge=1, le=100), TUNABLE, BY_PHASE] = 5
    """The Newton-Schulz iterations with which Muon orthogonalizes an update. Fewer are faster and less exact."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.final_lr <= self.lr, "optimizer.final_lr is above optimizer.lr")
        return self


class ParallelConfig(Section):
    """The data-parallel size is the world size divided by `tensor` and `pipeline`."""

    tensor: Annotated[PositiveInt, OPERATIONAL, BY_PHASE] = 1
    """The tensor-parallel size: the ranks that split each layer's heads and MLP, and the vocabulary."""
    sequence: Annotated[bool, OPERATIONAL, BY_PHASE] = False
    """Sequence parallelism: the tensor-parallel ranks also split the tokens for norms, dropout and residuals."""
    pipeline: Annotated[PositiveInt, OPERATIONAL, BY_PHASE] = 1
    """The pipeline-parallel size: the number of stages, which run the 1F1B schedule."""
    zero: Annotated[int, Field(ge=1, le=3), OPERATIONAL, BY_PHASE] = 1
    """The ZeRO stage: shard the optimizer state (1), the gradients too (2), or the weights too (3)."""
    offload: Annotated[bool, OPERATIONAL, BY_PHASE] = False
    """Keep the optimizer state on the CPU, and run the optimizer step there."""


class CheckpointConfig(Section):
    every: Annotated[Interval, STICKY_OPERATIONAL, BY_PHASE] = 1000
    """Steps, tokens or epochs between checkpoints. 0 turns these saves off. A run always saves when it ends or stops,
    and it keeps the last checkpoint of every phase."""
    minutes: Annotated[PositiveFloat | None, STICKY_OPERATIONAL] = None
    """Also save when this many minutes have passed since the last checkpoint."""
    background: Annotated[bool, STICKY_OPERATIONAL] = True
    """Asynchronous saving: keep training while a thread writes. Each rank then holds a copy of its part of the
    checkpoint in CPU memory."""
    keep: Annotated[PositiveInt | None, STICKY_OPERATIONAL] = 3
    """How many of the newest checkpoints to keep. `null` keeps them all."""
    milestones: Annotated[list[PositiveInt], Listed, STICKY_OPERATIONAL] = []
    """Steps at which to save a checkpoint that is never removed."""
    keep_best: Annotated[NonNegativeInt, STICKY_OPERATIONAL] = 0
    """Also save and keep this many checkpoints with the best validation results. Each phase starts the ranking anew."""
    best_metric: Annotated[ValidationMetric, STICKY_OPERATIONAL] = "valid_export_loss"
    """The [metric](training.md#metrics) that ranks them: the lowest loss, or the highest `valid_mask_accuracy`. For
    `rtd` the default is `valid_loss`."""


def _as_tasks(value: Any) -> Any:
    """Takes names alone too, and gives each task's settings their dotted names."""
    tasks = value if isinstance(value, dict) else dict.fromkeys(map(str, as_list(value)))
    is_well_formed = all(isinstance(block, dict | None) for block in tasks.values())
    require(is_well_formed, "score.tasks takes names, or `name:` lines with settings beneath them")
    return {name: flatten_settings(block or {}, f"The task {name}") for name, block in tasks.items()}


Tasks = Annotated[dict[str, dict[str, Any]], BeforeValidator(_as_tasks)]
Paths = Annotated[list[str], BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value or [])]


class ScoreConfig(Section):
    """[Scores during training](scoring.md#scores-during-training), which a separate process or job computes."""

    tasks: Annotated[Tasks, STICKY_OPERATIONAL] = {}
    """The [tasks](scoring.md#lists-of-tasks) to score at each checkpoint: names, or each name with its settings."""
    data: Annotated[Paths, STICKY_OPERATIONAL] = []
    """The folders in which to look for the tasks' files."""
    at: Annotated[Literal["checkpoints", "milestones"], STICKY_OPERATIONAL] = "checkpoints"
    """Score all `checkpoints`, or only the `milestones` and the last checkpoint of each phase."""
    backlog: Annotated[NonNegativeInt, STICKY_OPERATIONAL] = 4
    """The most checkpoints that stay on the disk, beyond `checkpoint.keep`, because they have yet to be scored."""
    start: Annotated[bool, OPERATIONAL] = True
    """Start the scorer after each save. With `false`, run `megabpdec score` yourself."""
    threads: Annotated[SmallCount, OPERATIONAL] = 1
    """The CPU threads of a scorer on rank 0's machine."""
    gpu: Annotated[Annotated[int, Field(ge=0, le=1000), Integer] | None, OPERATIONAL] = None
    """The number of a spare GPU there, for the scorer. Default: it uses the CPU, and takes no memory from training."""
    slurm: Annotated[dict[str, str | list[str]] | None, OPERATIONAL] = None
    """Submit the scorer as a SLURM job instead, with these of `partition`, `account`, `gpus_per_node`, `cpus_per_task`,
    `time` and `sbatch`. `megabpdec slurm` sets this from its own options."""


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1), OPERATIONAL] = "runs/default"
    """The run's folder, on a disk that all ranks share. It must be new or empty, or hold this run, which then resumes.
    Default: `runs/NAME`, where NAME is that of the preset or the config file."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63), Integer, replace(SAMPLE_ORDER, in_study=True)] = 0
    """The random seed for the initial weights, the order of samples, masking and dropout."""
    start_phase: str | None = None
    """Leave out the phases before this one, as in a [branch](recipes.md#branching-off) from `model.init_from`."""
    stop_step: Annotated[PositiveInt | None, OPERATIONAL] = None
    """Save and exit after this step. The learning rate schedule is unchanged."""
    stop_minutes: Annotated[PositiveFloat | None, OPERATIONAL] = None
    """Save and exit when the command has run for this many minutes."""
    timeout_minutes: Annotated[PositiveFloat, Field(le=1e6), OPERATIONAL] = 5
    """End the job if, for this many minutes, a rank doesn't respond or no rank completes a micro-batch."""
    patience_minutes: Annotated[PositiveFloat, Field(le=1e6), OPERATIONAL] = 60
    """The timeout that replaces `timeout_minutes` during start-up, the first step, a validation and a save."""
    track: Annotated[list[Literal["wandb", "mlflow"]], Listed, OPERATIONAL] = []
    """Also send the settings and each step's metrics to `wandb`, `mlflow` or both."""


class Config(Sections):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decoder: DecoderConfig = DecoderConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    generator: GeneratorConfig = GeneratorConfig()
    distill: DistillConfig = DistillConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    score: ScoreConfig = ScoreConfig()
    run: RunConfig = RunConfig()
    # For each phase, the sections in which it differs from the one before, as JSON values. See phases.py.
    phases: Annotated[dict[str, dict[str, dict[str, Any]]], Field(max_length=MAX_PHASES)] = {}

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_detection(cls, given: Any) -> Any:
        """The generator is a plain masked LM. As it improves, the discriminator's loss may rise, so that can't rank."""
        sections = given if isinstance(given, dict) else {}
        objective, decoder, checkpoint = (sections.get(name, {}) for name in ("objective", "decoder", "checkpoint"))
        if (
            not all(isinstance(each, dict) for each in (objective, decoder, checkpoint))
            or objective.get("kind") != "rtd"
        ):
            return given
        layers = {} if "kind" in decoder else {"layers": 0}
        return sections | {"decoder": layers | decoder, "checkpoint": {"best_metric": "valid_loss"} | checkpoint}

    @model_validator(mode="wrap")
    @classmethod
    def _with_batch_in_samples(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(given)
        if not config.train.batch_tokens:
            return config
        samples, seq_len = round(config.train.batch_tokens / config.data.seq_len), config.data.seq_len
        require(
            1 <= samples <= MAX_BATCH, f"train.batch_tokens must be 1 to {MAX_BATCH:,} times data.seq_len={seq_len}"
        )
        return config.updated("train", global_batch=samples)

    @model_serializer(mode="wrap")
    def _without_unused_alternatives(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """So that the dump reads back as this config."""
        sections = dump(self)
        if self.phases or self.train.budget.unit != "steps":
            sections["train"]["steps"] = None
        if self.train.batch_tokens:
            sections["train"]["global_batch"] = None
        return {name: section for name, section in sections.items() if section}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.run.start_phase:
            require(bool(self.model.init_from), "run.start_phase needs a model to start from, in model.init_from")
            require(not self.model.grow, "a grown model starts a recipe anew. Remove run.start_phase or model.grow")
        pair, kinds = self.objective.pair, {component.kind for component in self.objective.components.values()}
        if pair != "none" and not self.data.has_pairs:
            raise ValueError(f"objective.pair={pair} needs pairs. Set data.format=segment-pair or sentence-pair")
        require(pair not in self.objective.mixture, f"objective.mixture can't have a component named {pair}")
        if self.data.has_pairs and not self.objective.is_masked_lm:
            raise ValueError(f"data.format={self.data.format} is for objective.kind=mlm. Set it to full-sentences")
        if self.decoder.rules.is_seq2seq and not all(kind in ("span", "prefix") or is_custom(kind) for kind in kinds):
            raise ValueError(f"decoder.kind={self.decoder.kind} writes text. Set objective.kind=span or prefix")
        self._check_detection()
        return self

    def _check_detection(self) -> None:
        stated = [phase.get("objective", {}).get("kind", self.objective.kind) for phase in self.phases.values()]
        if any((kind == "rtd") != self.objective.detects for kind in stated):
            raise ValueError("rtd trains another model, so set objective.kind=rtd for the whole run and in no phase")
        if not self.objective.detects:
            return
        require(not is_custom(self.decoder.kind), "a generator can't have a custom decoder. Remove decoder.kind")
        require(not self.distill.teacher, "objective.kind=rtd can't have a teacher. Set distill.teacher=null")
        grows_decoder = self.model.grow and "decoder" in self.model.init_with
        require(not grows_decoder, "a grown model gets a new generator. Remove `decoder` from model.init_with")
        if self.generator.init_from:
            require(bool(self.model.init_from), "generator.init_from needs the discriminator in model.init_from")
            takes_more = self.model.grow or self.run.start_phase or set(self.model.init_with) - {"data"}
            require(not takes_more, "generator.init_from can't go with model.grow, model.init_with or run.start_phase")

    @property
    def needs_handover(self) -> bool:
        """Whether ordinary steps train the encoder and its head differently from how they run after export."""
        reads_decoder = self.decoder.layers > 0 and self.decoder.mix > 0
        is_as_exported = self.decoder.rules.is_seq2seq or self.objective.detects  # only a generator would need one
        return not is_as_exported and (self.objective.hides_keys or reads_decoder)

    @property
    def handover_steps(self) -> range:
        """The hand-over at the end of the run."""
        steps = self.train.steps
        length = in_steps(self.objective.handover, steps) if self.needs_handover else 0
        return range(max(0, steps - length) + 1, steps + 1)

    @property
    def early_handover_steps(self) -> range:
        """The single hand-over steps before that. Begun too early, they delay the model's first use of context."""
        every = self.objective.handover_every
        if not (every and self.needs_handover and self.objective.handover):
            return range(0)
        wait = min(self.train.steps // 10, 1000)
        return range((wait // every + 1) * every, self.handover_steps.start, every)

    def hands_over_at(self, step: int) -> bool:
        return step in self.handover_steps or step in self.early_handover_steps

    def updated(self, section: str, **values: Any) -> Self:
        """A copy with these values in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
