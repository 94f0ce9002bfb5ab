"""Budgets, batch sizes and intervals in tokens and epochs."""

import os
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.config.loading import as_overrides
from megabpdec.config.phases import phases_of
from megabpdec.config.units import Amount
from megabpdec.errors import UserError
from megabpdec.training import budget
from megabpdec.training.timeline import BatchSizes, batch_sizes
from tests.objectives.cases import prepared


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3B", Amount(3 * 10**9, "tokens")),
        ("1.719T tokens", Amount(1719 * 10**9, "tokens")),
        ("50_000_000_000tok", Amount(50 * 10**9, "tokens")),
        ("500k tokens", Amount(500_000, "tokens")),
        ("1234567 tokens", Amount(1_234_567, "tokens")),
        ("0.5ep", Amount(0.5, "epochs")),
        ("2 Epochs", Amount(2, "epochs")),
        ("5k steps", 5000),
        ("1 step", 1),
        ("1e3", 1000),
        ("0B", 0),
    ],
)
def test_an_amount_is_read_exactly_and_survives_being_stored(text, expected):
    config = load_config("tiny", [f"optimizer.warmup={text}", f"checkpoint.every={text}"])
    stored = type(config).model_validate_json(config.model_dump_json())
    for each in (config, stored, load_config(os.devnull, as_overrides(config))):
        assert each.optimizer.warmup == each.checkpoint.every == expected
        assert type(each.optimizer.warmup) is type(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("checkpoint.every=5k", "which unit"),
        ("optimizer.warmup=1.5tok", "whole number"),
        ("optimizer.warmup=3days", "optimizer.warmup can't be '3days'"),
        ("train.tokens=1e30", "train.tokens can't be"),
        ("train.tokens=1B train.steps=5", "only one of train.steps and train.tokens"),
        ("train.global_batch=4M", "train.batch_tokens"),
        ("train.batch_tokens=10", "times data.seq_len"),
        ("train.initial_batch=4", "needs train.batch_rampup"),
        ("phases.a.phases=3", "phases of its own"),
        ("data.temperature=3.3", "data.temperature"),
    ],
)
def test_what_is_unclear_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", settings.split())


def test_a_runs_budget_is_divided_among_its_phases():
    def budgets(*settings):
        return [str(phase.config.train.budget) for phase in phases_of(load_config("modernbert-recipe", settings))]

    assert budgets() == ["1.719T tokens", "250B tokens", "50B tokens"]
    assert budgets("train.tokens=2.019B") == ["1.719B tokens", "250M tokens", "50M tokens"]
    assert budgets("train.steps=2019") == ["1719 steps", "250 steps", "50 steps"]
    assert budgets("phases.long=null", "phases.decay.train.epochs=2") == ["1.719T tokens", "2.0 epochs"]
    assert budgets("train.tokens=3M", "run.start_phase=long", "model.init_from=x") == ["2.5M tokens", "500000 tokens"]
    assert budgets("train.tokens=2.019B", "phases.decay.train.steps=7") == ["1.719B tokens", "250M tokens", "7 steps"]
    with pytest.raises(UserError, match="different units"):
        load_config("tiny", ["train.steps=100", "phases.a.train.steps=5", "phases.b.train.epochs=5"])


def test_a_phase_inherits_as_if_its_settings_were_the_configs_own():
    base = ["objective.mixture={mlm: 3, permutation: 1}", "decoder.unmask=[1, 0]", "phases.a.train.steps=1"]
    later = ["objective.rate=0.4", "decoder.kind=emd"]
    config = load_config("tiny", [*base, "phases.b.train.steps=1", *(f"phases.b.{each}" for each in later)])
    alone = load_config("tiny", [base[0], *later])
    for each in (config, load_config(os.devnull, as_overrides(config))):
        found = phases_of(each)[1].config
        assert (found.objective, found.decoder) == (alone.objective, alone.decoder)


@given(final=st.integers(1, 60), initial=st.integers(1, 60), increment=st.integers(1, 20), hold=st.integers(1, 5))
def test_a_growing_batch_is_summed_without_a_loop(final, initial, increment, hold):
    batch = BatchSizes(final, min(initial, final), increment, hold)
    sizes = [min(final, batch.initial + step // hold * increment) for step in range(320)]
    assert [batch.samples(steps) for steps in range(321)] == [sum(sizes[:steps]) for steps in range(321)]
    assert [batch.steps_for(sum(sizes[:steps])) for steps in (1, 7, 300)] == [1, 7, 300]


def test_modernberts_batch_grows_over_50b_tokens():
    config = phases_of(load_config("modernbert-recipe"))[0].config
    batch = batch_sizes(config, lambda unit: 1 / 1024)
    assert (batch.initial, batch.increment, batch.final) == (768, 768, 4608)
    assert batch.samples(batch.rampup_steps) * 1024 == pytest.approx(50e9, rel=0.005)
    assert batch.samples(round(0.01 * batch.steps_for(1719e9 / 1024))) * 1024 == pytest.approx(3e9, rel=0.03)


def tokens_by_step(run):
    return [(run.train_data.read(run.samples(step)).positions >= 0).sum() for step in run.plan.steps]


@pytest.mark.parametrize("format", ["full-sentences", "doc-sentences", "segment-pair objective.pair=nsp"])
@pytest.mark.parametrize("tokens", [1, 12_345, 400_000])
def test_a_token_budget_is_met_to_within_one_step(trainings, format, tokens):
    ramp = "train.initial_batch=2 train.batch_rampup=0.3"
    counts = tokens_by_step(prepared(trainings, f"train.steps=null train.tokens={tokens} data.format={format} {ramp}"))
    assert sum(counts[:-1]) < tokens <= sum(counts)


def test_a_budget_too_large_to_count_goes_by_the_mean(trainings, monkeypatch):
    monkeypatch.setattr(budget, "MAX_COUNTED_TOKENS", 50_000)
    assert sum(tokens_by_step(prepared(trainings, "train.steps=null train.tokens=400k"))) == pytest.approx(
        4e5, rel=0.01
    )


def test_epochs_count_samples(trainings):
    run = prepared(trainings, "train.steps=null train.epochs=2 optimizer.warmup=0.5ep optimizer.cooldown=1ep")
    steps_per_epoch, optimizer = run.train_data.size / 8, run.config.optimizer
    for found, epochs in ((run.config.train.steps, 2), (optimizer.warmup, 0.5), (optimizer.cooldown, 1)):
        assert 0 <= found - epochs * steps_per_epoch < 1


def test_a_run_saves_and_validates_by_tokens_while_its_batch_grows(trainings):
    ramp = "train.initial_batch=2 train.batch_rampup=6 train.steps=12"
    run = trainings.run(f"{ramp} checkpoint.every=600tok train.validate_every=600tok checkpoint.keep=null")
    assert [(size, len(list(steps))) for size, steps in groupby(run.column("batch_size"))] == [
        (2, 2),
        (4, 2),
        (6, 2),
        (8, 6),
    ]
    validated = [line for line in run.metrics if "valid_loss" in line]
    assert run.kept == [f"step-{line['step']:08}" for line in validated]
    assert [line["tokens"] for line in validated[:3]] == pytest.approx([700, 1300, 1900], abs=170)
