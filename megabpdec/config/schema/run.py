"""Where a run lives, and when it saves and stops."""

from typing import Annotated

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from megabpdec.config.schema.fields import Listed, Section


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
