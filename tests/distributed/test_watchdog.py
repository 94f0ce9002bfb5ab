"""One rank's trouble ends every rank, with one message and with no launcher's help.

The diagnoses are tested on a fake clock. The tests with real ranks wait for real, so most of them are slow.
"""

import os
import signal
import socket
import time
from functools import partial
from types import SimpleNamespace

import pytest

from megabpdec.config.schema import RunConfig
from megabpdec.distributed.watchdog import FailureDetector, Heartbeat, RankProcess
from tests.jobs import Trained
from tests.sabotage import STEP, WRITE, at, doze, each, send, sleep

TIMEOUT = 3  # seconds
IMPATIENT = f"run.timeout_minutes={TIMEOUT / 60}"
MICRO_BATCH = "megabpdec.distributed.pipeline:StageModule.forward"
VALIDATION = "megabpdec.engine.engine:Engine.evaluate"
IN_A_COLLECTIVE = "/lib/torch/distributed/distributed_c10d.py:9 in all_reduce"


class FakeJob:
    """One rank's view of a job that allows 1 minute without progress, or 5 when it is patient."""

    def __init__(self, world_size, rank=0):
        peers = range(1, world_size) if rank == 0 else [0]
        self.links = {
            peer: SimpleNamespace(latest=Heartbeat(), last_heard=0, is_broken=False, network_error=None)
            for peer in peers
        }
        processes = [RankProcess(number, f"n{number}", 7, 0) for number in range(world_size)]
        self.detector = FailureDetector(RunConfig(timeout_minutes=1, patience_minutes=5), rank, processes, self.links)

    def run(self, seconds, silent=(), progress=True, is_patient=False, place="train.py:1 in main"):
        """The first diagnosis within so many seconds, in which this rank hears from all peers but the `silent` ones."""
        for _ in range(seconds):
            self.detector.advance_clock(1)
            if progress:
                self.detector.note_progress()
            for peer in self.links.keys() - set(silent):
                self.links[peer].last_heard = self.detector.clock
            diagnosis = self.detector.diagnose(Heartbeat([place], self.detector.stalled(is_patient)))
            if diagnosis:
                return diagnosis
        return None


@pytest.mark.parametrize(("rank", "victim"), [(0, 2), (2, 0)])
def test_a_silent_rank_is_frozen_just_within_the_timeout(rank, victim):
    job = FakeJob(3, rank)
    job.links[victim].latest = Heartbeat(["data.py:3 in read"])
    assert job.run(600) is None and job.run(50, silent=[victim]) is None
    message, kill, suspects = job.run(9, silent=[victim])
    assert message.startswith(f"Rank {victim} (process 7 on n{victim}) is frozen") and message.endswith(":3 in read")
    assert (kill, suspects) == ([victim], (victim,))


def test_a_closed_connection_is_a_death_unless_the_rank_has_finished():
    job = FakeJob(3)
    job.links[1].latest, job.links[1].is_broken = Heartbeat(is_leaving=True), True
    assert job.run(600, silent=[1]) is None
    job.links[2].is_broken = True
    assert job.run(1).message.startswith("Rank 2 (process 7 on n2) died")


def test_a_network_error_is_not_taken_for_a_death():
    job = FakeJob(2)
    job.links[1].is_broken, job.links[1].network_error = True, "No route to host"
    assert "on n1) can't be reached from n0 (No route to host)" in job.run(1).message


def test_the_other_ranks_leave_a_hang_to_rank_0_and_follow_it_in_silence():
    job = FakeJob(3, rank=1)
    job.links[0].latest = Heartbeat([IN_A_COLLECTIVE], "timeout_minutes")
    assert job.run(600, progress=False) is None
    job.links[0].latest = Heartbeat(kill=[2])
    assert job.run(1)[:2] == (None, [2])


def test_a_stuck_rank_is_the_one_that_is_in_no_collective():
    job = FakeJob(2)
    assert job.run(600, progress=False, place=IN_A_COLLECTIVE) is None, "rank 1 still makes progress"
    job.links[1].latest = Heartbeat(["data.py:3 in read"], "timeout_minutes")
    message, _, suspects = job.run(1, progress=False, place=IN_A_COLLECTIVE)
    assert message.startswith("Rank 1 ") and "no progress within run.timeout_minutes=1" in message
    assert message.endswith(f" in read\nWaiting at {IN_A_COLLECTIVE}: rank 0") and suspects == (1,)


def test_if_no_rank_is_in_a_collective_the_odd_one_is_blamed():
    """With NCCL, a rank waits wherever it next reads from its GPU."""
    job, usual = FakeJob(4), "engine.py:9 in _sums"
    for rank, link in job.links.items():
        link.latest = Heartbeat(["loader.py:5 in prefetched" if rank == 2 else usual], "timeout_minutes")
    message = job.run(60, progress=False, place=usual).message
    assert message.startswith("Rank 2 (process 7 on n2) is stuck") and message.endswith("_sums: rank 0, 1, 3")


def test_a_long_operation_has_a_longer_limit():
    job = FakeJob(1)
    assert job.run(290, progress=False, is_patient=True) is None
    assert "run.patience_minutes=5" in job.run(9, progress=False, is_patient=True).message


def test_the_time_that_a_job_is_suspended_does_not_count():
    job = FakeJob(2)
    job.detector.advance_clock(3600)
    assert job.run(1, silent=[1], progress=False) is None and job.detector.stalled(is_patient=False) is None


def test_a_broken_gpu_makes_its_node_a_suspect():
    job = FakeJob(3)
    job.links[1].latest = Heartbeat(error="CUDA error: uncorrectable ECC error encountered")
    job.links[2].latest = Heartbeat(error="Connection closed")
    assert job.run(1).suspects == (1,)


def ended(trainings, folder, settings, ranks, before):
    """The outcome of a job whose ranks must all end by themselves."""
    environment = {"MEGABPDEC_FAILED_NODES": str(folder / "failed-nodes")}  # as a SLURM job sets it
    settings = f"train.validate_every=0 {settings}"
    outcome = trainings.start(settings, ranks, folder, before=before, environment=environment).finish(grace=60)
    assert outcome.left_behind == []
    return outcome


def linger_then(number, *_, seconds=1.5):
    time.sleep(seconds)  # for a heartbeat to see this
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(("ranks", "victim"), [pytest.param(3, 0, marks=pytest.mark.slow), (2, 1)])
def test_a_killed_rank(trainings, tmp_path, ranks, victim):
    outcome = ended(trainings, tmp_path, "", ranks, at(STEP, partial(linger_then, signal.SIGKILL), 3, victim))
    assert outcome.error().startswith(f"error: Rank {victim} (process ") and "died" in outcome.error()
    assert outcome.stderr.endswith(" in linger_then\n") and " in train_step\n" in outcome.stderr
    assert Trained(tmp_path, outcome).status["state"] == "running"
    assert f"ERROR Rank {victim} " in (tmp_path / "train.log").read_text()
    assert (tmp_path / "failed-nodes").read_text() == f"{socket.gethostname()}\n"


@pytest.mark.slow
def test_a_killed_rank_whose_peers_are_in_no_collective_that_would_tell_them(trainings, tmp_path):
    """As with NCCL."""
    trouble = each(at(STEP, sleep(1000), 2, rank=0), at(STEP, send(signal.SIGKILL), 2, rank=1))
    assert "Rank 1 " in ended(trainings, tmp_path, "", 2, trouble).error()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "target"), [(0, STEP), (1, VALIDATION)])
def test_a_frozen_rank(trainings, tmp_path, victim, target):
    freeze = partial(linger_then, signal.SIGSTOP, seconds=0.6)  # a short timeout has quick heartbeats
    outcome = ended(trainings, tmp_path, f"{IMPATIENT} train.validate_every=5", 2, at(target, freeze, 1, victim))
    assert f"Rank {victim} " in outcome.error() and "frozen" in outcome.error()
    assert outcome.stderr.endswith(" in linger_then\n")


@pytest.mark.slow
@pytest.mark.parametrize(("target", "layout"), [(STEP, ""), (MICRO_BATCH, "parallel.pipeline=2")])
def test_a_stuck_rank_is_told_from_those_that_wait_for_it(trainings, tmp_path, target, layout):
    outcome = ended(trainings, tmp_path, f"{IMPATIENT} {layout}", 2, at(target, sleep(1000), 3, rank=1))
    assert "Rank 1 " in outcome.error() and "no progress within run.timeout_minutes" in outcome.error()
    assert " in doze\nWaiting at " in outcome.stderr and outcome.stderr.endswith(": rank 0\n")
    assert outcome.error().removeprefix("error: ") in (tmp_path / "train.log").read_text()


def test_a_lone_rank_that_hangs_in_start_up_is_ended(trainings, tmp_path):
    hang = at("megabpdec.training.preflight:prepare", sleep(1000))
    outcome = ended(trainings, tmp_path, f"{IMPATIENT} run.patience_minutes=0.02", 1, hang)
    assert "run.patience_minutes=0.02" in outcome.error()


@pytest.mark.slow
def test_slow_work_and_a_suspended_job_are_not_stuck(trainings, tmp_path):
    long, short = sleep(TIMEOUT), sleep(TIMEOUT / 4)  # the watchdog acts after 0.8 of the timeout
    slowness = each(
        at("megabpdec.training.preflight:prepare", long, rank=0),
        at(STEP, long, rank=1),
        *(at(MICRO_BATCH, short, call, rank=1) for call in (5, 6, 7, 8)),  # all of step 2
        at(VALIDATION, long, rank=1),
        at(WRITE, long, rank=1),
    )
    job = trainings.start(f"{IMPATIENT} train.micro_batch=1 train.steps=3", 2, tmp_path, before=slowness)
    metrics = tmp_path / "metrics.jsonl"
    assert job.wait_for(lambda: metrics.exists() and metrics.stat().st_size), job.finish().stderr
    for number, seconds in [(signal.SIGSTOP, TIMEOUT), (signal.SIGCONT, 0)]:
        for process in job.processes:
            os.kill(process.pid, number)
        doze(seconds)
    assert Trained(tmp_path, job.finish()).column("step") == [1, 2, 3]


def throw(error, *_):
    raise error


def test_one_ranks_bug_is_the_only_traceback(trainings, tmp_path):
    outcome = ended(trainings, tmp_path, "", 2, at(STEP, partial(throw, KeyError("odd")), 2, rank=1))
    assert outcome.codes == [1, 1] and outcome.stderr.count("Traceback") == 1 and "error: Rank 1 " in outcome.stderr
    assert outcome.stderr.endswith("KeyError: 'odd'\n") and not (tmp_path / "failed-nodes").exists()


def test_one_ranks_trouble_with_its_data_is_one_line(trainings, tmp_path):
    stale = partial(throw, OSError(116, "Stale file handle"))
    outcome = ended(trainings, tmp_path, "", 2, at("megabpdec.training.trainer:Trainer.batches", stale, 3, rank=0))
    assert "Rank 0 " in outcome.error() and outcome.stderr.endswith("Stale file handle\n")
