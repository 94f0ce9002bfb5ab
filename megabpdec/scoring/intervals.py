"""Confidence intervals for scores and for their differences.

Two things make a score noisy: the seed, and which examples it was computed on. The first shows in the spread over
seeds, and the second in the jackknife. Their variances are added, with Welch and Satterthwaite's degrees of freedom.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from megabpdec.utils.jackknife import FOLDS, jackknife_variance

CONFIDENCE = 0.95

# One seed's score, followed by its jackknife if it has one. Means and differences of scores are those of these arrays.
Estimate = np.ndarray


@dataclass(frozen=True)
class Interval:
    mean: float
    margin: float | None  # on each side. None with one seed, or with too few examples
    count: int  # of the seeds

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin

    def verdict(self, is_loss: bool) -> str:
        """Of a difference."""
        if self.margin is None:
            return "can't tell"
        return ("better" if (self.mean < 0) == is_loss else "worse") if self.excludes_zero else "noise"


def estimate_of(scores: Mapping[str, Any], metric: str = "score") -> Estimate:
    """From a score file. Those of the probe and of earlier releases have no jackknife."""
    if "jackknife" not in scores:
        return np.array([scores[metric]])
    return np.array([scores[metric], *(scores["jackknife"] or [math.nan] * FOLDS)])


def _stacked(estimates: Collection[Estimate]) -> np.ndarray:
    """A row for each. The jackknife is dropped unless all have one."""
    width = min(map(len, estimates))
    return np.array([estimate[:width] for estimate in estimates])


def average(estimates: Collection[Estimate]) -> Estimate:
    return _stacked(estimates).mean(axis=0)


def confidence_interval(by_seed: Collection[Estimate]) -> Interval | None:
    if not by_seed:
        return None
    rows, count = _stacked(by_seed), len(by_seed)
    mean = math.fsum(rows[:, 0]) / count
    if count < 2 or not np.isfinite(rows).all():
        return Interval(mean, None, count)
    of_seeds = float(rows[:, 0].var(ddof=1)) / count
    of_examples = jackknife_variance(rows[:, 1:].mean(axis=0)) if rows.shape[1] > 1 else 0.0
    variance = of_seeds + of_examples
    if not variance:
        return Interval(mean, 0.0, count)
    freedom = 1 / ((of_seeds / variance) ** 2 / (count - 1) + (of_examples / variance) ** 2 / (FOLDS - 1))
    return Interval(mean, float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance), count)


def paired_difference(by_seed: Mapping[int, Estimate], baseline: Mapping[int, Estimate]) -> Interval | None:
    """Paired by seed, which decides the data's order and a new head's weights, and by fold."""
    pairs = [_stacked([estimate, baseline[seed]]) for seed, estimate in by_seed.items() if seed in baseline]
    return confidence_interval([own - theirs for own, theirs in pairs])
