"""The grouped jackknife, which measures how much a score depends on which examples it was computed on.

The examples are dealt to `FOLDS` folds, in the same way for every model, and the score is computed again without each
fold. That works for any metric, and those few numbers are all that a paired comparison of two models needs.
"""

from collections.abc import Callable, Sequence

import numpy as np

FOLDS = 20


def folds_of(count: int) -> np.ndarray:
    """Each example's fold. At random, since a file may be sorted by its label."""
    return np.random.default_rng(0).permutation(count) % FOLDS


def jackknife(count: int, score_without: Callable[[int], float]) -> list[float]:
    """The score without each fold in turn. Empty if `count` examples are too few to fill the folds."""
    return [float(score_without(fold)) for fold in range(FOLDS)] if count >= FOLDS else []


def jackknife_variance(values: Sequence[float] | np.ndarray) -> float:
    """The score's sampling variance, from what `jackknife` returned."""
    return float((len(values) - 1) * np.var(values))
