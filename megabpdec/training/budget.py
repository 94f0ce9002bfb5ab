"""Fitting a run's phases to their data: the steps that each budget takes, and where each phase starts in the data."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from megabpdec.checkpoint.format import PhaseRecord
from megabpdec.config.phases import PhaseConfig, in_phase
from megabpdec.config.units import Amount, Unit
from megabpdec.data.blend import VALIDATION_SEED, BlendedDataset
from megabpdec.data.indexed_dataset import cached
from megabpdec.data.order import Position
from megabpdec.training.timeline import BatchSizes, PhaseSteps, Timeline, batch_sizes

log = logging.getLogger(__name__)

# Samples end with a sentence, so they differ in length, and only reading them gives their tokens. Reading more than
# this many before step 1 could take hours on a network disk, so a larger budget goes by the mean length of as many.
MAX_COUNTED_TOKENS = 1 << 27
CACHE_FROM_TOKENS = 1 << 24
CHUNK_TOKENS = 1 << 20


def lay_out(
    phases: Sequence[PhaseConfig],
    datasets: Sequence[BlendedDataset],
    origin: Position,
    first_sample: int,
    begun: Sequence[PhaseRecord],
    done: int,
) -> tuple[Timeline, list[BlendedDataset]]:
    """The run's timeline, and each phase's data in the order that goes on from the phase before.

    A resumed run has taken `done` steps, in the phases `begun`. Whatever has changed since, those stay as they were.
    """
    laid_out, ordered, position, first_step = [], [], origin, 1
    for index, (phase, data) in enumerate(zip(phases, datasets, strict=True)):
        record, is_over = begun[index] if index < len(begun) else None, index < len(begun) - 1
        data, to_cut = replace(data, start=position), _repacked_later(data, datasets[index + 1 :])
        samples_per = cache(partial(_samples_per, data))
        with in_phase(phase.name):
            batch = BatchSizes(*record.batch_sizes) if record else batch_sizes(phase.config, samples_per)
            steps = PhaseSteps(phase, range(first_step, first_step + 1), batch, first_sample, samples_per)
            count = record.steps if record and is_over else _steps_of_budget(steps, data, to_cut)
        if index < len(phases) - 1 and not is_over and first_step + count <= done:
            log.warning("The phase %s has spent its budget already, so it ends at step %d.", phase.name, done)
            count = done + 1 - first_step
        steps = replace(steps, steps=range(first_step, first_step + count))
        end = steps.samples(steps.steps[-1]).stop
        if record and record.cuts:
            data = replace(data, cuts=record.cuts)
        if not is_over and (to_cut or data.cuts):
            reached = steps.samples(done).stop if done >= first_step else first_sample
            data = replace(data, cuts=data.order.cuts_to_end_at(end, to_cut, reached))
        laid_out.append(steps)
        ordered.append(data)
        if index < len(phases) - 1:
            position, first_sample, first_step = data.order.position_at(end), end, steps.steps.stop
    # Counted here, where one rank fills the cache for its node, and not by every rank in the middle of training.
    intervals = [
        every for phase in phases for every in (phase.config.checkpoint.every, phase.config.train.validate_every)
    ]
    timeline = Timeline(laid_out)
    for unit in {every.unit for every in intervals if isinstance(every, Amount)}:
        timeline.elapsed(timeline.last_step, unit)
    return timeline, ordered


def _repacked_later(data: BlendedDataset, later: Sequence[BlendedDataset]) -> set[str]:
    """The datasets that a later phase cuts into other samples, and can continue at any token."""
    others = [each for each in later if each.packer.name != data.packer.name and not each.packer.config.has_pairs]
    return set() if data.packer.config.has_pairs else {key for each in others for key in each.keys} & set(data.keys)


def _steps_of_budget(phase: PhaseSteps, data: BlendedDataset, to_cut: set[str]) -> int:
    """The fewest steps that reach the budget. `data.skip` is left out, so that it can't change the schedule."""
    budget, batch, first = phase.settings.config.train.budget, phase.batch, phase.first_sample
    if budget.unit == "steps":
        return int(budget.value)
    steps = batch.steps_for(budget.value * phase.samples_per(budget.unit))
    if budget.unit == "epochs" or batch.samples(steps) * data.packer.config.seq_len > MAX_COUNTED_TOKENS:
        return steps

    @cache
    def missing(steps: int) -> float:
        end = first + batch.samples(steps)
        cut = replace(data, cuts=data.order.cuts_to_end_at(end, to_cut, first))
        return budget.value - _count_tokens(cut, range(first, end))

    tokens_per_step = batch.final / phase.samples_per("tokens")
    steps = max(1, steps + math.trunc(missing(steps) / tokens_per_step))
    while missing(steps) > 0:
        steps += 1
    while steps > 1 and missing(steps - 1) <= 0:
        steps -= 1
    return steps


def _samples_per(data: BlendedDataset, unit: Unit) -> float:
    if unit == "epochs":
        return data.size
    count = min(data.size, max(1, MAX_COUNTED_TOKENS // data.packer.config.seq_len))
    from_start = replace(data, start=Position(), cuts={}).with_seed(VALIDATION_SEED)  # the same for every run
    return count / max(1, _count_tokens(from_start, range(count)))


def _count_tokens(data: BlendedDataset, samples: range) -> int:
    packer = data.packer
    chunk = max(1, CHUNK_TOKENS // packer.config.seq_len)

    def count() -> np.ndarray:
        parts = (np.arange(start, min(start + chunk, samples.stop)) for start in samples[::chunk])
        return np.array([sum(np.count_nonzero(data.read(part).positions >= 0) for part in parts)])

    if len(samples) * packer.config.seq_len < CACHE_FROM_TOKENS:
        return int(count()[0])
    key = data.identity, packer.name, packer.spec, packer.seed, data.start, data.cuts, samples
    return int(cached(packer.config.cache, "tokens", key, count)[0])
