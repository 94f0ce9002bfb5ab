"""A run's steps: those of each phase, the samples in each step, and tokens or epochs converted to steps."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.config.fields import MAX_COUNT, in_steps
from megabpdec.config.phases import SCHEDULE_SETTINGS, PhaseConfig
from megabpdec.config.units import Amount, Unit
from megabpdec.errors import UserError

SamplesPer = Callable[[Unit], float]  # the samples that make up one token (on average) or one epoch of a phase's data

TOLERANCE = 1e-12  # so that rounding can't make an exact multiple fall short


class BatchSizes(NamedTuple):
    """The global batch size through a phase. It rises from `initial` by `increment` after every `hold` steps."""

    final: int
    initial: int
    increment: int = 1
    hold: int = 0

    @property
    def rampup_steps(self) -> int:
        return self.hold * math.ceil((self.final - self.initial) / self.increment)

    def samples(self, steps: int) -> int:
        """In the phase's first steps together."""
        ramp = min(steps, self.rampup_steps)
        rises, rest = divmod(ramp, self.hold or 1)
        increments = self.hold * rises * (rises - 1) // 2 + rest * rises
        return ramp * self.initial + increments * self.increment + (steps - ramp) * self.final

    def steps_for(self, samples: float) -> int:
        """The fewest steps that hold this many samples."""
        steps = bisect_left(range(MAX_COUNT + 1), samples * (1 - TOLERANCE), lo=1, key=self.samples)
        if steps > MAX_COUNT:
            raise UserError(f"The budget takes more than {MAX_COUNT:,} steps. Lower it, or raise the batch size.")
        return steps


def batch_sizes(config: Config, samples_per: SamplesPer) -> BatchSizes:
    train, final = config.train, config.train.global_batch
    if not train.initial_batch:
        return BatchSizes(final, final)

    def in_samples(size: float | Amount) -> int:
        return max(1, round(size.value / config.data.seq_len) if isinstance(size, Amount) else in_steps(size, final))

    initial, increment = in_samples(train.initial_batch), in_samples(train.batch_increment or train.initial_batch)
    if initial > final:
        raise UserError(f"train.initial_batch is {initial:,} samples, and the full batch only {final:,}. Lower it.")
    length = train.batch_rampup
    if not isinstance(length, Amount):
        is_share = isinstance(length, float)
        length = Amount(length * train.budget.value, train.budget.unit) if is_share else Amount(length, "steps")
    while True:
        sizes = range(initial, final, increment)
        one_step_each = len(sizes) if length.unit == "steps" else sum(sizes) / samples_per(length.unit)
        if one_step_each <= length.value or len(sizes) <= 1:
            return BatchSizes(final, initial, increment, max(1, round(length.value / one_step_each)) if sizes else 0)
        increment *= 2  # the ramp-up is too short for a step at each size


@dataclass(frozen=True)
class PhaseSteps:
    """Steps and samples are numbered through the whole run."""

    settings: PhaseConfig
    steps: range
    batch: BatchSizes
    first_sample: int
    samples_per: SamplesPer

    @property
    def size(self) -> int:
        """The samples that the phase trains on."""
        return self.batch.samples(len(self.steps))

    def samples(self, step: int) -> range:
        """The numbers of a step's samples, in constant time. `data.skip` skips data of the phase that it starts in."""
        skips = [(first, last) for first, last in self.settings.config.data.skip if self.steps.start <= first <= step]
        start = self.first_sample + sum(self._between(first, last) for first, last in skips)
        return range(start + self._between(self.steps.start, step - 1), start + self._between(self.steps.start, step))

    def _between(self, first: int, last: int) -> int:
        return self.batch.samples(last + 1 - self.steps.start) - self.batch.samples(first - self.steps.start)


@dataclass(frozen=True)
class Timeline:
    phases: Sequence[PhaseSteps]

    @property
    def last_step(self) -> int:
        return self.phases[-1].steps[-1]

    def phase_at(self, step: int) -> int:
        """The index of the step's phase. Steps past the end count as the last phase's."""
        return sum(phase.steps.start <= step for phase in self.phases[1:])

    def elapsed(self, step: int, unit: Unit) -> float:
        """The tokens or epochs up to and including this step, going by the mean length of each phase's samples."""
        if unit == "steps":
            return step
        begun = [phase for phase in self.phases if phase.steps.start <= step]
        steps = [min(step + 1 - phase.steps.start, len(phase.steps)) for phase in begun]
        return sum(each.batch.samples(count) / each.samples_per(unit) for each, count in zip(begun, steps, strict=True))

    def has_passed(self, interval: int | Amount, since: int, step: int) -> bool:
        """Whether the run reached a multiple of `interval` after the step `since`, and by `step`."""
        if not isinstance(interval, Amount):
            return interval > 0 and step // interval > since // interval
        before, now = (self.elapsed(each, interval.unit) * (1 + TOLERANCE) // interval.value for each in (since, step))
        return now > before

    @cached_property
    def lr_spans(self) -> list[range]:
        """For each phase, the steps of the learning rate schedule that it is a part of."""
        return self._spans(lambda _, phase: not SCHEDULE_SETTINGS.isdisjoint(phase.stated))

    @cached_property
    def masking_spans(self) -> list[range]:
        """For each phase, the steps over which `objective.initial_rate` applies."""

        def rates(phase: PhaseConfig) -> list[object]:
            components = phase.config.objective.components.values()
            return [(each.initial_rate, each.rate, each.rate_steps) for each in components]

        return self._spans(lambda old, new: rates(old) != rates(new) or "objective.initial_rate" in new.stated)

    def config_in_steps(self, index: int) -> Config:
        """The phase's config, with its schedule in steps, and with the whole run's last step as `train.steps`."""
        config, span = self.phases[index].settings.config, self.lr_spans[index]
        warmup, cooldown = config.optimizer.warmup, config.optimizer.cooldown
        if isinstance(warmup, Amount):
            warmup = self._steps_for(warmup, span.start - 1, range(span.start, span.stop))
        if isinstance(cooldown, Amount):
            cooldown = self._steps_for(cooldown, span[-1], range(span[-1] - 1, span.start - 2, -1))
        config = config.updated("optimizer", warmup=warmup, cooldown=cooldown)
        return config.updated("train", steps=self.last_step, tokens=None, epochs=None)

    def _steps_for(self, amount: Amount, origin: int, steps: range) -> int:
        """How many of `steps`, which lead away from the step `origin`, it takes to cover `amount`."""

        def covered(step: int) -> float:
            return abs(self.elapsed(step, amount.unit) - self.elapsed(origin, amount.unit))

        if covered(steps[-1]) < amount.value * (1 - TOLERANCE):  # it is longer than the schedule
            return math.ceil(len(steps) * amount.value / covered(steps[-1]))
        return bisect_left(steps, amount.value * (1 - TOLERANCE), key=covered) + 1

    def _spans(self, starts_anew: Callable[[PhaseConfig, PhaseConfig], bool]) -> list[range]:
        later = [new.steps.start for old, new in pairwise(self.phases) if starts_anew(old.settings, new.settings)]
        spans = [range(*ends) for ends in pairwise([1, *later, self.last_step + 1])]
        return [next(span for span in spans if phase.steps.start in span) for phase in self.phases]
