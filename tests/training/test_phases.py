"""One run of several phases: the same on any layout, through any kill, and with no text repeated or skipped."""

import json
import os
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.config import load_config
from megabpdec.convert.export import export
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.init import in_decoder
from megabpdec.training.preflight import checked_run, preflight
from megabpdec.training.preview import sequences_of
from tests.jobs import PIPELINE_2, TENSOR_2, Trained, assert_identical, assert_same_run, command, made_once, slow
from tests.sabotage import STEP, WRITE, at, send

BUDGETS = {"short": 2000, "long": 3600, "decay": 2400}
RECIPE = """
extends: tiny
data: {train: "3 HALF_A 1 HALF_B", split: "90,10", seq_len: 64}
model: {layers: 2, hidden: 32, mlp: 50, dropout: 0.1, window: 16, layer_types: [global, local]}
decoder: {layers: 1}
objective: {rate: 0.3}
train: {global_batch: 12, initial_batch: 4, batch_rampup: 0.6, micro_batch: 3, precision: fp32, validate_rows: 6}
optimizer: {name: adamw, lr: 1e-3, schedule: constant, warmup: 400 tokens, clip: 0.1}
checkpoint: {every: 2, keep: 1}
phases:
  short:
    train: {tokens: 2000}
  long:
    data: {seq_len: 256, train: "1 HALF_A 1 HALF_B"}
    model: {rope_theta: 160000}
    objective: {rate: 0.15}
    train: {tokens: 3600, global_batch: 4}
  decay:
    data: {train: HALF_B}
    decoder: {layers: 2}
    train: {tokens: 2400, global_batch: 3}
    optimizer: {schedule: 1-sqrt}
"""
KILL = send(signal.SIGKILL)


@pytest.fixture(scope="module")
def recipe(manual, common_folder):
    def make():
        lines, text = (manual / "text.jsonl").read_text().splitlines(), RECIPE
        for name, half in (("HALF_A", lines[:150]), ("HALF_B", lines[150:300])):
            prefix = common_folder / name.lower()
            prefix.with_suffix(".jsonl").write_text("\n".join(half))
            command(
                "preprocess", prefix.with_suffix(".jsonl"), "--tokenizer", manual / "tokenizer", "--output", prefix
            ).check()
            text = text.replace(name, str(prefix))
        (common_folder / "recipe.yaml").write_text(text)
        return common_folder / "recipe.yaml"

    return made_once(common_folder / "recipe.made", make)


def train(recipe, folder, *settings, **options):
    return Trained(folder, command("train", recipe, f"run.dir={folder}", *settings, **options))


def checked(recipe, folder, *settings):
    return checked_run(load_config(str(recipe), [f"run.dir={folder}", *settings]), DistContext(), ["node"])


@pytest.fixture(scope="module")
def unbroken(recipe, common_folder):
    settings = "checkpoint.milestones=2"
    return made_once(common_folder / "phases.made", lambda: train(recipe, common_folder / "phases", settings))


def last_steps(run):
    return [phase["last_step"] for phase in json.loads((run.folder / "phases.json").read_text())["phases"]]


def test_each_phase_has_its_settings_and_meets_its_budget(unbroken, recipe, tmp_path):
    ends, tokens = [0, *last_steps(unbroken)], [0, *unbroken.column("tokens")]
    assert unbroken.column("step") == list(range(1, ends[-1] + 1)) and unbroken.status["state"] == "finished"
    for number, budget in enumerate(BUDGETS.values(), 1):
        first, last = ends[number - 1], ends[number]
        assert tokens[last - 1] - tokens[first] < budget <= tokens[last] - tokens[first]
        assert set(unbroken.column("phase")[first:last]) == {number} and "valid_loss" in unbroken.metrics[last - 1]
    sizes, rates = unbroken.column("batch_size"), unbroken.column("lr")
    assert sizes[: ends[1]] == [4, 4, 8, 8, 12] and set(sizes[ends[1] :]) == {4, 3}
    steps = ends[3] - ends[2]
    assert rates == pytest.approx(
        [5e-4, *[1e-3] * (ends[2] - 1), *(1e-3 * (1 - (k / steps) ** 0.5) for k in range(steps))]
    )
    assert unbroken.kept == [f"step-{step:08}" for step in (2, *ends[1:])]

    run = checked(recipe, tmp_path)
    for step, length, rate in ((ends[1], 64, 0.3), (ends[1] + 1, 256, 0.15)):
        labels = [sequence["labels"] for sequence in sequences_of(run, step)]
        assert length / 2 < max(map(len, labels)) <= length and sum(map(len, labels)) == tokens[step] - tokens[step - 1]
        assert np.mean(np.concatenate(labels) != -100) == pytest.approx(rate, abs=0.03)

    export(unbroken.folder, tmp_path / "model")
    assert f"{ends[1]} steps at a sequence length of 64, then" in (tmp_path / "model/README.md").read_text()
    assert AutoConfig.from_pretrained(tmp_path / "model").rope_parameters["full_attention"]["rope_theta"] == 160_000


@pytest.mark.parametrize(("layout", "ranks"), [(f"{TENSOR_2} {PIPELINE_2}", 4), slow("parallel.zero=3", 2)])
def test_it_is_the_same_run_on_another_layout(unbroken, recipe, tmp_path, layout, ranks):
    assert_same_run(train(recipe, tmp_path, *layout.split(), ranks=ranks), unbroken)


@pytest.mark.parametrize(("layout", "ranks"), [("", 1), slow(f"{TENSOR_2} {PIPELINE_2}", 4)])
def test_it_is_identical_after_kills_inside_each_phase_and_at_each_border(unbroken, recipe, tmp_path, layout, ranks):
    folder, settings = tmp_path / "run", ["checkpoint.background=false", "checkpoint.every=1", *layout.split()]
    first, second, _ = last_steps(unbroken)
    whole = train(recipe, tmp_path / "whole", *settings, ranks=ranks) if layout else unbroken
    next_phase = "megabpdec.training.trainer:next_phase"
    kills = [  # each with the step that it leaves
        (at(STEP, KILL, call=4), 3),
        (at(WRITE, KILL, call=3 * (first - 4) + 2), first - 1),  # while the first phase's last step is saved
        (at(next_phase, KILL), first),
        (at(STEP, KILL, call=3), first + 2),
        (at(STEP, KILL, call=second - first - 1), second),  # in the third phase's first step
        (at(STEP, KILL, call=2), second + 1),
    ]
    for kill, step in kills:
        killed = train(recipe, folder, *settings, ranks=ranks, before=kill)
        assert -signal.SIGKILL in killed.outcome.codes and killed.status["step"] == step
    assert_identical(train(folder / "config.resolved.yaml", folder, *settings, ranks=ranks), whole)


def test_phases_that_change_nothing_are_the_run_without_phases(trainings):
    phases = ["train.steps=null", "phases.a.train.steps=5", "phases.b.train.steps=5"]
    whole, phased = trainings.once(), trainings.run(phases)
    assert phased.column("loss") == whole.column("loss") and phased.column("lr") == whole.column("lr")
    torch.testing.assert_close(phased.tensors("exp_avg_sq"), whole.tensors("exp_avg_sq"), rtol=0, atol=0)


def test_a_new_decoder_starts_afresh_and_all_else_carries_over(unbroken, recipe, tmp_path):
    border = last_steps(unbroken)[1]
    shutil.copytree(unbroken.checkpoint(border), tmp_path / "checkpoints" / unbroken.checkpoint(border).name)
    start, weights, moments = (
        checked(recipe, tmp_path).start,
        unbroken.tensors(step=border),
        unbroken.tensors("exp_avg", border),
    )
    assert start.progress.updates == border
    for name in unbroken.tensors():
        if in_decoder(name):
            assert not start.optimizer_state["exp_avg"](name).any()
        else:
            assert torch.equal(start.weights(name), weights[name])
            assert torch.equal(start.optimizer_state["exp_avg"](name), moments[name])


def text_of(run, step):
    """How often each token occurs in a step, except for special ones."""
    run = run.in_phase(run.timeline.phase_at(step))
    ids = run.train_data.read(run.samples(step)).ids.flatten().tolist()
    return Counter(token for token in ids if token not in run.tokenizer.special_ids)


def test_a_decay_that_branches_off_a_border_is_the_runs_own(unbroken, recipe, tmp_path):
    border = last_steps(unbroken)[1]
    branch = f"model.init_from={unbroken.folder} model.init_step={border} run.start_phase=decay objective.handover=1"
    stopped = train(recipe, tmp_path, *branch.split(), "run.stop_step=1")
    assert "from the encoder, optimizer, data" in stopped.outcome.stderr
    assert train(recipe, tmp_path, *branch.split()).column("loss") == unbroken.column("loss")[border:]


def test_a_branch_from_inside_a_phase_goes_on_in_the_data(unbroken, recipe, tmp_path):
    branch = f"model.init_from={unbroken.folder} model.init_step=2 run.start_phase=short"
    run, own = checked(recipe, tmp_path, *branch.split()), checked(recipe, unbroken.folder).in_phase(0)
    assert run.samples(1).start == own.samples(3).start
    assert (run.train_data.read(run.samples(1)).ids == own.train_data.read(run.samples(1)).ids).all()


@pytest.fixture
def stopped(unbroken, tmp_path):
    """The run's folder as it was at the end of its second phase."""
    checkpoint = unbroken.checkpoint(last_steps(unbroken)[1])
    shutil.copytree(checkpoint, tmp_path / "checkpoints" / checkpoint.name)
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("phases.short.train.tokens=3000", "train.tokens .* in the finished phase short"),
        ("objective.rate=0.2", "objective.rate .* in the finished phase short"),
        ("phases.long.data.seq_len=128", "data.seq_len"),
        ("phases.short=null", "has begun the phases short, long"),
        ("phases=null", "has begun the phases short, long"),
    ],
)
def test_what_has_been_trained_cannot_change(recipe, stopped, settings, message):
    with pytest.raises(UserError, match=message):
        checked(recipe, stopped, *settings.split())


def test_the_present_phase_can_be_extended_and_later_ones_changed(unbroken, recipe, stopped, caplog):
    run = checked(recipe, stopped, "phases.long.train.steps=20", "phases.decay.objective.rate=0.05")
    assert run.name == "long" and run.plan.steps[-1] == last_steps(unbroken)[0] + 20
    assert "phases.decay.objective.rate (was None, now 0.05)" in caplog.text
    before = checked(recipe, unbroken.folder)
    assert all(text_of(run, step) == text_of(before, step) for step in range(1, last_steps(unbroken)[1] + 1))


def test_a_forgotten_override_of_a_later_phase_is_kept(recipe, tmp_path):
    train(recipe, tmp_path, "phases.decay.objective.rate=0.05", "run.stop_step=1").outcome.check()
    assert checked(recipe, tmp_path).phases[2].config.objective.rate == 0.05


def test_a_finished_run_gains_a_phase_and_keeps_its_last_checkpoint(trainings):
    first = trainings.run("train.steps=2 checkpoint.keep=1 checkpoint.every=1")
    run = trainings.run(
        "train.steps=null phases.a.train.steps=2 phases.b.train.steps=3 checkpoint.keep=1", folder=first.folder
    )
    assert run.column("step") == [1, 2, 3, 4, 5] and run.kept == ["step-00000002", "step-00000005"]


def test_a_later_phase_can_be_changed_back_and_shortened(trainings):
    common = ["train.steps=null", "model.max_positions=null", "objective.mixture={mlm: 1}", "phases.a.train.steps=2"]
    common.append("phases.b.train.steps=1")
    run = trainings.run([*common, "phases.b.objective.rate=0.4", "phases.b.data.seq_len=600", "run.stop_step=1"])
    changes = ["phases.b.objective.rate=0.15", "phases.b.data.seq_len=50"]
    later = checked("tiny", run.folder, *trainings.settings, *common, *changes).phases[1]
    assert later.config.objective.components["mlm"].rate == 0.15 and later.architecture.max_positions == 600


def test_a_branch_does_not_warm_up_again(unbroken, recipe, tmp_path):
    assert checked(recipe, tmp_path, f"model.init_from={unbroken.folder}", "run.start_phase=long").lr(1) == 1e-3


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("train.validate_rows=7 phases.long.train.validate_rows=8", "since phases.long.train.validate_rows replaces"),
        ("optimizer.schedule=linear", "jumps from"),
    ],
)
def test_a_likely_mistake_on_a_resume_gets_a_warning(recipe, stopped, caplog, settings, warning):
    checked(recipe, stopped, *settings.split())
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("phases.decay.data.train=missing", "decay: .*missing"),
        ("phases.decay.parallel.tensor=3", "decay: .*parallel.tensor=3"),
        ("phases.decay.objective.kind=span", "decay: .*sentinel"),
        ("phases.decay.decoder.kind=cros", "decay: decoder.kind"),
        ("phases.decay.model.layers=3", "decay: model.layers can't differ"),
        ("phases.decay.optimizer.final_lr=1", "decay: optimizer.final_lr is above"),
        ("phases.decay.train.initial_batch=4 phases.decay.train.batch_rampup=2", "decay: train.initial_batch is 4"),
        ("model.family=bert model.window=0 model.max_positions=64", "long: data.seq_len=256 is more than"),
        (
            "phases.decay.data.seq_len=1e6 phases.decay.train.micro_batch=64 phases.decay.train.global_batch=64",
            "decay: A micro-batch",
        ),
        ("phases.decya.train.steps=3", "no phase decya"),
        ("phases.decay.data.seqlen=3", "in phases.decay. Did you mean data.seq_len"),
        ("phases.decay.train.tokens=null", "decay: there is no budget"),
        ("run.start_phase=decay", "needs a model to start from"),
        ("run.start_phase=end model.init_from=x", "one of the phases"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_before_step_1(recipe, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        preflight(load_config(str(recipe), [f"run.dir={tmp_path}", *settings.split()]), DistContext())


def test_no_phase_may_train_on_what_another_validates_on(recipe, tmp_path):
    a, b = (recipe.with_name(name) for name in ("half_a", "half_b"))
    settings = f"data.split=null data.valid={b} data.train={a} phases.long.data.train={a} phases.decay.data.valid=null"
    with pytest.raises(UserError, match=r"short: data.valid is not held out"):
        checked(recipe, tmp_path, *settings.split())


def test_plan_slurm_preview_and_report_know_the_phases(unbroken, recipe, tmp_path):
    plan = command("plan", recipe, "--gpus", 2, "--gpu", "h100", "--json").json()
    assert [(phase["name"], phase["seq_len"]) for phase in plan["phases"]] == [
        ("short", 64),
        ("long", 256),
        ("decay", 256),
    ]
    assert plan["estimated_days"] == pytest.approx(
        sum(phase["layouts"][0]["estimated_days"] for phase in plan["phases"])
    )
    assert (
        load_config(str(recipe), plan["overrides"]).phases["decay"]["parallel"]["tensor"]
        == plan["phases"][2]["layouts"][0]["tensor"]
    )

    script = command("slurm", recipe, f"run.dir={tmp_path}/run", "--tasks-per-node", 1, "--json").json()["script"]
    listing = script[script.index("train=(") :].partition("\n)\n")[0] + '\n)\nprintf "%s\\n" "${train[@]}"'
    (tmp_path / "words.sh").write_text(listing)
    words = os.popen(f"bash {tmp_path}/words.sh").read().splitlines()
    queued = checked(os.devnull, tmp_path / "run", *(word for word in words if "=" in word and "run.dir" not in word))
    assert [phase.steps[-1] for phase in queued.timeline.phases] == last_steps(unbroken)
    assert queued.recipe.phases == Checkpoint(unbroken.checkpoint()).metadata.recipe.phases

    assert "in the phase long" in command("preview", recipe, "--step", last_steps(unbroken)[0] + 1).check().stdout
    command("report", unbroken.folder, "--output", tmp_path / "page.html").check()
    page = (tmp_path / "page.html").read_text()
    assert '<td class="text">decay</td>' in page and f"of {last_steps(unbroken)[2]}<" in page and "-phase2" in page


def test_the_best_checkpoints_are_kept(trainings, tmp_path):
    run = trainings.run("checkpoint.keep=1 checkpoint.keep_best=2 train.validate_every=1 optimizer.lr=0.3")
    losses = run.column("valid_export_loss")
    best = sorted(range(1, 11), key=lambda step: losses[step - 1])[:2]
    assert best != [10, 9] and [step for step, _ in Checkpoint(run.checkpoint()).metadata.progress.best] == best
    assert run.kept == [f"step-{step:08}" for step in sorted({*best, 10})]
    exported = command("export", run.folder, "--average", "best,last", "--output", tmp_path / "model", "--json").json()
    assert exported["averaged_steps"] == sorted({*best, 10})


@pytest.mark.parametrize("name", ["modernbert", "mmbert", "ultrabert"])
def test_a_published_recipe_scales_down(recipe, unbroken, tmp_path, name):
    data = f"data.train={recipe.with_name('half_*')} data.split=9,1 data.seq_len=32 phases.long.data.seq_len=64"
    shape = "model.layers=3 model.hidden=32 model.heads=2 model.window=8 train.tokens=8000 train.batch_tokens=256"
    teacher = [f"distill.teacher={unbroken.folder}"] if name == "ultrabert" else []
    run = train(f"{name}-recipe", tmp_path / "run", *data.split(), *shape.split(), *teacher, "train.validate_rows=4")
    assert 8000 <= run.column("tokens")[-1] < 8000 + 3 * 256 and run.column("phase")[-1] == (2 if teacher else 3)
    first = json.loads((run.folder / "validation.step0.json").read_text())["valid_loss"]
    assert run.column("valid_loss")[0] < first and bool(run.column("kl_divergence")) == bool(teacher)
    export(run.folder, tmp_path / "model")
    assert AutoConfig.from_pretrained(tmp_path / "model").model_type == name.replace("mmbert", "modernbert")
