import errno
import fcntl
import os
import shutil
import signal
import threading
from functools import partial

import pytest

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.training.preflight import LOCK, claim_folder
from megabpdec.training.trainer import train
from megabpdec.utils import files as locks
from tests.jobs import assert_identical, command
from tests.models import architecture_for
from tests.sabotage import STEP, at, sleep


def test_a_live_job_keeps_a_second_out_and_a_dead_one_does_not(trainings, tmp_path):
    first = trainings.start("checkpoint.every=2", 1, tmp_path, before=at(STEP, sleep(1000), call=6))
    assert first.wait_for((tmp_path / "checkpoints/step-00000002").exists), first.finish().stderr
    second = trainings.run(ranks=2, folder=tmp_path)
    os.kill(first.processes[0].pid, signal.SIGKILL)
    assert first.finish().codes == [-signal.SIGKILL]
    assert "Another job is training" in second.outcome.error() and second.status["state"] == "running"
    assert_identical(trainings.run(folder=tmp_path), trainings.once())


def test_a_batch_job_outwaits_a_lock_that_is_slow_to_go(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with (tmp_path / LOCK).open("a") as lease:
        fcntl.flock(lease, fcntl.LOCK_EX)
        threading.Timer(0.3, lease.close).start()
        with claim_folder(tmp_path, DistContext()):
            assert lease.closed


def put_a_run_there(finished, folder, *_):
    shutil.copytree(finished, folder, dirs_exist_ok=True)


def test_a_job_that_came_and_went_during_start_up_is_not_trained_over(trainings, tmp_path):
    overtake = partial(put_a_run_there, trainings.once().folder, tmp_path)
    run = trainings.run(folder=tmp_path, before=at("megabpdec.training.preflight:prepare", overtake))
    assert "while this one started" in run.outcome.error() and run.kept == ["step-00000010"]


def test_a_lock_that_each_machine_keeps_to_itself_still_keeps_a_second_job_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as Lustre's `localflock` looks from another machine
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    with (
        claim_folder(tmp_path, DistContext()),
        pytest.raises(UserError, match="Another job"),
        claim_folder(tmp_path, DistContext()),
    ):
        pass
    with claim_folder(tmp_path, DistContext()):
        assert (tmp_path / f"{LOCK}.lease").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EPERM, 524])
def test_a_file_system_without_flock_still_keeps_a_second_job_out(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    with locks.take_lock(tmp_path / LOCK, "busy"), pytest.raises(UserError, match="busy"):
        locks.take_lock(tmp_path / LOCK, "busy")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["thesis.tex", "metrics.jsonl", "status.json", "checkpoints/step-00000001/model.pt"])
def test_a_folder_of_the_users_files_is_left_alone(trainings, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="isn't a run's folder"):
        train(load_config("tiny", [*trainings.settings, f"run.dir={tmp_path}"]), DistContext(), None, None, None)
    assert files_in(tmp_path) == {tmp_path / name: b"{}"}


def test_a_config_a_schedulers_log_and_another_runs_tiles_may_be_there(trainings, tmp_path):
    for name in ("mine.yaml", "slurm-1.out", "tiles.json"):
        (tmp_path / name).write_text("mine")
    assert len(trainings.run("train.steps=1 train.validate_every=0", folder=tmp_path).metrics) == 1
    assert (tmp_path / "mine.yaml").read_text() == "mine"


@pytest.mark.parametrize("names_its_folder", [False, True], ids=["as written", "as version 1 wrote it"])
def test_a_copied_runs_config_trains_the_copy(trainings, tmp_path, names_its_folder):
    original = trainings.once().folder
    before, config = files_in(original), shutil.copytree(original, tmp_path / "copy") / "config.resolved.yaml"
    if names_its_folder:
        config.write_text(config.read_text().replace("  dir: null", f"  dir: {original}"))
    command("train", config, "train.steps=11", "train.validate_every=0").check()
    assert (config.parent / "checkpoints/step-00000011").is_dir() and files_in(original) == before


def test_in_an_edited_copy_of_a_resolved_config_properties_follow_the_family_and_sizes(trainings, tmp_path):
    resolved = (trainings.once().folder / "config.resolved.yaml").read_text()
    (tmp_path / "mine.yaml").write_text(resolved.replace("family: bert", "family: eurobert"))
    changes = ["model.heads=8", "model.activation=relu", "model.export_as=null"]
    found = architecture_for(load_config(str(tmp_path / "mine.yaml"), changes))
    assert found == architecture_for(load_config("tiny", [*trainings.settings, "model.family=eurobert", *changes]))
