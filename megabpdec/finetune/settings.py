"""The settings of `finetune` and `evaluate`. A setting that pretraining also has goes by the same name there."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from megabpdec.config import fields
from megabpdec.config.fields import BatchSize, Integer, Listed, PositiveInt, Section
from megabpdec.config.loading import parse_override
from megabpdec.config.validation import validated
from megabpdec.errors import UserError
from megabpdec.preprocess import MAX_LOST

log = logging.getLogger(__name__)

# A larger value is surely a typing error: the job would never end, or would learn nothing.
MAX_EPOCHS = 10_000
MAX_STEPS = 10_000_000
MAX_WEIGHT_DECAY = 1000

FROZEN_LR = 1e-2  # the default with model.frozen, whose few weights start from nothing
LOW_FROZEN_LR = 1e-3

INHERITED = fields.ChangeRule(sticky=True)  # by default, `evaluate` takes the value used in fine-tuning
FREE_IN_STUDY = fields.ChangeRule(in_study=True)  # a study's finished scores still count after a change
INHERITED_AND_FREE = fields.ChangeRule(sticky=True, in_study=True)

Names = Annotated[list[str], Listed]
Seed = Annotated[int, Field(ge=0, lt=1 << 32), Integer]
SeqLen = Annotated[int, Field(ge=8, le=fields.MAX_LENGTH), Integer]
Length = Annotated[int, Field(ge=1, le=fields.MAX_LENGTH), Integer]


class DataSettings(Section):
    seq_len: Annotated[SeqLen | None, INHERITED] = None  # None: as the model was trained
    stride: Annotated[Length | None, INHERITED] = None  # the step between the starts of sliding windows
    train_rows: PositiveInt | None = None  # use only a random subset of this many examples
    dev_rows: PositiveInt | None = None
    text: Annotated[str | None, INHERITED] = None  # these five name a table's columns
    pair: Annotated[str | None, INHERITED] = None
    label: Annotated[str | None, INHERITED] = None
    negative: Annotated[str | None, INHERITED] = None
    id: str | None = None
    split: str = "test"  # for retrieval: which judgements in qrels/ to use
    tags: Annotated[Names | None, INHERITED] = None  # for ner: the tag that each number stands for, from 0
    placeholders: Annotated[Names | None, INHERITED] = None  # the labels of unlabelled examples. None: detected
    similar_labels: Annotated[Literal["ask", "distinct", "merge"], INHERITED] = "ask"  # such as Spam and spam
    skip_bad: Annotated[bool, FREE_IN_STUDY] = False  # skip and count bad examples, instead of stopping
    max_lost: Annotated[fields.Share, INHERITED_AND_FREE] = (
        MAX_LOST  # the share of the text that the tokenizer may lose
    )
    encoding: str = "utf-8"
    quotes: Annotated[Literal["auto", "csv", "literal"], INHERITED] = "auto"  # literal: quotes are part of the text
    decimal: Annotated[Literal["auto", "point", "comma"], INHERITED] = "auto"
    label_separator: Annotated[str | None, INHERITED] = None  # between the labels in one cell


class ModelSettings(Section):
    frozen: bool = False  # train only a weighted mix of the encoder's layers, and an output layer
    dropout: fields.BelowOne | None = None  # replaces every dropout rate in the model's config
    labels: Names | None = None  # for `evaluate`: each output's label, in order


class TrainSettings(Section):
    epochs: Annotated[int, Field(ge=1, le=MAX_EPOCHS), Integer] = 3
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), Integer] | None = None  # replaces `epochs`
    keep_epoch: Literal["best", "last"] = "best"  # the best by the task's score on the dev data
    global_batch: BatchSize = 32  # the batch size in samples, over all ranks
    micro_batch: Annotated[BatchSize, FREE_IN_STUDY] = 32  # the most samples in one pass
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"


class OptimizerSettings(Section):
    lr: Annotated[list[fields.Share], Listed, Field(min_length=1)] = Field(default=[3e-5])  # each is tried
    warmup: fields.StepsOrShare = 0.1
    clip: NonNegativeFloat = 1.0  # the largest gradient norm; 0 turns clipping off
    betas: Annotated[tuple[fields.BelowOne, fields.BelowOne], Listed] = (0.9, 0.999)
    eps: Annotated[float, Field(gt=0, le=1)] = 1e-6
    weight_decay: Annotated[float, Field(ge=0, le=MAX_WEIGHT_DECAY)] = 0.01


class AnswerSettings(Section):
    question_len: Annotated[Length, INHERITED] = 64  # a question is cut to this many tokens
    max_len: Annotated[Length, INHERITED] = 30  # the longest answer, in tokens
    null_threshold: Annotated[float, INHERITED] = 0.0  # SQuAD 2.0: by how much "no answer" must beat the best span


class EmbeddingSettings(Section):
    """None stands for the model's own."""

    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    temperature: Annotated[float, Field(ge=1e-3, le=10)] = 0.05  # the contrastive loss divides cosines by it


class RunSettings(Section):
    seed: Annotated[list[Seed], Listed, Field(min_length=1)] = Field(default=[1])  # each is tried


class FinetuneSettings(fields.Sections):
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    answer: AnswerSettings = AnswerSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, values in (("optimizer.lr", self.optimizer.lr), ("run.seed", self.run.seed)):
            fields.require(len(set(values)) == len(values), f"{name} lists a value twice")
        return self

    def total_steps(self, num_samples: int) -> int:
        return self.train.steps or self.train.epochs * math.ceil(num_samples / self.train.global_batch)

    def require_warmup_ends(self, num_samples: int, task: str) -> None:
        steps = self.total_steps(num_samples)
        warmup = fields.in_steps(self.optimizer.warmup, steps)
        if warmup > steps:
            raise UserError(
                f"optimizer.warmup is {warmup:,} steps, and {task} trains for only {steps:,}. "
                "Lower it, or give a share of the steps, such as 0.1."
            )


FINETUNE_SETTINGS = list(FinetuneSettings().flat())


def load_settings(overrides: Sequence[str], defaults: Mapping[str, Any]) -> FinetuneSettings:
    """Applies `name=value` overrides on top of a task's default settings."""
    given = dict(parse_override(text, FINETUNE_SETTINGS) for text in overrides)
    settings = validated(FinetuneSettings, {**defaults, **given})
    if settings.model.frozen:
        return validated(FinetuneSettings, {**defaults, "optimizer.lr": [FROZEN_LR], **given})
    return settings


def is_frozen(overrides: Sequence[str]) -> bool:
    return load_settings([each for each in overrides if each.startswith("model.frozen=")], {}).model.frozen


def inherited(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """The `earlier` overrides, for `later` ones to go on top. No rate suits both a frozen and a trained encoder."""
    is_switched = is_frozen(earlier) != is_frozen([*earlier, *later])
    return [each for each in earlier if not (is_switched and each.startswith("optimizer.lr="))]


def warn_of_low_frozen_rate(task: str, settings: FinetuneSettings) -> None:
    if settings.model.frozen and max(settings.optimizer.lr) < LOW_FROZEN_LR:
        log.warning(
            f"With model.frozen, {task} learns little at optimizer.lr={max(settings.optimizer.lr):g}. "
            f"Set it to about {FROZEN_LR:g}."
        )
