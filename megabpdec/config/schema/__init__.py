"""Every setting, with its type, default and meaning. docs/config.md is generated from this package."""

from typing import Any, Self

from megabpdec.config.schema.data import Blend, DataConfig
from megabpdec.config.schema.fields import Section
from megabpdec.config.schema.model import SHAPE_KEYS, Activation, Family, ModelConfig
from megabpdec.config.schema.objective import DecoderConfig, ObjectiveConfig
from megabpdec.config.schema.run import CheckpointConfig, RunConfig
from megabpdec.config.schema.training import OptimizerConfig, ParallelConfig, TrainConfig

__all__ = [
    "SHAPE_KEYS",
    "Activation",
    "Blend",
    "Config",
    "DataConfig",
    "DecoderConfig",
    "Family",
    "ObjectiveConfig",
    "ParallelConfig",
]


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
