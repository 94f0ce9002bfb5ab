"""Where a run lives, and when it saves and stops."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from megabpdec.config.schema.fields import Integer, Listed, NonNegativeInt, PositiveInt, Section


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
