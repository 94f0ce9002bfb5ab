"""A request to stop, wherever it arrives, makes every rank save and exit cleanly."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from megabpdec.training import signals
from tests.jobs import Outcome, Trained, assert_identical, free_port
from tests.sabotage import STEP, WRITE, at, each, send


def status(state, step, reason=None):
    return {"format": "megabpdec-status", "version": 1, "state": state, "step": step, "reason": reason}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_each_signal_stops_the_run_after_that_step(trainings, number):
    hooks = each(at(STEP, send(number)), at(WRITE, send(signal.SIGTERM)))
    run = trainings.run("train.validate_every=0", before=hooks)
    assert run.column("step") == [1] and run.status == status("stopped", 1, "signal")


@pytest.mark.slow
def test_each_signal_at_one_rank_stops_all_after_that_step(trainings, tmp_path):
    for step, number, rank in [(3, signal.SIGTERM, 1), (6, signal.SIGUSR1, 0), (9, signal.SIGINT, 1)]:
        again_while_saving = at(WRITE, send(signal.SIGTERM))
        run = trainings.run("", 2, tmp_path, before=each(at(STEP, send(number), call=3, rank=rank), again_while_saving))
        assert run.column("step")[-1] == step and run.kept[-1] == f"step-{step:08}"
        assert run.status == status("stopped", step, "signal")
        assert run.outcome.stderr.count(f"Stopped at step {step}, on a signal") == 1
    run = trainings.run("", 2, tmp_path, before=at(STEP, send(signal.SIGTERM), rank=1))
    assert run.status == status("finished", 10)
    assert_identical(run, trainings.once("", 2))


def keep_signalling(*_):
    def storm():
        while True:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.005)

    threading.Thread(target=storm, daemon=True).start()


def test_signals_all_through_start_up(trainings):
    run = trainings.run(ranks=2, before=at("megabpdec.distributed.context:init_distributed", keep_signalling, rank=1))
    *before, last = run.outcome.check().stderr.strip().splitlines()
    assert last.startswith("Stopped at step 0")
    # PyTorch warns and tries again when a signal cuts into its first connection.
    assert not before or "TCP client failed to connect" in before[0]
    assert run.status == status("stopped", 0, "signal")


def outlast_the_echo(*_):
    signals.ECHO_SECONDS = 0


def test_a_second_ctrl_c_quits_at_once_but_its_echo_does_not(trainings):
    ctrl_c = send(signal.SIGINT)
    presses = each(at(STEP, ctrl_c), at(STEP, ctrl_c), at(WRITE, outlast_the_echo), at(WRITE, ctrl_c, call=2))
    run = trainings.run("train.validate_every=0", before=presses)
    assert run.outcome.codes == [-signal.SIGINT] and "Ctrl-C again" in run.outcome.stderr
    assert (run.folder / "metrics.jsonl").read_text() and run.status == status("running", 0)


def test_the_time_budget_and_the_status_when_there_is_nothing_to_do(trainings):
    run = trainings.run("run.stop_minutes=1e-6 train.validate_every=0", ranks=2)
    assert run.outcome.codes == [0, 0] and run.kept == ["step-00000001"]
    assert run.status == status("stopped", 1, "stop_minutes")
    assert trainings.run("run.stop_step=1", folder=run.folder).status == status("stopped", 1, "stop_step")
    assert trainings.run("train.steps=1", folder=run.folder).status == status("finished", 1)


RANK = """
import os, time
from megabpdec.training.signals import StopSignals
signals, parent = StopSignals(), os.getppid()
print(signals.poll()["launcher"], flush=True)
while os.getppid() == parent:
    time.sleep(0.01)
print(signals.poll()["launcher"])
"""


@pytest.mark.parametrize(("parent", "is_launcher"), [("torchrun", True), ("my-script", False)])
def test_only_a_launchers_death_is_a_request(tmp_path, parent, is_launcher):
    (tmp_path / parent).write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {RANK!r}])")
    with subprocess.Popen([sys.executable, "-u", tmp_path / parent], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "False\n"
        process.kill()
        process.wait()
        assert process.stdout.readline() == f"{is_launcher}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("deepspeed --num_gpus 2 --master_port", signal.SIGTERM),
        ("torchrun --nproc-per-node 2 --master-port", signal.SIGKILL),
    ],
)
def test_ranks_save_and_leave_when_a_real_launcher_dies(trainings, tmp_path, launcher, number):
    name, *options = launcher.split()
    train = ["--module", "megabpdec", "train", "tiny", *trainings.settings, "train.steps=100000", f"run.dir={tmp_path}"]
    arguments = [Path(sys.executable).with_name(name), *options, str(free_port()), *train]
    metrics, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 600
    with psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while not (metrics.exists() and metrics.stat().st_size) and time.monotonic() < deadline:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        family = process.children(recursive=True)
        process.stdout.close()  # as when a login is lost
        process.send_signal(number)
    left = family
    while (left := [member for member in left if is_alive(member)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for member in left:
        member.kill()
    assert len(family) >= 2 and not left
    run = Trained(tmp_path, Outcome([0], "", ""))
    step = json.loads(metrics.read_text().splitlines()[-1])["step"]
    assert run.status == status("stopped", step, "launcher") and run.kept[-1] == f"step-{step:08}"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
