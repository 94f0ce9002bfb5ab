"""The learning-rate schedule: a warm-up, the peak rate for a time, and a decay. It keeps no state."""

import math
from collections.abc import Callable

from megabpdec.config.fields import in_steps
from megabpdec.config.schema import OptimizerConfig

# The share of the peak rate that is left, by the share of the decay that has passed.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


def get_lr(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Steps count from 1. The warm-up's last step has the peak rate, and no step has a rate of 0."""
    warmup = in_steps(config.warmup, total_steps)
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    decay_start = warmup
    if config.schedule == "wsd":
        decay_start = max(warmup, total_steps - in_steps(config.cooldown, total_steps))
    progress = max(0, step - 1 - decay_start) / max(1, total_steps - decay_start)
    factor = DECAYS[config.cooldown_shape if config.schedule == "wsd" else config.schedule](progress)
    return config.final_lr + (config.lr - config.final_lr) * factor


def linear_lr_factor(step: int, total_steps: int, warmup: float) -> float:
    """The learning rate as a share of its peak, with linear warm-up and linear decay."""
    return get_lr(OptimizerConfig(lr=1, schedule="linear", warmup=warmup), step, total_steps)
