"""Which settings may change, and when. A change to these lists changes what users' resumed runs and studies accept."""

import pytest

from megabpdec.config import Config
from megabpdec.config.fields import ChangeRule, Section, Sections

RULES = Config.change_rules()
BUDGET = "train.steps train.tokens train.epochs"
WARNED = (
    f"{BUDGET} train.precision train.validate_rows optimizer. objective.handover distill.weight distill.temperature "
    "objective.discriminator_weight"
)
FILES = "data.train data.valid data.tokenizer data.cache distill.teacher"
SAMPLES = "data.seq_len data.format data.short_share run.seed"


def starting_with(prefixes):
    return {setting for setting in RULES if setting.startswith(tuple(prefixes.split()))}


def test_what_a_resumed_run_refuses_and_warns_of():
    fixed = starting_with(f"{SAMPLES} model. decoder. objective. generator. train.global_batch optimizer.name")
    fixed |= starting_with("data.temperature train.batch_ train.initial_batch run.start_phase")
    fixed -= starting_with("model.kernels objective.handover objective.discriminator_weight")
    assert {setting for setting, rule in RULES.items() if rule.on_resume == "refuse"} == fixed
    assert {setting for setting, rule in RULES.items() if rule.on_resume == "warn"} == starting_with(WARNED) - fixed


@pytest.mark.parametrize(
    ("flag", "prefixes"),
    [
        ("sticky", f"{WARNED} train.micro_batch data.split_by checkpoint. score.tasks score.data score.at score.back"),
        ("between_ranks", f"{FILES} model.init_from generator.init_from"),
        ("reorders_samples", SAMPLES),
        (
            "in_study",
            f"{FILES} {BUDGET} checkpoint. parallel. model.kernels train.micro_batch train.recompute run.dir run.seed "
            "run.stop_ run.timeout_ run.patience_ run.track train.compile train.profile train.validate_ score.",
        ),
    ],
)
def test_the_other_occasions(flag, prefixes):
    assert {setting for setting, rule in RULES.items() if getattr(rule, flag)} == starting_with(prefixes)


def test_a_setting_that_states_no_rule_may_never_change():
    class New(Section):
        size: int = 1

    class Extended(Sections):
        new: New = New()

    assert Extended.change_rules() == {"new.size": ChangeRule("refuse", in_study=False, between_ranks=False)}
