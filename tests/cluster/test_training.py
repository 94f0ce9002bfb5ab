"""Training across two nodes under each launcher gives the run that forked ranks give, to the bit."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from tests.cluster.cluster import LAUNCHERS, Job
from tests.jobs import Outcome, Trained, command

pytestmark = pytest.mark.slow

ON_TWO, ON_FOUR = "train.steps=20", "train.steps=20 parallel.tensor=2"


def assert_identical(run, unbroken):
    for name in ("step", "loss", "grad_norm", "valid_loss"):
        assert run.column(name) == unbroken.column(name)
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=0)


def test_a_job_is_signalled_saves_requeues_itself_and_finishes(cluster, trainings, tmp_path):
    folder = tmp_path / 'Ann\'s "first" $run'
    settings = [*trainings.settings, ON_TWO, f"run.dir={folder}"]
    job = cluster.submit("tiny", *settings, "--nodes", 2, "--node-disk", cluster.disk)
    metrics = folder / "metrics.jsonl"
    job.wait_for(lambda: metrics.exists() and metrics.read_text(), 400)
    with cluster.ranks_paused():  # or so short a run might be over before the signal arrives
        job.signal("--batch", "--signal=USR1")  # as the warning before a time limit is sent
        time.sleep(3)

    job.wait_for(lambda: "Requeueing" in job.log)
    status = json.loads((folder / "status.json").read_text())
    assert (status["state"], status["reason"]) == ("stopped", "signal") and 0 < status["step"] < 20
    assert job.finish(400) == ["COMPLETED"] and job.show("Restarts") == ["1"], job.log
    assert f"Starting from step {status['step']} on n[1-2]" in job.log and "failed" not in job.log
    assert_identical(Trained(folder, Outcome([0], "", job.log)), trainings.once(ON_TWO, 2, timeout=600))


@pytest.fixture
def launch(cluster, trainings, tmp_path):
    def launch(*starter, settings=ON_TWO, ranks=2, hosts=None, **variables):
        if hosts:
            variables["HOSTFILE"] = tmp_path / "hosts"
            variables["HOSTFILE"].write_text(hosts)
        folder = tmp_path / "a run"
        outcome = cluster.run(
            *starter, "tiny", *trainings.settings, *settings.split(), f"run.dir={folder}", **variables
        )
        assert_identical(Trained(folder, outcome), trainings.once(settings, ranks, timeout=600))
        return outcome

    return launch


def test_mpirun_dealing_ranks_to_nodes_in_turn(launch):
    launch("sh", LAUNCHERS / "mpirun.sh", settings=ON_FOUR, ranks=4, hosts="n1\nn2\n", RANKS=4)


def test_torchrun_on_each_node(launch):
    on_each = ["srun", "--nodes=2", "sh", "-c", 'NODE_RANK=$SLURM_NODEID exec sh "$@"', "sh"]
    launch(*on_each, LAUNCHERS / "torchrun.sh", settings=ON_FOUR, ranks=4, RANKS=2, NODES=2, HOST="n1")


def test_srun_from_the_shell_that_salloc_opens(launch):
    salloc = 'LINE="${*@Q}" SHELL=/bin/bash exec salloc --nodes=2 --ntasks-per-node=2 --cpus-per-task=2'
    typed = '[ "$SLURM_PTY_PORT" ] && eval "$LINE"'
    starter = ["bash", "-c", salloc, "bash", "sh", LAUNCHERS / "srun.sh"]
    assert "2 data x" in launch(*starter, settings=ON_FOUR, ranks=4, typed=typed).stdout


def test_deepspeed_with_a_hostfile(launch):
    assert "n2: " in launch("sh", LAUNCHERS / "deepspeed.sh", hosts="n1 slots=1\nn2 slots=1\n").stdout


PROBE = """
import json, os, socket, torch
from megabpdec.distributed.context import init_distributed
with init_distributed() as world:
    seen = world.all_gather_object([int(os.environ["SLURM_PROCID"]), socket.gethostname(), world.local_rank])
    if world.is_main:
        print(json.dumps([seen, world.nodes]))
"""


def test_ranks_are_numbered_node_by_node_whatever_order_srun_gives(cluster, tmp_path):
    (tmp_path / "order").write_text("n2\nn1\nn2\nn1\n")
    srun = ["srun", "--ntasks=4", "--distribution=arbitrary", "--mpi=pmi2", "--kill-on-bad-exit"]
    seen, nodes = cluster.run(*srun, sys.executable, "-c", PROBE, SLURM_HOSTFILE=tmp_path / "order").json()
    assert seen == [[1, "n1", 0], [3, "n1", 1], [0, "n2", 0], [2, "n2", 1]]
    assert nodes == ["n1", "n1", "n2", "n2"]


def test_a_node_whose_name_only_slurm_knows(cluster):
    without_names = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /etc/hosts && exec "$@"', "sh"]
    probe = [sys.executable, "-c", "from megabpdec.utils.launcher import step_address; print(step_address())"]
    assert cluster.run("srun", "--nodes=2", *without_names, *probe).check().stdout.split() == ["10.0.0.1"] * 2


@pytest.mark.parametrize("threads", [None, 1])
def test_torchruns_thread_count_is_told_from_the_users(cluster, threads):
    probe = "from megabpdec.utils.launcher import user_chose_threads; print(user_chose_threads())"
    on_rank_0 = ["sh", "-c", '[ "$RANK" = 1 ] || exec python -c "$0"', probe]
    outcome = cluster.run("torchrun", "--nproc-per-node=2", "--no-python", *on_rank_0, OMP_NUM_THREADS=threads)
    assert outcome.check().stdout.strip() == str(threads is not None)


def test_hub_names_work_on_offline_nodes_with_a_read_only_home(cluster, manual, tmp_path):
    model, tokenizer = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
    command("preprocess", manual / "text.jsonl", "--tokenizer", tokenizer, "--output", tmp_path / "data").check()
    settings = [f"model.init_from={model}", f"data.tokenizer={tokenizer}", "data.train=data", "run.dir=run"]
    settings += ["data.seq_len=16", "train.steps=1", "train.global_batch=2", "train.precision=fp32"]
    # A new process, since the Hub's client reads its cache's place once. The home is writable from out here.
    subprocess.run(
        [sys.executable, "-m", "megabpdec", "slurm", "tiny", *settings, "--max-restarts=0", "--output=job.sh"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_CACHE": str(cluster.home / "hub")},
        check=True,
    )
    assert "Read-only" in cluster.run("srun", "touch", cluster.home / "file").stderr
    number = cluster.run("sbatch", "--parsable", tmp_path / "job.sh").check().stdout.strip()
    job = Job(cluster, number, tmp_path / "run/slurm.log")
    assert job.finish(400) == ["COMPLETED"] and f"from the encoder of {model}" in job.log, job.log
