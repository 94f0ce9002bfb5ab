"""Static masks, and a rate that changes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.config.schema import DataConfig
from megabpdec.data.blend import build_training_dataset
from megabpdec.data.packing import PackingSpec
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.training.setup import prepare
from tests.data.test_packing import write_by_hand
from tests.jobs import assert_same_run, command, overrides
from tests.objectives.samples import UNITS, as_samples, objective, vocabulary

HUNDREDS = as_samples(np.full((3, 100), 10))


@pytest.mark.parametrize("unit", UNITS)
def test_static_masks_come_round_again_while_dropout_does_not(tmp_path, unit):
    """Two sources whose epochs differ in length. Samples differ only in their first token."""
    for name, firsts in [("a", [20, 22, 24]), ("b", [26, 28])]:
        write_by_hand(tmp_path / name, [[[first, *range(30, 127)]] for first in firsts])
    data = DataConfig(train=f"1 {tmp_path}/a 2 {tmp_path}/b", seq_len=100)
    blend = build_training_dataset(data, vocabulary(), 0, PackingSpec(static_copies=10))
    mask, seen, seeds = objective(unit=unit), {}, set()
    for sample in range(250):
        samples = blend.read(np.array([sample]))
        batch = mask(samples, Capacity())
        (sequence,) = unpack_sequences(batch)
        seen.setdefault(samples.ids[0, 1], []).append((*sequence["input_ids"][2:], *sequence["labels"][2:]))
        seeds.add(batch.dropout_seeds[0].item())
    assert len(seeds) == 250
    assert all(len(epochs) > 20 and epochs[10:] == epochs[:-10] for epochs in seen.values())
    assert len({masking for epochs in seen.values() for masking in epochs}) == 5 * 10


@pytest.mark.parametrize(
    ("rate_steps", "targets"),
    [(None, [40, 37, 25, 10, 10]), (51, [40, 34, 10, 10, 10]), (0.11, [40, 10, 10, 10, 10]), (1, [10] * 5)],
)
def test_the_rate_moves_in_a_straight_line(rate_steps, targets):
    mask = objective(initial_rate=0.4, rate=0.1, rate_steps=rate_steps)
    assert [mask(HUNDREDS, Capacity(), step).counts["targets"] / 3 for step in (1, 11, 51, 101, 500)] == targets


@given(unit=st.sampled_from(UNITS), rates=st.tuples(st.floats(0, 1), st.floats(0, 1)), step=st.integers(1, 101))
def test_a_capacity_holds_every_rate(unit, rates, step):
    mask = objective(unit=unit, initial_rate=rates[0], rate=rates[1])
    assert len({len(mask(HUNDREDS, Capacity(3), at).labels) for at in (1, step, None)}) == 1


def test_validation_is_the_same_for_static_masks_and_a_changing_rate(trainings):
    def validation(settings):
        run = prepare(load_config("tiny", [*trainings.settings, *settings.split()]), DistContext())
        return unpack_sequences(run.valid_objective(run.valid_data.read(np.arange(9)), Capacity()))

    assert validation("") == validation("run.seed=1 objective.static_copies=10 objective.initial_rate=0.5")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("objective.rate_steps=10", "needs an objective.initial_rate"),
        ("objective.initial_rate=0.3 objective.rate_steps=2.5", "whole steps, or a share"),
        ("objective.initial_rate=30", "objective.initial_rate can't be"),
        ("objective.span_words=0", "objective.span_words can't be"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", settings.split())


@pytest.mark.slow
def test_a_run_follows_static_masks_and_a_changing_rate_on_another_layout_and_after_a_resume(trainings):
    settings = "objective.unit=ngram objective.static_copies=2 objective.initial_rate=0 objective.rate=0.6"
    alone = trainings.run(settings)
    assert alone.column("loss")[0] == 0 and alone.column("loss")[-1] > 1
    stopped = trainings.run(f"{settings} run.stop_step=4")
    resumed = trainings.run(f"{settings} parallel.pipeline=2 train.micro_batch=3", ranks=2, folder=stopped.folder)
    assert_same_run(resumed, alone)

    shown = command("preview", "tiny", *trainings.settings, *overrides(settings), "--step", 1).check().stdout
    assert shown.startswith("0 of ")
