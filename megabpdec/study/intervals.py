"""Means over seeds, with Student's t intervals."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    mean: float
    margin: float | None  # on each side; one value gives none
    count: int

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def interval(values: Collection[float]) -> Interval | None:
    if (count := len(values)) < 2:
        return Interval(fmean(values), None, 1) if values else None
    t = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Interval(fmean(values), t * stdev(values) / math.sqrt(count), count)


def difference(values: Mapping[int, float], baseline: Mapping[int, float]) -> Interval | None:
    """Paired by seed, since arms with one seed start from the same weights and read the same rows."""
    return interval([value - baseline[seed] for seed, value in values.items() if seed in baseline])
