"""What reaches the ranks through each launcher, with a stand-in for training."""

import json
import shlex
import sys

import pytest

from tests.cluster.cluster import LAUNCHERS, PATH, eventually

pytestmark = pytest.mark.slow

SECRET = """s3cret it's "$(touch ran)" `touch ran` %h \\n\nsecond line"""
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "cable",
    "HF_TOKEN": SECRET,
    "WANDB_API_KEY": SECRET,
    "MLFLOW_TRACKING_TOKEN": SECRET,
}
VARIABLES |= {"NCCL_SOCKET_IFNAME": "^lo,docker", "MY_OWN": "", "CUDA_VISIBLE_DEVICES": "GPU-1f2e"}
# What a rank has, and what another user could read meanwhile.
STAND_IN = """
import glob, json, os, pathlib, socket, subprocess, sys
json.dump(
    {
        "host": socket.gethostname(),
        "arguments": sys.argv[1:],
        "variables": dict(os.environ),
        "commands": subprocess.getoutput("cat /proc/[0-9]*/cmdline"),
        "modes": [os.stat(name).st_mode & 0o777 for name in glob.glob(".deepspeed*")],
    },
    pathlib.Path(__file__).with_name("seen.json").open("w"),
)
"""


@pytest.fixture
def on_the_other_node(cluster, tmp_path):
    def launch(script, hosts, **variables):
        (tmp_path / "megabpdec").write_text(f"#!{sys.executable}{STAND_IN}")
        (tmp_path / "megabpdec").chmod(0o755)
        (tmp_path / "hosts").write_text(hosts)
        variables |= VARIABLES | {"HOSTFILE": tmp_path / "hosts", "PATH": f"{tmp_path}:{PATH}", "DISPLAY": ":0"}
        outcome = cluster.run("sh", script, "tiny", "run.dir=a run", **variables).check()
        seen = json.loads((tmp_path / "seen.json").read_text())
        assert (seen["host"], seen["arguments"]) == ("n2", ["train", "tiny", "run.dir=a run"])
        assert {name: seen["variables"].get(name) for name in VARIABLES} == VARIABLES
        assert "DISPLAY" not in seen["variables"] and not (cluster.folder / "ran").exists()
        assert "sshd" in seen["commands"] and "s3cret" not in seen["commands"] + outcome.stdout + outcome.stderr
        return seen

    return launch


def test_deepspeed_with_one_host(on_the_other_node, cluster):
    assert on_the_other_node(LAUNCHERS / "deepspeed.sh", "n2 slots=1\n")["modes"] == [0o600]
    eventually(lambda: not list(cluster.folder.glob(".deepspeed*")), 20)


def test_open_mpi(on_the_other_node, tmp_path):
    (tmp_path / "mpirun").write_text('#!/bin/sh\nexec mpirun.openmpi "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    on_the_other_node(LAUNCHERS / "mpirun.sh", "n2\n", RANKS=1, **as_root)


PROBE = """
import sys
from megabpdec.utils.launcher import srun_task
print(sys.argv[1], *srun_task() or ["alone"], file=open(sys.argv[2], "a"))
"""


def test_slurms_shells_are_one_process_and_the_steps_that_they_start_are_tasks(cluster, tmp_path):
    """All of these have SLURM_PTY_PORT, and a step of two tasks in their variables."""
    (tmp_path / "probe").write_text(f'#!/bin/sh\nexec python -c {shlex.quote(PROBE)} "$1" {tmp_path}/seen\n')
    (tmp_path / "probe").chmod(0o755)
    job = f"sbatch --ntasks=2 --output={tmp_path}/log --wrap 'srun probe job-step; exec probe job'"
    typed, task = f"probe shell; srun --overlap probe step; {job}", "probe pty-task; exec bash --norc"
    cluster.run("srun", "--nodes=2", "--pty", "sh", "-c", task, typed=typed, PATH=f"{tmp_path}:{PATH}").check()
    eventually(lambda: "job alone" in (tmp_path / "seen").read_text(), 30, (tmp_path / "seen").read_text)
    tasks = {f"{name} {rank} 2" for name in ("pty-task", "step", "job-step") for rank in (0, 1)}
    assert set((tmp_path / "seen").read_text().splitlines()) == tasks | {"shell alone", "job alone"}
