"""Submitting a SLURM job: the preflight on the login node, the host memory to request, sbatch and squeue."""

import getpass
import math
import os
import subprocess
from collections.abc import Sequence

from megabpdec.config import Config
from megabpdec.distributed.context import DistContext
from megabpdec.engine.memory import CPU_MARGIN, GIB, footprint, peak_memory
from megabpdec.errors import UserError
from megabpdec.model.init import parameter_count
from megabpdec.slurm.job_script import SlurmRequest
from megabpdec.training.metrics import check_trackers
from megabpdec.training.out_of_memory import stages_of
from megabpdec.training.preflight import checked_run
from megabpdec.training.run import Run

# These say how to reach SLURM. Every other SLURM_ variable describes the allocation that this process is in.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET")

CPU_BASE_GIB = 2  # for each rank: the libraries and the dataset's pages
GPU_BASE_GIB = 12  # the same, plus CUDA, NCCL and the compiler
AUTO_MICRO_BATCH = 8  # assumed for train.micro_batch=auto on a CPU; the job then takes what fits in its allocation
LOADING_BYTES_PER_PARAMETER = 8  # two fp32 copies
FINETUNING_BYTES_PER_PARAMETER = 48  # with the optimizer state and the activations


def preflight_job(config: Config, request: SlurmRequest) -> Run:
    """Runs `train`'s checks and downloads before the job queues: a compute node may be offline, and days away.

    The hardware isn't checked. The returned run's recipe has absolute paths.
    """
    if not request.wrapper and not request.python and not request.setup:  # or the nodes may have other packages
        check_trackers(config)
    nodes = [f"node {number}" for number in range(request.nodes) for _ in range(request.ranks_per_node)]
    return checked_run(config, DistContext(), nodes)


def training_memory_gib(run: Run, request: SlurmRequest) -> int:
    """The host memory that training needs on each node. By default, SLURM often grants only about 1 GiB per core."""
    return max(_memory_gib(phase, request) for phase in run.each_phase())


def _memory_gib(run: Run, request: SlurmRequest) -> int:
    config, on_gpu = run.config, request.gpus_per_node is not None
    stages = stages_of(config, run.architecture, request.nodes * request.ranks_per_node, "fp32", on_gpu)
    if on_gpu:
        training_bytes = max(footprint(stage, 1).host for stage in stages)
    else:
        requested = config.train.micro_batch_on(gpu=False)
        micro_batch = AUTO_MICRO_BATCH if requested == "auto" else requested
        samples_per_rank = math.ceil(config.train.global_batch / stages[0].dp_size)
        training_bytes = peak_memory(stages, min(micro_batch, samples_per_rank))
    tensor_bytes = training_bytes / (1 - CPU_MARGIN) + LOADING_BYTES_PER_PARAMETER * parameter_count(run.architecture)
    return math.ceil(request.ranks_per_node * ((GPU_BASE_GIB if on_gpu else CPU_BASE_GIB) + tensor_bytes / GIB))


def scoring_memory_gib(parameters: int) -> int:
    """The host memory that a job needs to fine-tune and score a model of this size."""
    return math.ceil(GPU_BASE_GIB + FINETUNING_BYTES_PER_PARAMETER * parameters / GIB)


def submit(script: str, options: Sequence[str] = ()) -> str:
    """Submits a job script with sbatch, and returns the job ID."""
    try:
        printed = _run(["sbatch", "--parsable", *options], "SLURM refused the job", script)
    except UserError as error:
        if "memory" not in str(error).lower():
            raise
        advice = "Ask for another amount, as in --sbatch=--mem=64G, or for the site's default with --sbatch=--mem="
        raise UserError(f"{error}. {advice}") from None
    return printed.split()[-1].partition(";")[0]  # a cluster's name may follow


def queued_jobs() -> dict[str, list[str]]:
    """The IDs of this user's pending and running jobs, by job name."""
    command = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F %j"]
    jobs: dict[str, list[str]] = {}
    for line in sorted(set(_run(command, "SLURM's queue can't be read").splitlines())):
        job_id, _, name = line.strip().partition(" ")
        jobs.setdefault(name, []).append(job_id)
    return jobs


def _run(command: list[str], failure_message: str, stdin: str = "") -> str:
    env = dict(os.environ)
    if "SLURM_JOB_ID" in env:  # the new job's srun would take this allocation's variables as options
        env = {name: value for name, value in env.items() if not name.startswith("SLURM_") or name in CLIENT_VARIABLES}
        env.pop("CUDA_VISIBLE_DEVICES", None)  # a job without GPUs would keep it
    try:
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, encoding="utf-8", errors="replace")
    except FileNotFoundError:
        raise UserError(f"{command[0]} was not found. To submit jobs, run this on a SLURM login node.") from None
    if done.returncode:
        raise UserError(f"{failure_message}: {' '.join(done.stderr.split())}")
    return done.stdout
