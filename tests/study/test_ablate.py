"""Studies of a toy model."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from megabpdec.errors import UserError
from megabpdec.finetune.job import finetune
from megabpdec.study.job import PRELOADED_MODULES, ablate, lock_and_store_plan, worker_environments
from megabpdec.study.plan import plan_study
from megabpdec.study.scoring import score_run
from megabpdec.study.spec import load_study
from tests.jobs import TOY, Job, Outcome, Trained, assert_identical, command
from tests.study.studies import ARMS, write_study


def planned(file, *overrides, folder=None):
    return plan_study(load_study(str(file), overrides), "toy", folder or file.parent / "out", [file.parent])


def resume(file, *overrides):
    """For a study that needs no more processes."""
    return ablate(load_study(str(file), overrides), "toy", file.parent / "out", [file.parent], None, False, None)


@pytest.fixture(scope="module")
def finished(manual, trainings, tmp_path_factory):
    """Its commands are started from here, which spares a server its slow imports."""
    file = write_study(tmp_path_factory.mktemp("study"), manual / "all")
    study = planned(file)
    with lock_and_store_plan(study):
        for run in study.unfinished:
            settings = ARMS[run.variant.arm] | {"model.layers": 1, "train.steps": 6, "run.seed": run.seed}
            with pytest.raises(UserError, match="has not finished pretraining"):
                score_run(study.folder, run.name)
            trainings.run(settings, folder=run.folder).outcome.check()
            score_run(study.folder, run.name)
    return file, resume(file).results


def test_a_score_is_what_finetuning_the_run_gives(finished):
    file, results = finished
    run = Trained(file.parent / "out/bpdec-6-steps/seed-2", Outcome([0], "", ""))
    tuning = ["train.epochs=1", "train.global_batch=8", "optimizer.lr=1e-3", "run.seed=2"]
    alone = finetune("classify", str(run.folder), file.parent, None, tuning)
    assert (
        json.loads(next(run.folder.glob("scores/classify-*.json")).read_text())["trials"] == alone.as_json()["trials"]
    )
    tasks, probe = (table.rows[1] for table in results.tables)
    assert (tasks.arm, tasks.tokens) == ("bpdec", run.metrics[-1]["tokens"])
    assert tasks.cells["classify"].by_seed == {2: alone.score} and probe.cells["loss, masks hidden"].difference


def test_every_arm_exports_the_same_number_of_parameters(finished):
    file, results = finished
    tensors = load_file(file.parent / "out/bpdec-6-steps/seed-2/encoder/model.safetensors")
    count = sum(tensor.numel() for tensor in tensors.values())
    assert results.parameters == {"mlm": count, "bpdec": count}
    assert f"{count:,} for mlm, {count:,} for bpdec." in (file.parent / "out/results.md").read_text()


def test_every_preloaded_module_exists():
    assert [name for name in PRELOADED_MODULES if not importlib.util.find_spec(name)] == []


def test_only_what_has_changed_is_left_to_do(finished, tmp_path):
    file = finished[0]

    def left(*overrides, file=file):
        runs = planned(file, *overrides, folder=finished[0].parent / "out").unfinished
        return [(run.seed, run.is_trained, *run.unscored) for run in runs]

    assert left() == left("finetune.train.micro_batch=4") == []
    assert left("seeds=2,3") == [(3, False, "classify", "probe")] * 2
    assert left("finetune.optimizer.clip=0.5") == [(2, True, "classify")] * 2  # for every arm alike
    assert left("probe.rows=17") == [(2, True, "probe")] * 2
    shutil.copytree(file.parent / "classify", tmp_path / "classify")
    moved = Path(shutil.copy(file, tmp_path))
    assert left(file=moved) == []
    (tmp_path / "classify/dev.jsonl").write_text('{"text": "the name", "label": "name"}')
    assert left(file=moved) == [(2, True, "classify")] * 2


def test_runs_with_other_settings_and_a_second_command_are_refused(finished):
    file = finished[0]
    before = (file.parent / "out/study.json").read_bytes()
    changed = planned(file, "optimizer.lr=0.5", "seeds=7")
    with pytest.raises(UserError, match=r"optimizer.lr \(was 0.001, now 0.5\)"), lock_and_store_plan(changed):
        pass
    assert (file.parent / "out/study.json").read_bytes() == before
    with lock_and_store_plan(planned(file, "train.micro_batch=4")), pytest.raises(UserError, match="Another `ablate`"):
        resume(file)


def test_an_arm_whose_own_setting_does_nothing_gets_a_warning(manual, tmp_path, caplog):
    arms = {"mlm": {"decoder.layers": 0}, "theta": {"model.rope_theta": 500}}
    planned(write_study(tmp_path, manual / "all", arms=arms), "decoder.mix=0.5")
    assert [line.split()[0] for line in caplog.messages if "has no effect" in line] == ["model.rope_theta"]


def test_later_seeds_keep_the_dropout_that_the_first_had(manual, trainings, tmp_path):
    settings = {name: value for name, value in TOY.items() if name != "model.dropout"}
    source = trainings.once("model.dropout=0.3 train.steps=1")
    settings |= {"data.train": str(manual / "all"), "model.init_from": str(source.folder)}
    study = planned(write_study(tmp_path, manual / "all", base="continue", settings=settings, arms={"mlm": None}))
    assert study.arms["mlm"].config.model.dropout == 0.3
    with lock_and_store_plan(study):
        queued = study.unfinished[0].folder
        queued.mkdir()
        (queued / "train.sbatch").touch()
    arm = queued.with_name("arm.json")  # now as a release that didn't inherit dropout stored it
    arm.write_text(arm.read_text().replace('"model.dropout": 0.3', '"model.dropout": 0.1'))
    assert planned(tmp_path / "toy.yaml").arms["mlm"].config.model.dropout == 0.1


def test_a_queued_run_and_its_source_model_are_fixed_too(manual, trainings, tmp_path):
    source = trainings.run("model.layers=1 train.steps=3 run.stop_step=2")
    file = write_study(tmp_path, manual / "all")
    study = planned(file, f"model.init_from={source.folder}")
    with lock_and_store_plan(study):
        queued = study.unfinished[0].folder
        queued.mkdir()
        (queued / "train.sbatch").touch()
    trainings.run("model.layers=1 train.steps=3", folder=source.folder).outcome.check()
    moved_on = planned(file, f"model.init_from={source.folder}")
    with pytest.raises(UserError, match=r"model.init_step \(was 2, now 3\)"), lock_and_store_plan(moved_on):
        pass


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks=sst2", "No data folder holds the task sst2"),
        ("data.split=null", "The probe needs validation data"),
        ("finetune.data.label=nothing", "nothing"),
        ("model.export_as=none", "A study scores each run's export"),
        ("parallel.tensor=2", "without --slurm trains in one process"),
    ],
)
def test_what_would_fail_later_is_refused_before_anything_is_written(manual, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        resume(write_study(tmp_path, manual / "all"), override)
    assert not (tmp_path / "out").exists()


def test_each_job_gets_its_own_gpu_of_those_that_the_user_chose(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert [env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(None, runs=9)] == ["5", "3"]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(4, runs=3)] == ["5", "3", "5"]


@pytest.mark.slow
def test_a_study_is_stopped_and_resumed_and_outlives_an_arm_that_diverges(manual, trainings, tmp_path):
    arms = {"bpdec": ARMS["bpdec"], "diverging": {"optimizer.lr": 1e30}}
    file = write_study(tmp_path, manual / "all", arms=arms)
    line = ["ablate", file, "train.steps=60", "--data", tmp_path, "--output", tmp_path / "out", "--json"]
    run = Trained(tmp_path / "out/bpdec-60-steps/seed-2", Outcome([0], "", ""))
    job = Job(*line)
    assert job.wait_for(lambda: (run.folder / "metrics.jsonl").exists() and (run.folder / "metrics.jsonl").read_text())
    job.processes[0].terminate()
    assert job.finish().json()["finished"] == 0
    assert run.status["state"] == "stopped" and 0 < run.status["step"] < 60

    outcome = command(*line, "--jobs", 2)
    assert "diverging-60-steps/seed-2 failed: The gradient has not been finite" in outcome.error()
    assert json.loads(outcome.stdout)["finished"] == 1 and not (run.folder / "metrics.superseded.jsonl").exists()
    assert "diverging-60-steps" in (tmp_path / "out/report.html").read_text()
    assert_identical(run, trainings.run("model.layers=1 train.steps=60 decoder.layers=1 run.seed=2"))


def test_a_study_never_lowers_a_runs_checkpoint_keep(finished):
    study = planned(finished[0], "checkpoint.keep=1")
    assert [study.config(run).checkpoint.keep for run in study.plan.runs(study.folder)] == [3, 3]


def test_a_study_does_not_start_from_an_unfinished_run(finished, trainings, tmp_path):
    source = shutil.copytree(
        trainings.once("checkpoint.every=2 checkpoint.keep=3 checkpoint.milestones=3").folder, tmp_path / "run"
    )
    shutil.rmtree(source / "checkpoints/step-00000010")
    with pytest.raises(UserError, match="unfinished, at step 8 of 10"):
        planned(finished[0], f"model.init_from={source}", "model.layers=2", folder=tmp_path / "out")
