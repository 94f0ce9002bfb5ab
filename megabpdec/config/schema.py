"""What the sections are made of.

What a run reads.

The encoder, and where it starts from.

What follows the encoder in pretraining.

What is predicted.

How steps are taken.

Where a run lives, and when it saves and stops.

Every setting, with its type, default and meaning. docs/config.md is generated from this package.
"""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    StringConstraints,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

# A size past these is a typing error, and trying it would hang or exhaust the machine.
MAX_COUNT = 1 << 40
MAX_BATCH = 1 << 20
MAX_LENGTH = 1 << 20
MAX_LAYERS = 1024
MAX_WIDTH = 1 << 16


def _as_list(value: Any) -> Any:
    """Lets a command line say `949,50,1` or `5` where a list is meant, and `null` for an empty one."""
    return value.replace(",", " ").split() if isinstance(value, str) else [] if value is None else value


def _as_integer(value: Any) -> Any:
    """Reads `1e5` and `2.5e3` exactly."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,20}(\.\d{0,20})?[eE]\+?\d{1,2}", value):
        return format(Decimal(value), "f")
    return value


def _as_steps_or_share(value: Any, as_number: ValidatorFunctionWrapHandler) -> float:
    """The type keeps the meaning, in JSON and YAML too: an int counts steps, and a float is a share."""
    number = float(as_number(0 if value is None else value))
    if number > 1 and not number.is_integer():
        raise PydanticCustomError("steps_or_share", "It must be whole steps, or a share of at most 1.0")
    return number if 0 < number <= 1 and not str(value).strip().isdigit() else int(number)


def _as_range(value: Any) -> Any:
    return value.split("-") if isinstance(value, str) else value


Listed = BeforeValidator(_as_list)
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Integer = BeforeValidator(_as_integer)
OffIfNull = BeforeValidator(lambda value: 0 if value is None else value)
PositiveInt = Annotated[int, Field(ge=1, le=MAX_COUNT), Integer]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), Integer, OffIfNull]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH), Integer]
StepsOrShare = Annotated[
    float, Field(ge=0, le=MAX_COUNT), WrapValidator(_as_steps_or_share), PlainSerializer(lambda value: value)
]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_as_range)]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def in_steps(length: float, steps: int) -> int:
    """`length` is a `StepsOrShare`."""
    return length if isinstance(length, int) else round(length * steps)


def is_own(kind: str) -> bool:
    """Whether it names the user's own code."""
    return ":" in kind


def kind_or_own(key: str, *kinds: str) -> AfterValidator:
    def check(kind: str) -> str:
        is_known = kind in kinds or bool(re.fullmatch(r"\w+(\.\w+)*:\w+", kind))
        require(is_known, f"{key} can't be {kind[:100]!r}: choose {', '.join(kinds)}, or your own as module:name")
        return kind

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Sections(Section):
    def flat(self) -> dict[str, Any]:
        sections = self.model_dump(mode="json")
        return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}

    @property
    def given(self) -> set[str]:
        """The keys that were set, as opposed to those that have a default or a preset's value."""
        return {f"{name}.{key}" for name, section in self for key in section.model_fields_set}

    def with_given(self, keys: Collection[str]) -> Self:
        sections = {
            name: section.model_construct({key for key, _ in section if f"{name}.{key}" in keys}, **dict(section))
            for name, section in self
        }
        return self.model_copy(update=sections)


Blend = str | list[str] | dict[str, str | float]


class DataConfig(Section):
    train: Blend | None = None
    """A dataset's prefix, a glob or list of prefixes (weighted by size), or a blend: `30 a 70 b`, `{a: 30, b: 70}`."""
    valid: Blend | None = None
    """Held-out datasets, in the same forms. None of them may be in `data.train`."""
    split: Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=3), Listed] | None = None
    """Shares of each source's documents for training, validation and a part never read, such as `949,50,1`."""
    split_by: Literal["spread", "end"] = "spread"
    """Hold out documents from all over each source, or those at its end, as Megatron-LM does."""
    tokenizer: str | None = None
    """A folder or a Hugging Face name. By default, that of `model.init_from` or the one the dataset records."""
    seq_len: Annotated[int, Field(ge=3, le=MAX_LENGTH), Integer] = 512
    """Tokens in a row, special ones included."""
    format: Literal["full-sentences", "doc-sentences", "segment-pair", "sentence-pair"] = "full-sentences"
    """A row is one sequence, or holds one for each document, each pair of segments or each pair of sentences."""
    short_share: Share = 0.1
    """The share of documents whose segment pairs aim at a random length, so that short inputs are seen too."""
    skip: Annotated[list[StepRange], Listed] = []
    """Ranges of steps, such as `1200-1300`. The first step of each jumps over that many steps' data."""
    cache: str | None = None
    """The folder for large datasets' row indices and hashes. By default `megabpdec` in the user's cache folder."""

    @property
    def has_held_out(self) -> bool:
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


Family = Literal["bert", "megatron", "modern"]
Activation = Literal["gelu", "gelu_pytorch_tanh"]

# What `model.init_from` decides.
SHAPE_KEYS = ("family", "layers", "hidden", "heads", "mlp", "max_positions", "export_as")


class ModelConfig(Section):
    """Unset shapes come from `init_from`, or else take the defaults named here."""

    family: Family | None = None
    """`bert` (post-LN; the default), `megatron` (pre-LN) or `modern` (pre-LN, rotary, GeGLU, no biases)."""
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), Integer] | None = None
    """Encoder blocks. Default 12."""
    hidden: Annotated[int, Field(ge=1, le=MAX_WIDTH), Integer] | None = None
    """The width. Default 768."""
    heads: PositiveInt | None = None
    """Attention heads. Default: one for each 64 of the width."""
    mlp: Annotated[int, Field(ge=1, le=4 * MAX_WIDTH), Integer] | None = None
    """The MLP's width. Default: 4 times `hidden`, or 1.5 times in the `modern` family."""
    max_positions: Annotated[int, Field(ge=1, le=MAX_LENGTH), Integer] | None = None
    """The positions that the model has room for. Default: 512 or `data.seq_len` if more. May exceed `init_from`'s."""
    export_as: Literal["bert", "roberta", "xlm-roberta", "megatron-bert", "modernbert"] | None = None
    """The `transformers` model type. It follows the family; `bert` can also be `roberta` or `xlm-roberta`."""
    dropout: BelowOne = 0.1
    """The rate at every site: embeddings, attention weights, and each sublayer's output."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """`auto` is Triton on a GPU and C++ on a CPU, where `triton` runs in the interpreter. `torch` uses none of ours
    for attention, products or norms."""
    init_from: str | None = None
    """A Hugging Face name or folder, a Megatron checkpoint, or an earlier run. Sets the encoder's shape and weights."""
    new_tokenizer: bool = False
    """Move that model to the data's tokenizer. Shared tokens keep their rows, and others start from their pieces."""
    init_step: PositiveInt | None = None
    """Which kept step of that earlier run. By default its last."""
    init_with: Annotated[list[Literal["decoder", "optimizer", "data"]], Listed] = []
    """What else to take from that run: its `decoder`, its `optimizer` state, its place in the `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs_source = bool(self.init_step or self.init_with or self.new_tokenizer)
        require(bool(self.init_from) or not needs_source, "model.init_step, init_with and new_tokenizer need init_from")
        return self


DecoderKind = Literal["bpdec", "emd", "cross", "own"]
ALWAYS_READ = ("emd", "cross")  # the head has nothing else to read


class DecoderConfig(Section):
    kind: Annotated[str, kind_or_own("decoder.kind", "bpdec", "emd", "cross")] = "bpdec"
    """`bpdec`, DeBERTa's `emd`, `cross` for an encoder-decoder, or a layer of your own as `module:name`."""
    layers: Annotated[int, Field(ge=0, le=MAX_LAYERS), Integer] = 2
    """Decoder blocks, or the passes of `emd`. 0 trains the encoder alone."""
    unmask: Annotated[list[Share], Listed] | None = None
    """The share of hidden tokens that each layer sees. Default: 0.5 in the first half of the layers, then 1."""
    mix: Share = 0.8
    """The chance that a target is predicted from the decoder's output and not the encoder's. 1 for `emd`, `cross`."""
    mix_by: Literal["token", "sequence", "blend"] = "token"
    """Draw that for each target or each sequence, or take the weighted average."""

    @property
    def shares(self) -> list[float]:
        """One for each layer that has key limits of its own."""
        layers = 0 if self.kind in ALWAYS_READ else self.layers
        return self.unmask or [0.5 if layer < layers // 2 else 1.0 for layer in range(layers)]

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        return {"mix": 1} | given if isinstance(given, dict) and given.get("kind") in ALWAYS_READ else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind in ALWAYS_READ:
            require(not self.unmask, f"decoder.kind={self.kind} reveals nothing. Remove decoder.unmask")
            require(self.mix == 1, f"decoder.kind={self.kind} predicts every target. Remove decoder.mix")
            require(self.layers > 0, f"decoder.kind={self.kind} needs decoder.layers of at least 1")
        elif self.unmask is not None:
            require(
                len(self.unmask) == self.layers,
                f"decoder.unmask has {len(self.unmask)} shares but decoder.layers is {self.layers}: give one for each",
            )
        return self


Words = Annotated[int, Field(ge=1, le=1000), Integer]

_RATE = ("rate", "initial_rate", "rate_steps")
_UNIT = ("unit", "ngram_words", "span_words", "span_p")
# The keys that only some kinds read.
KEYS_OF = {
    "mlm": (*_RATE, *_UNIT, "mask_share", "random_share"),
    "permutation": (*_RATE, *_UNIT),
    "causal": ("direction",),
    "prefix": ("suffix",),
    "span": (*_RATE, "mean_span"),
    "cm3": ("most_spans",),
    "own": ("growth",),
}
KINDS = tuple(KEYS_OF)[:-1]
XLNET = {"rate": 1 / 6, "unit": "window", "ngram_words": 5}


class OneObjective(Section):
    kind: Annotated[str, kind_or_own("objective.kind", *KINDS)] = "mlm"
    """`mlm`, `permutation`, `causal`, `prefix`, `span`, `cm3`, or a function of your own as `module:name`."""
    rate: Share = 0.15
    """The share of ordinary tokens that are targets; 1/6 for `permutation`. Validation always uses it."""
    initial_rate: Share | None = None
    """The rate at step 1, from which it moves in a straight line to `objective.rate`. Default: it never changes."""
    rate_steps: Annotated[StepsOrShare, Field(gt=0)] | None = None
    """The step at which it gets there, or a share of the run. Default: the last step."""
    mask_share: Share = 0.8
    """The share of targets replaced by the mask token."""
    random_share: Share = 0.1
    """The share replaced by a random ordinary token. The rest stay as they are."""
    unit: Literal["token", "word", "ngram", "span", "window"] = "token"
    """What is chosen together: `token`, `word`, `ngram`, `span`, or `window`, which `permutation` has by default."""
    ngram_words: Words = 3
    """The longest n-gram, or a window's longest run of tokens (5 for `permutation`). Chances fall as 1/n."""
    span_words: Words = 10
    """The longest span drawn by `unit=span`, in words."""
    span_p: Share = 0.2
    """The parameter of its geometric length. A smaller one makes longer spans."""
    direction: Literal["forward", "backward", "both"] = "forward"
    """In which `causal` reads."""
    suffix: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The largest share of a sequence that `prefix` predicts."""
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """The mean length of a span that `kind=span` corrupts, in tokens."""
    most_spans: Words = 5
    """The most spans that `cm3` moves in one sequence."""
    growth: Annotated[float, Field(ge=1, le=16)] = 1.0
    """How many times longer your own objective may make a sequence."""
    mode_token: str | None = None
    """A special token that opens each sequence in place of `[CLS]`, to tell a mixture's members apart."""

    @property
    def highest_rate(self) -> float:
        return max(self.rate, self.initial_rate or 0)

    def idle_keys(self) -> list[str]:
        """Those that are set, and that this kind doesn't read."""
        defaults = OneObjective(kind=self.kind)
        idle = {key for keys in KEYS_OF.values() for key in keys} - {
            *KEYS_OF["own" if is_own(self.kind) else self.kind]
        }
        return sorted(key for key in idle if getattr(self, key) != getattr(defaults, key))

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        return XLNET | given if isinstance(given, dict) and given.get("kind") == "permutation" else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        total = self.mask_share + self.random_share
        require(total <= 1 + 1e-9, "objective.mask_share and objective.random_share add up to more than 1")
        if self.rate_steps:
            require(self.initial_rate is not None, "objective.rate_steps needs an objective.initial_rate to start from")
        return self


class MixtureComponent(OneObjective):
    share: PositiveFloat = 1.0


class ObjectiveConfig(OneObjective):
    hide: Literal["targets", "mask", "none"] = "targets"
    """Keys of a masked sequence that the encoder can't see: every target, only mask tokens, or none, as in BERT."""
    handover: StepsOrShare = 0.1
    """The last steps of the run, or a share of it, that are trained as stock tools will run the model: no key is
    hidden, and the head reads the encoder. 0 turns the whole hand-over off, which is the paper's method."""
    handover_every: NonNegativeInt = 20
    """One earlier step in so many is trained that way too, so that a checkpoint from the middle of the run can be
    exported. They begin after a tenth of the run, or after step 1,000 if that is sooner. 0: none."""
    static_copies: Annotated[int, Field(ge=0, le=1 << 16), Integer, OffIfNull] = 0
    """Fixed draws of each row's targets and pairs, which epochs take in turn. BERT has 10. 0 draws anew each time."""
    pair: Literal["none", "nsp", "sop"] = "none"
    """The sentence-level task: next-sentence or sentence-order prediction. It needs a `data.format` of pairs."""
    mixture: Annotated[
        dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], MixtureComponent], Field(max_length=64)
    ] = {}
    """Objectives that share the rows: `{mlm: 3, causal: 1}`, or by name, each with a `share` and keys from above."""

    @property
    def members(self) -> dict[str, MixtureComponent]:
        """By name. An objective that stands alone is a mixture of one."""
        name = "own" if is_own(self.kind) else self.kind
        return self.mixture or {
            name: MixtureComponent(**{key: getattr(self, key) for key in OneObjective.model_fields})
        }

    @property
    def is_masked_lm(self) -> bool:
        return all(member.kind == "mlm" for member in self.members.values())

    @property
    def hides_keys(self) -> bool:
        return self.hide != "none" and any(m.kind == "mlm" or is_own(m.kind) for m in self.members.values())

    def overridden_keys(self) -> list[str]:
        """Those that are set for all members, and that none takes. In a resolved config, each has every key."""
        usual = OneObjective(kind=self.kind)
        return [
            key
            for key in OneObjective.model_fields
            if all(getattr(self, key) != getattr(other, key) for other in (usual, *self.members.values()))
        ]

    @model_validator(mode="before")
    @classmethod
    def _members_inherit(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(mixture := given.get("mixture") or {}, dict):
            return given
        shared = {key: value for key, value in given.items() if key in OneObjective.model_fields}

        def whole(name: str, own: Any) -> dict[str, Any]:
            own = own if isinstance(own, dict) else {} if own is None else {"share": own}
            require(name in KINDS or "kind" in shared | own, f"objective.mixture's `{name}` needs a `kind`")
            return shared | ({"kind": name} if name in KINDS else {}) | own

        members, kind = {name: whole(name, own) for name, own in mixture.items()}, given.get("kind", "mlm")
        require(
            not members or kind in ["mlm", *(member["kind"] for member in members.values())],
            f"objective.kind={kind} is in no member of objective.mixture. For it alone, set objective.mixture=null",
        )
        return given | {"mixture": members}


CPU_MICRO_BATCH = 32  # the default there, since more rows are no faster


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    """The length of the schedule."""
    global_batch: BatchSize = 256
    """Rows in each step, over all ranks."""
    micro_batch: PositiveInt | Literal["auto"] | None = None
    """The most rows that a rank holds at once, or `auto`: the most that fit. It changes only speed, memory and
    rounding. By default `auto` on a GPU and 32 on a CPU; a resumed run keeps a value that it was given."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU or CPU that has it in hardware, fp16 on an older GPU, and otherwise fp32."""
    recompute: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: Literal["auto"] | bool = "auto"
    """Fuse each block's small operations with `torch.compile`. `auto` does so on a GPU."""
    profile: StepRange | None = None
    """Steps, such as `10-12`, of which each rank writes a profiler trace to `profile/` in the run's folder."""
    validate_every: NonNegativeInt = 1000
    """Steps between validations. There is also one before the first step, and one after the last. 0 turns them off."""
    validate_rows: PositiveInt = 1024
    """The most rows in a validation. They, and their masks, are the same every time and for every seed."""

    def micro_batch_on(self, gpu: bool) -> int | Literal["auto"]:
        """The setting, or its default for that kind of device."""
        return self.micro_batch or ("auto" if gpu else CPU_MICRO_BATCH)


class OptimizerConfig(Section):
    name: Literal["adamw", "lamb"] = "adamw"
    """LAMB is for very large batches."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "wsd"] = "linear"
    """What follows the warm-up. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    warmup: StepsOrShare = 0.06
    """Steps, such as `500`, or a share of `train.steps`, such as `0.06`."""
    cooldown: StepsOrShare = 0.1
    """How long `wsd` falls: steps, or a share of `train.steps`, which `1.0` is all of."""
    final_lr: NonNegativeFloat = 0.0
    """The rate that the schedule falls towards."""
    clip: Annotated[NonNegativeFloat, OffIfNull] = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    betas: Annotated[tuple[BelowOne, BelowOne], Listed] = (0.9, 0.98)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-6
    """Added to the root of the second moment."""
    weight_decay: Annotated[NonNegativeFloat, OffIfNull] = 0.01
    """Decoupled, and not applied to biases or norms."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.final_lr <= self.lr, "optimizer.final_lr is above optimizer.lr")
        return self


class ParallelConfig(Section):
    """Data parallelism takes the ranks that these leave."""

    tensor: PositiveInt = 1
    """Ranks that share each block's heads and MLP, and the vocabulary."""
    sequence: bool = False
    """Those ranks also share out the tokens for norms, dropout and residuals."""
    pipeline: PositiveInt = 1
    """Stages."""
    zero: Annotated[int, Field(ge=1, le=3)] = 1
    """Data ranks share out the optimizer state (1), the gradients too (2), or the weights too (3)."""
    offload: bool = False
    """Keep the optimizer's state, and run its step, on the CPU."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 1000
    """Steps between checkpoints. With 0, only the one that ends every run."""
    minutes: PositiveFloat | None = None
    """Also save once this long has passed since the last save."""
    background: bool = True
    """Train on while a thread writes. Each rank then holds a copy of its share of the checkpoint in main memory."""
    keep: PositiveInt | None = 3
    """How many of the newest to keep. `null` keeps them all."""
    milestones: Annotated[list[PositiveInt], Listed] = []
    """Steps that are saved and never removed."""


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1)] = "runs/default"
    """The run's folder, on a disk that all ranks share. By default `runs/` and the config's name.
    It must be new or empty, or hold this run."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63), Integer] = 0
    """Decides the initial weights, the order of rows, masks and dropout."""
    stop_step: PositiveInt | None = None
    """Save and exit after this step. The schedule is unchanged."""
    stop_minutes: PositiveFloat | None = None
    """Save and exit once this command has run so long."""
    timeout_minutes: Annotated[PositiveFloat, Field(le=1e6)] = 5
    """End the job if a rank gives no sign of life, or none gets through a micro-batch, within this time."""
    patience_minutes: Annotated[PositiveFloat, Field(le=1e6)] = 60
    """The time allowed without progress in start-up, the first step, a validation or a save."""
    track: Annotated[list[Literal["wandb", "mlflow"]], Listed] = []
    """Also send the settings and each step's metrics to `wandb`, `mlflow` or both."""


__all__ = [
    "SHAPE_KEYS",
    "Activation",
    "Blend",
    "Config",
    "DataConfig",
    "DecoderConfig",
    "DecoderKind",
    "Family",
    "MixtureComponent",
    "ObjectiveConfig",
    "ParallelConfig",
    "is_own",
]


class Config(Sections):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decoder: DecoderConfig = DecoderConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        pair, kinds = self.objective.pair, {member.kind for member in self.objective.members.values()}
        require(
            self.data.has_pairs or pair == "none",
            f"objective.pair={pair} needs pairs. Set data.format=segment-pair or sentence-pair",
        )
        require(pair not in self.objective.mixture, f"objective.mixture can't have a member named {pair}")
        require(
            not self.data.has_pairs or self.objective.is_masked_lm,
            f"data.format={self.data.format} is for objective.kind=mlm. Set data.format=full-sentences",
        )
        require(
            self.decoder.kind != "cross" or all(kind in ("span", "prefix") or is_own(kind) for kind in kinds),
            "decoder.kind=cross needs a text to write. Set objective.kind=span or prefix",
        )
        return self

    @property
    def needs_handover(self) -> bool:
        """Whether the encoder and its head are trained otherwise than a stock class will run them."""
        reads_decoder = self.decoder.layers > 0 and self.decoder.mix > 0
        return self.decoder.kind != "cross" and (self.objective.hides_keys or reads_decoder)

    @property
    def handover_steps(self) -> range:
        """The run's last steps, all of which are trained as a stock class will run the model."""
        steps = self.train.steps
        return range(max(0, steps - in_steps(self.objective.handover, steps) * self.needs_handover) + 1, steps + 1)

    @property
    def early_handover_steps(self) -> range:
        """Those before `handover_steps`. They wait a while, or they can delay the model's first use of context."""
        every = self.objective.handover_every if self.needs_handover and self.objective.handover else 0
        wait = min(self.train.steps // 10, 1000)
        return range((wait // every + 1) * every, self.handover_steps.start, every) if every else range(0)

    def hands_over_at(self, step: int) -> bool:
        return step in self.handover_steps or step in self.early_handover_steps

    def updated(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
