"""What each step does, as functions of its number: its learning rate and its samples."""

import math

from megabpdec.config import Config
from megabpdec.config.schema import OptimizerConfig, in_steps


def learning_rate(config: Config, step: int) -> float:
    return _scheduled(config.optimizer, config.train.steps, step)


def rate_share(step: int, steps: int, warmup: float) -> float:
    """Of the peak, on the linear schedule."""
    return _scheduled(OptimizerConfig(lr=1, schedule="linear", warmup=warmup), steps, step)


def _scheduled(optimizer: OptimizerConfig, steps: int, step: int) -> float:
    """Steps count from 1. The warm-up's last step has the peak rate, and no step has a rate of 0."""
    warmup = in_steps(optimizer.warmup, steps)
    if step <= warmup:
        return optimizer.lr * step / warmup
    fall_from = max(warmup, steps - in_steps(optimizer.cooldown, steps)) if optimizer.schedule == "wsd" else warmup
    fallen = max(0, step - 1 - fall_from) / max(1, steps - fall_from)
    height = (1 + math.cos(math.pi * fallen)) / 2 if optimizer.schedule == "cosine" else 1 - fallen
    return optimizer.final_lr + (optimizer.lr - optimizer.final_lr) * height


def samples_of(config: Config, first_sample: int, step: int) -> range:
    skipped = sum(last - first + 1 for first, last in config.data.skip if first <= step)
    start = first_sample + (step - 1 + skipped) * config.train.global_batch
    return range(start, start + config.train.global_batch)
