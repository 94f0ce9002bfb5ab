"""Reading a study, and what it will cost."""

import pytest

from megabpdec.errors import UserError
from megabpdec.study.plan import estimate_cost, plan_variants
from megabpdec.study.spec import SHIPPED_ARMS, SHIPPED_STUDIES, load_study
from tests.jobs import command

STUDY = """
base: base.yaml
settings:
  model: {layers: 2, hidden: 64}
  train.steps: 1000
arms:
  mlm: {decoder.layers: 0, objective.hide: none}
  bpdec:
  toggled:
    decoder: {unmask: [1, 0]}
  long-rows: {data.seq_len: 128}
finetune: {optimizer.lr: [1e-4, 3e-4]}
tasks:
  sst2: {data.train_rows: 100}
  mrpc:
"""


@pytest.fixture
def study(tmp_path):
    def study(*overrides, text=STUDY):
        (tmp_path / "base.yaml").write_text("extends: tiny\n")
        (tmp_path / "study.yaml").write_text(text)
        return load_study(str(tmp_path / "study.yaml"), overrides)

    return study


def test_an_arm_beats_the_command_line_which_beats_the_file(study):
    read = study("model.layers=3", "decoder.layers=2", "seeds=4,5", "tasks=sst2,rte", "finetune.train.epochs=1")
    assert [read.config(arm).decoder.shares for arm in read.arms] == [[], [0.5, 1], [1, 0], [0.5, 1]]
    assert (read.config("mlm").model.layers, read.config("mlm").model.hidden, read.seeds) == (3, 64, [4, 5])
    assert read.tasks == {"sst2": ["data.train_rows=100"], "rte": []} and "train.epochs=1" in read.finetune


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("arms:", "arm:", "Did you mean arms"),
        ("base: base.yaml", "", "has no `base`"),
        (
            "objective.hide",
            "objective.hid",
            "In the arm mlm: Unknown setting objective.hid. Did you mean objective.hide",
        ),
        ("bpdec:", "../up:", "names a folder"),
        ("bpdec:", "MLM:", "differ only in case"),
        ("bpdec:", "mlm:", 'duplicate key "mlm"'),
        ("bpdec:", "bpdec: decoder.layers=2", "write settings as `key: value`"),
        ("bpdec:", "bpdec: {train.steps: 9}", "which the study decides"),
        ("train.steps", "run.seed", "Use seeds instead"),
        ("train.steps", "model.layers", "In the study .*gives model.layers twice"),
        ("mrpc:", "mprc:", "Did you mean mrpc"),
        ("mrpc:", "SST-2:", "is listed twice"),
        ("tasks:", "seeds: [1, 1]\ntasks:", "seeds lists a value twice"),
        ("tasks:", "probe: {row: 1}\ntasks:", "Did you mean probe.rows"),
        ("tasks:", "equal: time\ntasks:", "'tokens' or 'flops'"),
    ],
)
def test_a_mistake_is_named(study, old, new, message):
    with pytest.raises(UserError, match=message):
        estimate_cost(study(text=STUDY.replace(old, new)), None)


def test_each_arm_spends_what_the_base_does(study):
    variants = plan_variants(study())
    at = {budget: {each.arm: each for each in variants if budget in each.budgets} for budget in ("tokens", "flops")}
    assert {arm: each.steps for arm, each in at["tokens"].items()} == {
        "mlm": 1000,
        "bpdec": 1000,
        "toggled": 1000,
        "long-rows": 500,
    }
    spent = [each.most_tokens * each.flops_per_token for each in at["flops"].values()]
    assert spent == pytest.approx([spent[1]] * 4, rel=0.02)
    assert at["flops"]["mlm"].steps > 1020 and at["flops"]["toggled"] is at["tokens"]["toggled"]

    # By hand: two blocks of width 64 with a gated MLP of 96 over 64 keys, and the head on 15% of the tokens.
    forward = 2 * 2 * (4 * 64 * 64 + 3 * 64 * 96 + 2 * 64 * 64) + 2 * 0.15 * 64 * (
        64 + 50_368
    )  # ModernBERT's vocabulary
    assert at["tokens"]["mlm"].flops_per_token == pytest.approx(3 * forward)


def test_a_dry_run_prints_the_cost_and_writes_nothing(study, tmp_path):
    study()
    arguments = [tmp_path / "study.yaml", "equal=tokens", "--output", tmp_path / "out", "--dry-run", "--tflops", 0.001]
    cost = command("ablate", *arguments, "--json").json()
    assert (cost["pretrainings"], cost["finetunings"], cost["most_tokens"]) == (12, 48, 12 * 1000 * 32 * 64)
    assert cost["device_hours"] == pytest.approx(cost["flops"] / 3.6e12) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("size", sorted(path.stem for path in SHIPPED_STUDIES.glob("*.yaml")))
def test_every_shipped_set_of_arms_suits_every_size(size):
    study = load_study(size, ["arms=" + ",".join(sorted(path.stem for path in SHIPPED_ARMS.glob("*.yaml")))])
    has_handover = study.config().objective.handover
    configs = {arm: study.config(arm).flat() for arm in study.arms if has_handover or arm != "no-handover"}
    assert len(set(map(str, configs.values()))) == len(configs) and next(iter(configs)) == "mlm"
    for config in configs.values():  # no arm is tuned
        differing = [key for key in config if config[key] != configs["mlm"][key]]
        assert all(key.startswith(("decoder.", "objective.hide", "objective.handover")) for key in differing)
    assert estimate_cost(study, None)["pretrainings"] > 3 * len(configs)
