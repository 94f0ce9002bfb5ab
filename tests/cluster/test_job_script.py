"""The job's own logic, on real SLURM. A wrapper stands in for training, which test_training.py covers."""

import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from megabpdec.config import load_config
from tests.cluster.cluster import LAUNCHERS, PATH, Job

pytestmark = pytest.mark.slow

STAND_IN = Path(__file__).with_name("stand_in.sh")
ODD_NAME = """it's "a" $(touch ran) `touch ran` ; #1 %j 100% é *"""
FINISHES = "10 finished null 0"


def stops(step, reason="signal"):
    return f'{step} stopped "{reason}" 0'


def waits(step):
    return f"{stops(step)} waits"


def fails(step):
    return f"{step} running null 3"


@pytest.fixture
def submit(cluster, trainings, tmp_path):
    def submit(plan, *options, folder="run", **how):
        (tmp_path / "plan").write_text("\n".join(plan) + "\n")
        wrapper = shlex.join(["bash", str(STAND_IN), str(tmp_path)])
        settings = [*trainings.settings, f"run.dir={tmp_path / folder}"]
        return cluster.submit("tiny", *settings, "--nodes", 2, "--wrapper", wrapper, *options, **how)

    return submit


@pytest.fixture(scope="module", autouse=True)
def timed_jobs(running_cluster, trainings, tmp_path_factory):
    """The shortest limit is a minute, so these run beside the other tests, on a node of their own."""
    jobs = []
    for name, plan in {"warned": [waits(3), waits(6), FINISHES], "deaf": [waits(3), FINISHES]}.items():
        notes = tmp_path_factory.mktemp(name)
        (notes / "plan").write_text("\n".join(plan) + "\n")
        ignoring = ["env", "--ignore-signal=USR1"] if name == "deaf" else []
        wrapper = shlex.join([*ignoring, "bash", str(STAND_IN), str(notes)])
        options = ["--time", 1, "--partition", "aside", "--wrapper", wrapper]
        jobs.append(running_cluster.submit("tiny", *trainings.settings, f"run.dir={notes}/run", *options))
    with ThreadPoolExecutor() as waiting:
        yield [(job, waiting.submit(job.finish, 300, pause=2)) for job in jobs]
        running_cluster.run("scancel", "--partition=aside")


def starts(job):
    return job.log.count("task 0 began")


def once_running(job):
    job.wait_for(lambda: job.log.count("began start 1") == 2, 30)
    return job


def environment(notes, task):
    return dict(line.split("=", 1) for line in (notes / f"environment-{task}").read_text().split("\0") if line)


@pytest.mark.parametrize("name", [ODD_NAME, r"back\slash %j \"x"])
def test_names_stay_text_and_options_reach_slurm(submit, cluster, tmp_path, name):
    (work := tmp_path / f"in {name}").mkdir()
    options = ["--name", name, "--account", "lab", "--partition", "batch", "--time", "1-2", "--gpus-per-node", 2]
    options += ["--cpus-per-task", 2, f"--sbatch=--comment={name}", "--node-disk", cluster.disk]
    options += ["--setup", "site=$(hostname)", "--setup", "export SITE=$site", f"data.cache=/{name}"]
    job = submit([FINISHES], *options, folder=name, before=partial(os.chdir, work))
    assert job.finish() == ["COMPLETED"], job.log

    assert job.log_file == tmp_path / name / "slurm.log" and job.log.count("began start 1") == 4
    described = cluster.run("scontrol", "show", "job", job.number).stdout
    for fact in (f"JobName={name}\n", f"Comment={name}", "Account=lab", "TimeLimit=1-02:00:00", "CPUs/Task=2"):
        assert fact in described
    assert "MinMemoryNode=25G" in described and not list(tmp_path.rglob("ran"))

    program, _, _, _, config, *overrides = (tmp_path / "arguments").read_text().split("\0")[:-1]
    received = load_config(config, overrides)
    assert (program, received.run.dir, received.data.cache) == (sys.executable, str(tmp_path / name), f"/{name}")
    assert received.checkpoint.minutes == 30

    last = environment(tmp_path, 3)
    assert (last["SITE"], last["SLURMD_NODENAME"], last["PWD"]) == ("n1", "n2", str(work))
    assert (last["CUDA_VISIBLE_DEVICES"], last["HF_HUB_OFFLINE"]) == ("0,1", "1")
    # Each node had a cache of its own, which is gone.
    assert last["TRITON_CACHE_DIR"].startswith(str(cluster.disk))
    assert set((tmp_path / "cache-3").read_text().split()) <= {"triton-2", "triton-3"}
    assert cluster.run("srun", "--nodes=2", "ls", "-A", cluster.disk).check().stdout == ""


def test_restarts_are_bounded_but_progress_earns_more(submit):
    job = submit([fails(0), fails(4), stops(4), FINISHES], "--max-restarts", 1)
    assert job.finish() == ["FAILED"] and starts(job) == 3, job.log
    assert "its exit code is 3" in job.log and "Giving up: 2 attempts got no further than step 4" in job.log


def test_the_time_budget_requeues_and_a_last_step_does_not(submit):
    job = submit([stops(3, "stop_minutes"), stops(6, "stop_step"), FINISHES], "--max-restarts", 0)
    assert job.finish() == ["COMPLETED"] and starts(job) == 2, job.log


def test_a_cancelled_job_saves_and_stays_cancelled(submit, tmp_path):
    job = once_running(submit([waits(3), FINISHES]))
    job.signal()
    assert job.finish() == ["CANCELLED"] and starts(job) == 1, job.log
    assert '"step": 3' in (tmp_path / "run/status.json").read_text()


@pytest.mark.parametrize(("partition", "step"), [("batch", 0), ("gentle", 3)])  # the second has a grace time
def test_pre_emption_is_no_failure(submit, cluster, partition, step):
    job = once_running(submit([waits(step), FINISHES], "--max-restarts", 0, "--partition", partition))
    cluster.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true").check()
    assert job.finish() == ["COMPLETED"] and starts(job) == 2, job.log
    assert f"Starting from step {step}" in job.log.partition("task 0 got TERM")[2]


def test_a_node_that_goes_down(submit, cluster):
    job = once_running(submit([waits(0), FINISHES], "--max-restarts", 0))
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test").check()
    job.wait_for(lambda: "task 0 got TERM" in job.log)
    cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME").check()
    assert job.finish() == ["COMPLETED"] and starts(job) == 2, job.log


def test_a_node_that_fails_its_check_trains_nothing_and_is_avoided(submit, tmp_path):
    (tmp_path / "broken").write_text("n1\n")
    job = submit([FINISHES], "--nodes", 1, "--sbatch=--exclude=aside")
    assert job.finish() == ["COMPLETED"] and job.show("ExcNodeList") == ["aside,n1"], job.log
    assert (
        "n1 failed its health check:\na GPU is missing" in job.log and starts(job) == 1 and "start 1 on n2" in job.log
    )


def test_a_chain_avoids_the_node_that_the_ranks_blame_while_it_has_another(submit):
    job = submit([f"{fails(0)} blames", f"{fails(0)} blames", FINISHES], "--nodes", 1, "--chain", 3)
    assert sorted(job.finish()) == ["COMPLETED", "FAILED", "FAILED"], job.log
    assert re.findall(r"began start . on (n.)", job.log) == ["n1", "n2", "n2"]
    assert "too few nodes to do without n2" in job.log


@pytest.mark.parametrize(
    ("plan", "length", "states", "last_words"),
    [
        ([stops(3), fails(3), FINISHES], 5, ["CANCELLED", "COMPLETED", "COMPLETED", "FAILED"], "Done, at step 10"),
        ([fails(0), fails(0)], 4, ["CANCELLED", "FAILED", "FAILED"], "Giving up"),
        ([stops(3), stops(6)], 2, ["COMPLETED", "FAILED"], "The chain has no jobs left, at step 6"),
    ],
)
def test_a_chain(submit, plan, length, states, last_words):
    job = submit(plan, "--chain", length, "--max-restarts", 1)
    assert sorted(job.finish()) == states and starts(job) == len(plan), job.log
    assert last_words in job.log and set(job.show("Restarts")) == set(job.show("Requeue")) == {"0"}


def test_a_port_in_use_is_passed_over(submit, tmp_path):
    listen = (
        "import socket, sys, time; s = socket.create_server(('', int(sys.argv[1]))); print(flush=True); time.sleep(9)"
    )
    occupy = f"read -r < <({shlex.join([sys.executable, '-c', listen])} $((20000 + SLURM_JOB_ID)))"
    job = submit([FINISHES], "--setup", occupy)
    assert job.finish() == ["COMPLETED"], job.log
    ports = {int(environment(tmp_path, task)["MASTER_PORT"]) for task in (0, 1)}
    assert len(ports) == 1 and 20000 + int(job.number) not in ports


def test_slurms_refusal_is_passed_on(cluster, trainings, tmp_path):
    refused = cluster.slurm_command("tiny", *trainings.settings, f"run.dir={tmp_path}", "--partition=none", "--submit")
    assert "invalid partition" in refused.error()
    greedy = ["--sbatch=--mem=1T", "--submit"]
    assert "--mem=64G" in cluster.slurm_command("tiny", *trainings.settings, f"run.dir={tmp_path}", *greedy).error()


def test_the_template_by_hand(cluster, tmp_path):
    (tmp_path / "plan").write_text(f"{stops(3)}\n{FINISHES}\n")
    (tmp_path / "megabpdec").write_text(f'#!/bin/sh\nexec bash {STAND_IN} {tmp_path} "$@"\n')
    (tmp_path / "megabpdec").chmod(0o755)
    fitted = ["--ntasks-per-node=2", "--gpus-per-node=2", "--mem=1G", f"--output={tmp_path}/log", "--parsable"]
    script = [LAUNCHERS / "sbatch.sh", tmp_path / "a run", "tiny", "data.train=30 a 70 b"]
    number = cluster.run("sbatch", *fitted, *script, PATH=f"{tmp_path}:{PATH}").check().stdout.strip()
    job = Job(cluster, number, tmp_path / "log")
    assert job.finish() == ["COMPLETED"] and starts(job) == 2, job.log
    arguments = ["train", "tiny", "checkpoint.minutes=30", "data.train=30 a 70 b", f"run.dir={tmp_path}/a run", ""]
    assert (tmp_path / "arguments").read_text().split("\0") == arguments


def test_the_warning_comes_before_each_limit_and_a_job_that_misses_it_still_goes_on(timed_jobs):
    (warned, its_states), (deaf, deaf_states) = timed_jobs
    assert its_states.result() == ["COMPLETED"] and warned.log.count("got USR1") == 2, warned.log
    assert "TIME LIMIT" not in warned.log
    assert deaf_states.result() == ["COMPLETED"] and "DUE TO TIME LIMIT" in deaf.log, deaf.log
