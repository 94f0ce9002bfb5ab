"""What every objective offers, and the one that a config names."""

from typing import Protocol

from megabpdec.config import Config
from megabpdec.data.corpus import VALIDATION_SEED
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.objectives.mlm import MaskedLM


class Objective(Protocol):
    def __call__(self, rows: Rows, capacity: Capacity, step: int | None = None) -> Batch:
        """A function of its arguments alone, which treats a row alike in any company.

        `step` is the training step, counted from 1. Without one, whatever changes over training has its final value.
        A capacity that holds the rows gives the same shapes at every step.
        """


def build_objective(config: Config, tokenizer: Tokenizer, held_out: bool = False) -> Objective:
    """Held-out rows get the same masks whatever the run's seed and copies, so that runs can be compared."""
    if held_out:
        config = config.updated("objective", static_copies=0).updated("run", seed=VALIDATION_SEED)
    return MaskedLM(config.objective, config.decoder, tokenizer, config.run.seed, config.train.steps)
