"""Every setting, with its type, default and meaning. docs/config.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)


def _as_list(value: Any) -> Any:
    """Lets a command line say `949,50,1` or `5` where a list is meant."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_range(value: Any) -> Any:
    return value.split("-") if isinstance(value, str) else value


Listed = BeforeValidator(_as_list)
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_as_range)]
Blend = str | list[str] | dict[str, str | float]
Family = Literal["bert", "megatron", "modern"]
Activation = Literal["gelu", "gelu_pytorch_tanh"]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _require_steps_or_share(value: float, key: str) -> None:
    _require(value < 1 or value == int(value), f"{key}={value} must be whole steps, or a share below 1")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class DataConfig(Section):
    train: Blend | None = None
    """A dataset's prefix, a glob or list of prefixes (weighted by size), or a blend: `30 a 70 b`, `{a: 30, b: 70}`."""
    valid: Blend | None = None
    """Held-out datasets, in the same forms."""
    split: Annotated[list[NonNegativeFloat], Listed, Field(min_length=2, max_length=3)] | None = None
    """Shares of each source's documents for training, validation and a part never read, such as `949,50,1`."""
    tokenizer: str | None = None
    """A folder or a Hugging Face name. By default, that of `model.init_from` or the one the dataset records."""
    seq_len: Annotated[int, Field(ge=3, le=1 << 20)] = 512
    """Tokens in a row, special ones included."""
    format: Literal["full-sentences", "doc-sentences"] = "full-sentences"
    """Documents that share a row form one sequence, or (`doc-sentences`) one sequence each."""
    skip: Annotated[list[StepRange], Listed] = []
    """Ranges of steps, such as `1200-1300`. The first step of each jumps over that many steps' data."""
    cache: str | None = None
    """The folder for large datasets' row indices. By default `megabpdec` in the user's cache folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(not (self.split and self.valid), "set data.valid or data.split, not both")
        _require(not self.split or self.split[0] > 0, "data.split leaves nothing to train on")
        _require(all(first <= last for first, last in self.skip), "each range in data.skip must run forwards")
        return self


class ModelConfig(Section):
    """Unset shapes come from `init_from`, or else take the defaults named here."""

    family: Family | None = None
    """`bert` (post-LN; the default), `megatron` (pre-LN) or `modern` (pre-LN, rotary, GeGLU, no biases)."""
    layers: PositiveInt | None = None
    """Encoder blocks. Default 12."""
    hidden: PositiveInt | None = None
    """The width. Default 768."""
    heads: PositiveInt | None = None
    """Attention heads. Default: one for each 64 of the width."""
    mlp: PositiveInt | None = None
    """The MLP's width. Default: 4 times `hidden`, or 1.5 times in the `modern` family."""
    max_positions: PositiveInt | None = None
    """The longest input of the exported model. Default: 512 or `data.seq_len`, whichever is more."""
    export_as: Literal["bert", "roberta", "xlm-roberta", "megatron-bert", "modernbert"] | None = None
    """The `transformers` model type. It follows the family; `bert` can also be `roberta` or `xlm-roberta`."""
    dropout: BelowOne = 0.1
    """The rate at every site: embeddings, attention weights, and each sublayer's output."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """Attention. `auto` is Triton on a GPU and C++ on a CPU, where `triton` runs in the interpreter."""
    init_from: str | None = None
    """A Hugging Face name or folder, or an earlier run or checkpoint. Sets the encoder's shape and weights."""
    init_step: PositiveInt | None = None
    """Which kept step of that earlier run. By default its last."""
    init_with: Annotated[list[Literal["decoder", "optimizer", "data"]], Listed] = []
    """What else to take from that run: its `decoder`, its `optimizer` state, its place in the `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs_source = bool(self.init_step or self.init_with)
        _require(bool(self.init_from) or not needs_source, "model.init_step and init_with need model.init_from")
        return self


class DecoderConfig(Section):
    kind: Literal["bpdec"] = "bpdec"
    """Self-attention blocks after the encoder, used only in pretraining."""
    layers: NonNegativeInt = 2
    """Decoder blocks. 0 trains the encoder alone."""
    unmask: Annotated[list[Share], Listed] | None = None
    """The share of hidden tokens that each layer sees. Default: 0.5 in the first half of the layers, then 1."""
    mix: Share = 0.8
    """The chance that a target is predicted from the decoder's output instead of the encoder's."""
    mix_by: Literal["token", "sequence", "blend"] = "token"
    """Draw that for each target or each sequence, or take the weighted average."""

    @property
    def shares(self) -> list[float]:
        default = [0.5 if layer < self.layers // 2 else 1.0 for layer in range(self.layers)]
        return default if self.unmask is None else self.unmask

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(
            len(self.shares) == self.layers,
            f"decoder.unmask has {len(self.shares)} shares but decoder.layers is {self.layers}: give one for each",
        )
        return self


class ObjectiveConfig(Section):
    kind: Literal["mlm"] = "mlm"
    """Masked language modelling, with new masks each time a row is seen."""
    rate: Share = 0.15
    """The share of ordinary tokens that are targets."""
    mask_share: Share = 0.8
    """The share of targets replaced by the mask token."""
    random_share: Share = 0.1
    """The share replaced by a random ordinary token. The rest stay as they are."""
    hide: Literal["targets", "mask", "none"] = "targets"
    """Keys the encoder can't see: every target, only mask tokens, or none, as in stock BERT."""
    unit: Literal["token"] = "token"
    """What is masked together."""
    pair: Literal["none"] = "none"
    """The sentence-level task."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        total = self.mask_share + self.random_share
        _require(total <= 1 + 1e-9, "objective.mask_share and objective.random_share add up to more than 1")
        return self


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    """The length of the schedule."""
    global_batch: PositiveInt = 256
    """Rows in each step, over all ranks."""
    micro_batch: PositiveInt = 32
    """The most rows that a rank holds at once. It changes speed and memory, never the result."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU or CPU that has it in hardware, fp16 on an older GPU, and otherwise fp32."""
    recompute: bool = False
    """Recompute each block in the backward pass, to save memory."""
    validate_every: NonNegativeInt = 1000
    """Steps between validations; the last step has one too. 0 turns them off."""
    validate_rows: PositiveInt = 1024
    """The most rows in a validation. They, and their masks, are the same every time and for every seed."""


class OptimizerConfig(Section):
    name: Literal["adamw", "lamb"] = "adamw"
    """LAMB is for very large batches."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "wsd"] = "linear"
    """What follows the warm-up. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    warmup: NonNegativeFloat = 0.06
    """Steps, or a share of `train.steps` if below 1."""
    cooldown: NonNegativeFloat = 0.1
    """How long `wsd` falls: steps, or a share if below 1."""
    final_lr: NonNegativeFloat = 0.0
    """The rate that the schedule falls towards."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    betas: Annotated[tuple[BelowOne, BelowOne], Listed] = (0.9, 0.98)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-6
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, and not applied to biases or norms."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_steps_or_share(self.warmup, "optimizer.warmup")
        _require_steps_or_share(self.cooldown, "optimizer.cooldown")
        _require(self.final_lr <= self.lr, "optimizer.final_lr is above optimizer.lr")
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
    keep: PositiveInt = 3
    """How many of the newest to keep."""
    milestones: Annotated[list[PositiveInt], Listed] = []
    """Steps that are saved and never removed."""


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1)] = "runs/default"
    """The run's folder, on a disk that all ranks share. By default `runs/` and the config's name."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    """Decides the initial weights, the order of rows, masks and dropout."""
    stop_step: PositiveInt | None = None
    """Save and exit after this step. The schedule is unchanged."""
    stop_minutes: PositiveFloat | None = None
    """Save and exit once this command has run so long."""


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decoder: DecoderConfig = DecoderConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()

    def flat(self) -> dict[str, Any]:
        sections = self.model_dump(mode="json")
        return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}

    def updated(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


# What `model.init_from` decides.
SHAPE_KEYS = ("family", "layers", "hidden", "heads", "mlp", "max_positions", "export_as")
