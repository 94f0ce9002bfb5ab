"""Pruning removes only what the run wrote, and never gets in the way of the run or of a reader."""

import errno
import fcntl
import shutil

import pytest
import torch

from megabpdec.checkpoint.manager import CheckpointManager, open_checkpoint
from megabpdec.distributed.context import DistContext
from tests.jobs import assert_identical

OFTEN = "checkpoint.every=2 checkpoint.keep=3 checkpoint.milestones=3"


@pytest.fixture
def manager(trainings, tmp_path):
    """A copy of a run with checkpoints of steps 3, 6, 8 and 10."""
    return CheckpointManager(shutil.copytree(trainings.once(OFTEN).folder, tmp_path / "run"))


def test_the_users_files_stay(manager):
    mine = [manager.path(6) / "notes.txt", manager.folder / ".mine.partial/notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    manager.prune(10, 1, [])
    assert manager.steps() == [10, 6, 3] and [path.read_text() for path in mine] == ["mine", "mine"]


def keep_a_file_open_on_nfs():
    def refuse(path, *_, **__):
        raise OSError(errno.EBUSY, "Device or resource busy", f"{path}/.nfs0001")

    shutil.rmtree = refuse


def test_a_checkpoint_that_cannot_be_deleted_ends_no_run_and_blocks_no_restart(trainings):
    settings = "checkpoint.every=2 checkpoint.keep=1"
    run = trainings.run(f"{settings} run.stop_step=5", before=keep_a_file_open_on_nfs)
    assert "Can't remove" in run.outcome.check().stderr
    trainings.run(f"{settings} run.stop_step=7", folder=run.folder, before=keep_a_file_open_on_nfs).outcome.check()
    run = trainings.run(settings, folder=run.folder)
    assert_identical(run, trainings.once())
    assert run.kept == ["step-00000010"]


@pytest.mark.parametrize("disk_has_locks", [True, False])
def test_a_reader_wins_the_race(trainings, manager, monkeypatch, disk_has_locks):
    if not disk_has_locks:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    checkpoint = open_checkpoint(manager.folder.parent, 6, DistContext())
    manager.prune(10, 1, [])
    assert manager.path(6).exists() == disk_has_locks
    expected = trainings.once(OFTEN).tensors(step=6)
    assert all(torch.equal(checkpoint.read(name), tensor) for name, tensor in expected.items())
    assert checkpoint.tokenizer.vocab_size == 509

    checkpoint.release()
    manager.prune(10, 1, [])
    assert manager.steps() == [10, 3]
