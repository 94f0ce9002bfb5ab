"""Scores during training."""

import json
import os
import shutil
import signal
import subprocess
from functools import partial

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import load_config
from megabpdec.config.loading import as_overrides
from megabpdec.errors import UserError
from megabpdec.scoring import launcher, scorer
from megabpdec.scoring.evaluations import evaluate_encoder
from megabpdec.scoring.stored import RunScores
from megabpdec.slurm.job_script import SlurmRequest, with_scoring_job
from tests import sabotage
from tests.jobs import Job, assert_identical, command
from tests.training.test_trackers import losses_in_wandb

SAVES = ["checkpoint.every=2", "checkpoint.keep=1"]


def scoring(task_files, *more):
    return [*SAVES, "score.tasks=similarity,mlm", f"score.data={task_files}", *more]


def steps_of(run):
    return {task: [each["step"] for each in scores] for task, scores in RunScores.read(run).by_task().items()}


@pytest.fixture
def unscored(trainings, task_files, tmp_path):
    """A finished run that nobody has scored. It has kept step 10, and its backlog: steps 8 and 6."""
    run = trainings.once(scoring(task_files, "score.start=false", "score.backlog=2"))
    assert run.kept == [f"step-{step:08}" for step in (6, 8, 10)] and "step 4 may be pruned" in run.outcome.stderr
    return shutil.copytree(run.folder, tmp_path / "run")


def at_usual_priority():
    """Or the other tests would starve the scorer."""
    launcher.NICENESS = 0


def kill_the_scorer(*_):
    for child in psutil.Process().children():
        child.kill()


def test_training_is_the_same_and_a_killed_scorer_is_replaced(trainings, task_files, tmp_path):
    kill = sabotage.each(at_usual_priority, sabotage.at(sabotage.STEP, kill_the_scorer, call=5))
    run = trainings.run(scoring(task_files, "checkpoint.background=false"), folder=tmp_path / "run", before=kill)
    assert "The last scorer ended with code -9" in run.outcome.check().stderr
    assert_identical(run, trainings.once())

    expected = {task: [2, 4, 6, 8, 10] for task in ("similarity", "mlm")}
    waiting = Job("score", run.folder, "--json", before=partial(wait_for_scores, run.folder, expected))
    stored = waiting.finish().json()
    for task in expected:
        alone = evaluate_encoder(task, str(run.checkpoint(10)), task_files).as_json()
        assert {name: stored[task][-1][name] for name in alone} == pytest.approx(alone)

    events = EventAccumulator(str(run.folder / "tensorboard/scores")).Reload()
    points = [(event.step, event.value) for event in events.Scalars("score/mlm/loss")]
    assert points == [(each["step"], pytest.approx(each["loss"])) for each in stored["mlm"]]
    command("report", run.folder, "--output", tmp_path / "report.html").check()
    page = (tmp_path / "report.html").read_text()
    assert 'data-metric="score/similarity"><figcaption>similarity: spearman on 60 examples' in page
    assert f"<td>{stored['mlm'][-1]['score']:.3f}</td>" in page and str(task_files) not in page


def wait_for_scores(run, expected):
    """So that it is the run's own scorer that computes them."""
    while steps_of(run) != expected:
        sabotage.doze(0.1)


def test_a_scorer_that_is_killed_midway_loses_nothing(unscored):
    kill = sabotage.at("megabpdec.scoring.scorer:score_task", sabotage.send(signal.SIGKILL), call=4)
    assert command("score", unscored, before=kill).codes == [-signal.SIGKILL]
    assert steps_of(unscored) == {"similarity": [8, 10], "mlm": [10]}
    written = {path: path.stat().st_mtime_ns for path in unscored.glob("scores/step-*/*.json")}

    table = command("score", unscored).check().stdout
    assert steps_of(unscored) == {"similarity": [6, 8, 10], "mlm": [6, 8, 10]} and "spearman on 60 examples" in table
    assert written.items() < {path: path.stat().st_mtime_ns for path in unscored.glob("scores/step-*/*.json")}.items()
    assert not any((unscored / "scores/.exports").iterdir())


def test_a_checkpoint_is_not_pruned_while_it_is_read(unscored, monkeypatch):
    from megabpdec.finetune import models

    manager, write, left = CheckpointManager(unscored), models.write_hf, []

    def prune_meanwhile(*arguments):
        manager.prune(12, 1, [])
        left.append(manager.steps())
        return write(*arguments)

    monkeypatch.setattr(models, "write_hf", prune_meanwhile)
    assert scorer.score_checkpoints(unscored) == [] and left == [[10]]
    manager.prune(12, 1, [])
    assert manager.steps() == [] and steps_of(unscored) == {"similarity": [10], "mlm": [10]}


def test_scored_checkpoints_are_pruned_and_steps_that_are_taken_again_are_scored_again(unscored, trainings):
    scorer.score_checkpoints(unscored)
    shutil.rmtree(unscored / "checkpoints/step-00000010")
    run = trainings.run(
        [*SAVES, "score.start=false", "optimizer.lr=0.1"], folder=unscored
    )  # the tasks are the run's own
    assert run.kept == ["step-00000010"] and steps_of(unscored) == {"similarity": [6, 8], "mlm": [6, 8]}
    [earlier] = unscored.glob("scores/step-00000010.superseded-*/mlm-*.json")
    scorer.score_checkpoints(unscored)
    assert RunScores.read(unscored).by_task()["mlm"][-1]["score"] != json.loads(earlier.read_text())["score"]


def test_a_task_that_crashes_and_a_damaged_file_hold_up_nothing_else(unscored, monkeypatch):
    def fails_for_one(task, *arguments, score_task=scorer.score_task):
        return score_task(task, *arguments) if task == "mlm" else 1 / 0

    monkeypatch.setattr(scorer, "score_task", fails_for_one)
    damaged = RunScores.read(unscored).file(8, "mlm")
    damaged.parent.mkdir()
    damaged.touch()
    assert len(scorer.score_checkpoints(unscored)) == 3 and steps_of(unscored) == {"similarity": [], "mlm": [6, 10]}


def test_tasks_from_the_command_line_and_from_the_config_keep_each_others_settings(unscored, trainings, task_files):
    scorer.add_tasks(unscored, {"mlm": ["data.seq_len=9"], "retrieval": []}, [task_files])
    scorer.add_tasks(unscored, {"mlm": ["data.dev_rows=5"]}, [])
    assert RunScores.read(unscored).plan.tasks["mlm"].overrides == ["data.seq_len=9", "data.dev_rows=5"]
    trainings.run(
        [*SAVES, "train.steps=11", "score.tasks=similarity", "score.start=false"], folder=unscored
    ).outcome.check()
    assert list(RunScores.read(unscored).plan.tasks) == ["retrieval", "similarity"]


def fail_to_start():
    def refuse(*arguments, **options):
        raise OSError("no more processes")

    subprocess.Popen = refuse


def test_nothing_that_goes_wrong_with_scoring_stops_a_run(trainings, task_files, tmp_path):
    data = shutil.copytree(task_files, tmp_path / "data")
    settings, folder = (
        scoring(os.path.relpath(data), "score.at=milestones", "checkpoint.milestones=3"),
        tmp_path / "run",
    )
    run = trainings.run([*settings, "run.stop_step=4"], folder=folder, before=fail_to_start)
    assert "Scoring is held up (no more processes)" in run.outcome.check().stderr
    away = data.rename(tmp_path / "away")
    assert trainings.run([*settings, "score.start=false"], folder=folder).status["state"] == "finished"

    away.rename(data)
    shutil.rmtree(data / "mlm")
    with (data / "similarity/dev.jsonl").open("a") as file:
        file.write('{"sentence1": "a", "sentence2": "the", "score": 1}')
    failures = scorer.score_checkpoints(folder)
    assert [failure.partition(" failed")[0] for failure in failures[::2]] == [
        "similarity at step 10",
        "similarity at step 3",
    ]
    assert "have changed" in failures[0] and "doesn't exist" in failures[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("score.tasks=retreival", "Did you mean retrieval"),
        ("score.tasks=sst2", "No data folder holds the task sst2"),
        ("score.tasks={mlm:{data.seq_len:99}}", "reads at most 40 tokens"),
        ("score.slurm={python:x}", "Unknown setting python in score.slurm"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(trainings, task_files, settings, message):
    run = trainings.run(scoring(task_files, settings.replace(":", ": ")))
    assert message in run.outcome.error() and not any(run.folder.iterdir())


def test_a_finished_run_can_be_given_tasks_that_fine_tune(trainings, task_files, tmp_path):
    run = shutil.copytree(trainings.once().folder, tmp_path / "run")
    with pytest.raises(UserError, match="has no tasks to score"):
        scorer.score_checkpoints(run)
    line = ["tasks=embed,retrieval/own", "finetune.train.steps=2", f"retrieval/own.data.path={task_files}/retrieval"]
    stored = command("score", run, *line, "--data", task_files, "--follow", "--json").json()
    assert [(task, each["step"], each["examples"]) for task in stored for each in stored[task]] == [
        ("embed", 10, 30),
        ("retrieval/own", 10, 40),
    ]


def test_a_slurm_job_gets_a_scoring_job_unless_the_user_chose_otherwise():
    request = SlurmRequest(nodes=2, gpus_per_node="h100:8", partition="big", sbatch=["--qos=a"], setup=["export KEY=1"])

    def of_job(*settings, request=request):
        config = with_scoring_job(load_config("tiny", ["score.tasks={sst2: {train.epochs: 1}}", *settings]), request)
        score = load_config(os.devnull, as_overrides(config)).score
        assert score.tasks == {"sst2": {"train.epochs": "1"}}
        return score.slurm

    assert of_job() == {"gpus_per_node": "h100:8", "partition": "big", "sbatch": ["--qos=a"]}
    assert of_job(request=SlurmRequest()) == {}
    assert of_job("score.threads=8") is of_job("score.slurm=null") is of_job(request=SlurmRequest(wrapper="x")) is None


@pytest.mark.slow
def test_the_scores_reach_wandb_and_mlflow_once(trainings, task_files, tmp_path, monkeypatch):
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    settings = scoring(task_files, "run.track=wandb,mlflow", "checkpoint.every=5", "score.tasks=mlm")
    run = trainings.run(settings, folder=tmp_path / "run", environment=variables, before=at_usual_priority)
    waiting = partial(wait_for_scores, run.folder, {"mlm": [5, 10]})
    stored = command("score", run.folder, "--json", environment=variables, before=waiting).json()["mlm"]
    expected, ids = (
        [(each["step"], each["score"]) for each in stored],
        json.loads((run.folder / "trackers.json").read_text()),
    )

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    assert (
        sorted((each.step, each.value) for each in MlflowClient().get_metric_history(ids["mlflow"], "score mlm"))
        == expected
    )
    in_wandb = [
        point for name, *point in losses_in_wandb(run.folder, "score/mlm") if name == f"run-{ids['wandb']}-scores"
    ]
    assert sorted(map(tuple, in_wandb)) == expected
