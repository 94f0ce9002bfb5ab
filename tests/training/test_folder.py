import fcntl
import os
import shutil
import signal
import threading
from functools import partial

from megabpdec.parallel.world import World
from megabpdec.training.folder import LOCK, claim_folder
from tests.jobs import assert_identical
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
        with claim_folder(tmp_path, World()):
            assert lease.closed


def put_a_run_there(finished, folder, *_):
    shutil.copytree(finished, folder, dirs_exist_ok=True)


def test_a_job_that_came_and_went_during_start_up_is_not_trained_over(trainings, tmp_path):
    overtake = partial(put_a_run_there, trainings.once().folder, tmp_path)
    run = trainings.run(folder=tmp_path, before=at("megabpdec.training.checks:prepare", overtake))
    assert "while this one started" in run.outcome.error() and run.kept == ["step-00000010"]
