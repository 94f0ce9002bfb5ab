"""One rank's trouble ends every rank, with one message and with no launcher's help."""

import os
import signal
import socket
import time
from functools import partial

import pytest

from megabpdec.config.schema import RunConfig
from megabpdec.distributed import watchdog as verdicts
from megabpdec.distributed.watchdog import Beat, Identity
from tests.jobs import Trained
from tests.sabotage import STEP, WRITE, at, doze, each, send, sleep

TIMEOUT = 3  # seconds
IMPATIENT = f"run.timeout_minutes={TIMEOUT / 60}"
MICRO_BATCH = "megabpdec.distributed.pipeline:StageModule.forward"
VALIDATION = "megabpdec.engine.engine:Engine.evaluate"


def ended(trainings, folder, settings, ranks, before):
    environment = {"MEGABPDEC_FAILED_NODES": str(folder / "failed-nodes")}  # as a SLURM job sets it
    outcome = trainings.start(settings, ranks, folder, before=before, environment=environment).finish(grace=60)
    assert outcome.left_behind == []
    return outcome


def linger_then(number, *_, seconds=1.5):
    time.sleep(seconds)  # for a heartbeat to see this
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(("ranks", "victim"), [(3, 0), (2, 1)])
def test_a_killed_rank(trainings, tmp_path, ranks, victim):
    outcome = ended(trainings, tmp_path, "", ranks, at(STEP, partial(linger_then, signal.SIGKILL), 3, victim))
    assert outcome.error().startswith(f"error: Rank {victim} (process ") and "died" in outcome.error()
    assert outcome.stderr.endswith(" in linger_then\n") and " in take_steps\n" in outcome.stderr
    assert Trained(tmp_path, outcome).status["state"] == "running"
    assert f"ERROR Rank {victim} " in (tmp_path / "train.log").read_text()
    assert (tmp_path / "failed-nodes").read_text() == f"{socket.gethostname()}\n"


def test_a_killed_rank_whose_peers_are_in_no_collective_that_would_tell_them(trainings, tmp_path):
    """As with NCCL."""
    trouble = each(at(STEP, sleep(1000), 2, rank=0), at(STEP, send(signal.SIGKILL), 2, rank=1))
    assert "Rank 1 " in ended(trainings, tmp_path, "", 2, trouble).error()


@pytest.mark.parametrize(("victim", "target"), [(0, STEP), (1, VALIDATION)])
def test_a_frozen_rank(trainings, tmp_path, victim, target):
    freeze = partial(linger_then, signal.SIGSTOP, seconds=0.6)  # a short timeout has quick heartbeats
    outcome = ended(trainings, tmp_path, IMPATIENT, 2, at(target, freeze, 1, victim))
    assert f"Rank {victim} " in outcome.error() and "frozen" in outcome.error()
    assert outcome.stderr.endswith(" in linger_then\n")


@pytest.mark.parametrize(("target", "layout"), [(STEP, ""), (MICRO_BATCH, "parallel.pipeline=2")])
def test_a_stuck_rank_is_told_from_those_that_wait_for_it(trainings, tmp_path, target, layout):
    outcome = ended(
        trainings, tmp_path, f"{IMPATIENT} {layout} train.validate_every=0", 2, at(target, sleep(1000), 3, rank=1)
    )
    assert "Rank 1 " in outcome.error() and "no progress within run.timeout_minutes" in outcome.error()
    assert " in doze\nWaiting at " in outcome.stderr and outcome.stderr.endswith(": rank 0\n")
    assert outcome.error().removeprefix("error: ") in (tmp_path / "train.log").read_text()


def test_patience_ends_too_and_also_for_a_lone_rank(trainings, tmp_path):
    hang = at("megabpdec.training.preflight:prepare", sleep(1000))
    outcome = ended(trainings, tmp_path, f"{IMPATIENT} run.patience_minutes=0.03", 1, hang)
    assert "run.patience_minutes=0.03" in outcome.error()


def test_of_ranks_that_all_wait_in_our_code_the_odd_one_is_blamed():
    """With NCCL, a rank waits wherever it next reads from its GPU."""
    places = ["engine.py:9 in _sums", "engine.py:9 in _sums", "loader.py:5 in prefetched", "engine.py:9 in _sums"]
    beats = {rank: Beat([place], "timeout_minutes") for rank, place in enumerate(places)}
    message = verdicts.stuck(beats, [Identity(rank, f"n{rank}", 7, 0) for rank in beats], RunConfig()).message
    assert message.startswith("Rank 2 (process 7 on n2) is stuck") and message.endswith("_sums: rank 0, 1, 3")


@pytest.mark.slow
def test_slow_work_and_a_suspended_job_are_not_stuck(trainings, tmp_path):
    long, short = sleep(TIMEOUT), sleep(TIMEOUT / 4)  # the watchdog acts after 0.8 of it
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
    outcome = ended(trainings, tmp_path, "", 2, at(STEP, partial(throw, KeyError("odd")), 3, rank=1))
    assert outcome.codes == [1, 1] and outcome.stderr.count("Traceback") == 1 and "error: Rank 1 " in outcome.stderr
    assert outcome.stderr.endswith("KeyError: 'odd'\n") and not (tmp_path / "failed-nodes").exists()


def test_a_broken_gpu_makes_its_node_a_suspect():
    beats = {1: Beat(failure="CUDA error: uncorrectable ECC error encountered"), 2: Beat(failure="Connection closed")}
    assert verdicts.failed([1, 2], beats, [Identity(rank, f"n{rank}", 7, 0) for rank in range(3)]).suspects == (1,)


def test_one_ranks_trouble_with_its_data_is_one_line(trainings, tmp_path):
    stale = partial(throw, OSError(116, "Stale file handle"))
    outcome = ended(trainings, tmp_path, "", 2, at("megabpdec.training.trainer:Trainer.batches", stale, 5, rank=0))
    assert "Rank 0 " in outcome.error() and outcome.stderr.endswith("Stale file handle\n")
