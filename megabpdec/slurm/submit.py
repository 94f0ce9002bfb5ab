"""Talking to SLURM.

A job's checks and downloads, done before it queues: a compute node may be offline, and days away.

The main memory that a job asks for. Left to itself, SLURM often grants only a gigabyte or so for each core.
"""

import getpass
import math
import os
import subprocess
from collections.abc import Sequence

from megabpdec.config import Config
from megabpdec.distributed.context import DistContext
from megabpdec.engine.memory import CPU_MARGIN, GIB, footprint, needed, stages_of
from megabpdec.errors import UserError
from megabpdec.model.init import parameter_count
from megabpdec.slurm.job_script import Request
from megabpdec.training.metrics import check_trackers
from megabpdec.training.preflight import checked_run
from megabpdec.training.setup import Run

# These say how to reach SLURM. Its other variables describe the allocation that this process is in.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET")


def submit(script: str, options: Sequence[str] = ()) -> str:
    """Returns the job's number."""
    try:
        printed = _run(["sbatch", "--parsable", *options], "SLURM refused the job", script)
    except UserError as error:
        if "memory" not in str(error).lower():
            raise
        advice = "Ask for another amount, as in --sbatch=--mem=64G, or for the site's default with --sbatch=--mem="
        raise UserError(f"{error}. {advice}") from None
    return printed.split()[-1].partition(";")[0]  # a cluster's name may follow


def queued_jobs() -> dict[str, list[str]]:
    """This user's, by name."""
    command = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F %j"]
    jobs: dict[str, list[str]] = {}
    for line in sorted(set(_run(command, "SLURM's queue can't be read").splitlines())):
        number, _, name = line.strip().partition(" ")
        jobs.setdefault(name, []).append(number)
    return jobs


def _run(command: list[str], if_it_fails: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given, env=_environment(), capture_output=True, encoding="utf-8", errors="replace"
        )
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Run this on a login node, or submit nothing.") from None
    if done.returncode:
        raise UserError(f"{if_it_fails}: {' '.join(done.stderr.split())}")
    return done.stdout


def _environment() -> dict[str, str]:
    """sbatch would pass an allocation's variables on, and the new job's srun would take them for options."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name in CLIENT_VARIABLES
    }


def rehearse(config: Config, request: Request) -> Run:
    """Refuses what `train` would, but for the hardware. The run's config has absolute paths."""
    if not request.wrapper and not request.python and not request.setup:  # or the nodes have other packages
        check_trackers(config)
    nodes = [f"node {number}" for number in range(request.nodes) for _ in range(request.ranks_per_node)]
    return checked_run(config, DistContext(), nodes)


# For each rank: the libraries and the data's pages, and with a GPU also CUDA, NCCL and the compiler.
CPU_BASE_GIB, GPU_BASE_GIB = 2, 12
AUTO_ROWS = 8  # on a CPU, train.micro_batch=auto then takes what fits in the grant
BYTES_TO_LOAD, BYTES_TO_FINETUNE = 8, 48  # a parameter: two fp32 copies; Adam's state and the activations too


def training_gib(run: Run, request: Request) -> int:
    """For each node."""
    config, on_gpu = run.config, request.gpus_per_node is not None
    stages = stages_of(config, run.architecture, request.nodes * request.ranks_per_node, "fp32", on_gpu)
    if on_gpu:
        held = max(footprint(stage, 1).host for stage in stages)
    else:
        requested = config.train.micro_batch_on(gpu=False)
        rows = AUTO_ROWS if requested == "auto" else requested
        held = needed(stages, min(rows, math.ceil(config.train.global_batch / stages[0].data_ranks)))
    tensors = held / (1 - CPU_MARGIN) + BYTES_TO_LOAD * parameter_count(run.architecture)
    return math.ceil(request.ranks_per_node * ((GPU_BASE_GIB if on_gpu else CPU_BASE_GIB) + tensors / GIB))


def scoring_gib(run: Run) -> int:
    return math.ceil(GPU_BASE_GIB + BYTES_TO_FINETUNE * parameter_count(run.architecture) / GIB)
