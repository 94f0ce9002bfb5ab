"""The settings of `finetune` and `evaluate`. Those that pretraining has too go by the same names."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from megabpdec.config.loading import parse_override, validated
from megabpdec.config.schema.fields import (
    BatchSize,
    BelowOne,
    Listed,
    PositiveInt,
    Section,
    Sections,
    StepsOrShare,
    require,
)

Seed = Annotated[int, Field(ge=0, lt=1 << 32)]


class DataSettings(Section):
    seq_len: Annotated[int, Field(ge=8)] | None = None
    stride: PositiveInt | None = None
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
    epochs: PositiveInt = 3
    steps: PositiveInt | None = None
    global_batch: BatchSize = 32
    micro_batch: PositiveInt = 32
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"


class OptimizerSettings(Section):
    lr: Annotated[list[NonNegativeFloat], Listed, Field(min_length=1)] = Field(default=[3e-5])
    warmup: StepsOrShare = 0.1
    clip: NonNegativeFloat = 1.0
    betas: Annotated[tuple[BelowOne, BelowOne], Listed] = (0.9, 0.999)
    eps: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01


class AnswerSettings(Section):
    question_len: PositiveInt = 64
    max_len: PositiveInt = 30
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


KEYS = list(Settings().flat())


def load_settings(overrides: Sequence[str], usual: Mapping[str, Any]) -> Settings:
    """`key=value` overrides on top of a task's usual settings."""
    return validated(Settings, {**usual, **dict(parse_override(text, KEYS) for text in overrides)})
