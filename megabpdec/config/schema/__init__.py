"""Every setting, with its type, default and meaning. docs/config.md is generated from this package."""

from typing import Any, Self

from pydantic import model_validator

from megabpdec.config.schema.data import Blend, DataConfig
from megabpdec.config.schema.decoder import DecoderConfig, DecoderKind
from megabpdec.config.schema.fields import Sections, in_steps, is_own, require
from megabpdec.config.schema.model import SHAPE_KEYS, Activation, Family, ModelConfig
from megabpdec.config.schema.objective import Member, ObjectiveConfig
from megabpdec.config.schema.run import CheckpointConfig, RunConfig
from megabpdec.config.schema.training import OptimizerConfig, ParallelConfig, TrainConfig

__all__ = [
    "SHAPE_KEYS",
    "Activation",
    "Blend",
    "Config",
    "DataConfig",
    "DecoderConfig",
    "DecoderKind",
    "Family",
    "Member",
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
