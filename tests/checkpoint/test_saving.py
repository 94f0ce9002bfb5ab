"""Saving in the background, by the clock, and onto a disk that is full."""

import ctypes
import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.jobs import Trained, assert_identical, command
from tests.sabotage import STEP, WRITE, at, each, send

SHORT = "train.steps=6 train.validate_every=0"
BLOCKING = f"{SHORT} checkpoint.milestones=2 checkpoint.background=false"
DISK_IS_READY = threading.Event()


def wait_for_the_disk(*_):
    assert DISK_IS_READY.wait(60)


def free_the_disk(*_):
    DISK_IS_READY.set()


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(trainings):
    slow_disk = each(at(WRITE, wait_for_the_disk, rank=1), at(STEP, free_the_disk, call=5))
    run = trainings.run(f"{SHORT} checkpoint.milestones=2", 2, before=slow_disk)
    blocking = trainings.once(BLOCKING, 2)
    assert_identical(run, blocking)
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(run.tensors(kind, 2), blocking.tensors(kind, 2), rtol=0, atol=0)
    assert len(run.tensors(step=2)) == len(run.tensors()) > 0


def let_an_hour_pass(saver):
    saver._last_time -= 3600


def test_one_ranks_clock_makes_all_save(trainings):
    run = trainings.run(
        f"{SHORT} checkpoint.minutes=30",
        2,
        before=at("megabpdec.training.checkpointing:Saver.poll", let_an_hour_pass, 4, rank=1),
    )
    assert run.outcome.codes == [0, 0] and run.kept == ["step-00000004", "step-00000006"]


def test_a_rank_killed_between_two_of_its_files_with_keep_1(trainings):
    settings = f"{SHORT} checkpoint.every=3 checkpoint.keep=1"
    killed = trainings.run(settings, 2, before=at(WRITE, send(signal.SIGKILL), call=5, rank=1))
    assert "Rank 1 " in killed.outcome.error() and killed.status["step"] == 3
    assert [name for name in killed.kept if not name.endswith(".partial")] == ["step-00000003"]
    run = trainings.run(settings, 2, killed.folder)
    assert_identical(run, trainings.once(BLOCKING, 2))
    assert run.kept == ["step-00000006"]


@pytest.fixture
def small_disk(tmp_path):
    """The id of a process that has 8 MB mounted on `tmp_path`, where only it sees them."""
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    script = 'mount -t tmpfs -o size=8m small "$0" && echo mounted && cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, tmp_path], text=True, **pipes) as holder:
        if (answer := holder.stdout.readline().strip()) != "mounted":
            pytest.skip(f"a private mount isn't allowed here: {answer}")
        yield holder.pid


def share_mounts_with(pid):
    here, setns = Path.cwd(), ctypes.CDLL(None, use_errno=True).setns
    for descriptor in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]:
        assert setns(descriptor, 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(here)


def fill(folder, spare, *_):
    with (folder / "ballast").open("wb", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(4096)):
                pass
        file.truncate(file.tell() - spare)


@pytest.mark.parametrize(
    ("ranks", "spare", "background"), [pytest.param(2, 300_000, True, marks=pytest.mark.slow), (1, 0, False)]
)
def test_a_full_disk(trainings, tmp_path, small_disk, ranks, spare, background):
    enter, seen = partial(share_mounts_with, small_disk), Path(f"/proc/{small_disk}/root{tmp_path}")
    settings = f"checkpoint.every=3 checkpoint.keep=1 checkpoint.background={background}"
    trainings.run(f"{settings} run.stop_step=3", ranks, tmp_path, before=enter).outcome.check()
    filling = at("megabpdec.training.checkpointing:Saver.begin", partial(fill, tmp_path, spare), rank=0)
    failed = Trained(seen, trainings.run(settings, ranks, tmp_path, before=each(enter, filling)).outcome)
    assert "The disk is full" in failed.outcome.error() and "No space left on device" in failed.outcome.error()
    assert failed.kept == ["step-00000003"] and failed.status["step"] == 3
    assert command("inspect", tmp_path, "--json", before=enter).json()["step"] == 3

    (seen / "ballast").unlink()
    resumed = trainings.run(settings, ranks, tmp_path, before=enter)
    assert_identical(Trained(seen, resumed.outcome), trainings.once("", 2) if ranks > 1 else trainings.once())
