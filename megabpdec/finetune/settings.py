"""The settings of `finetune` and `evaluate`. Those that pretraining has too go by the same names."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from megabpdec.config.loading import parse_override, validated
from megabpdec.config.schema import (
    MAX_LENGTH,
    BatchSize,
    BelowOne,
    Integer,
    Listed,
    PositiveInt,
    Section,
    Sections,
    Share,
    StepsOrShare,
    in_steps,
    require,
)
from megabpdec.errors import UserError

# Past these, a number is a typing error, and the job would never end or would learn nothing.
MAX_EPOCHS = 10_000
MAX_STEPS = 10_000_000
MAX_WEIGHT_DECAY = 1000

Seed = Annotated[int, Field(ge=0, lt=1 << 32), Integer]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH), Integer]


class DataSettings(Section):
    seq_len: Annotated[int, Field(ge=8, le=MAX_LENGTH), Integer] | None = None
    stride: Length | None = None
    train_rows: PositiveInt | None = None
    dev_rows: PositiveInt | None = None
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    encoding: str = "utf-8"
    quotes: Literal["auto", "csv", "literal"] = "auto"
    decimal: Literal["auto", "point", "comma"] = "auto"
    label_separator: str | None = None


class ModelSettings(Section):
    dropout: BelowOne | None = None
    labels: Annotated[list[str], Listed] | None = None


class TrainSettings(Section):
    epochs: Annotated[int, Field(ge=1, le=MAX_EPOCHS), Integer] = 3
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), Integer] | None = None
    global_batch: BatchSize = 32
    micro_batch: BatchSize = 32
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"


class OptimizerSettings(Section):
    lr: Annotated[list[Share], Listed, Field(min_length=1)] = Field(default=[3e-5])
    warmup: StepsOrShare = 0.1
    clip: NonNegativeFloat = 1.0
    betas: Annotated[tuple[BelowOne, BelowOne], Listed] = (0.9, 0.999)
    eps: Annotated[float, Field(gt=0, le=1)] = 1e-6
    weight_decay: Annotated[float, Field(ge=0, le=MAX_WEIGHT_DECAY)] = 0.01


class AnswerSettings(Section):
    question_len: Length = 64
    max_len: Length = 30
    null_threshold: float = 0.0


class RunSettings(Section):
    seed: Annotated[list[Seed], Listed, Field(min_length=1)] = Field(default=[1])


class Settings(Sections):
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    answer: AnswerSettings = AnswerSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, values in (("optimizer.lr", self.optimizer.lr), ("run.seed", self.run.seed)):
            require(len(set(values)) == len(values), f"{key} lists a value twice")
        return self

    def steps(self, rows: int) -> int:
        """Of a training on this many rows."""
        return self.train.steps or self.train.epochs * math.ceil(rows / self.train.global_batch)

    def require_warmup_ends(self, rows: int, task: str) -> None:
        steps = self.steps(rows)
        if (warmup := in_steps(self.optimizer.warmup, steps)) > steps:
            raise UserError(
                f"optimizer.warmup is {warmup:,} steps, and {task} trains for only {steps:,}. "
                "Lower it, or give a share of the steps, such as 0.1."
            )


KEYS = list(Settings().flat())


def load_settings(overrides: Sequence[str], usual: Mapping[str, Any]) -> Settings:
    """`key=value` overrides on top of a task's usual settings."""
    return validated(Settings, {**usual, **dict(parse_override(text, KEYS) for text in overrides)})
