"""The launcher environment: what `srun` and `mpirun` tell a process about its job. Imports nothing slow."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError

# The variables for a task's rank and for the world size, under Open MPI, MPICH or `srun --mpi=pmi2`, and PMIx.
MPI_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
# If one of these is set, mpirun started this process, and SLURM's variables describe only mpirun's daemons.
NOT_FROM_SRUN = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections


class LauncherTask(NamedTuple):
    """A process as its launcher numbers it. Training renumbers the ranks node by node."""

    rank: int
    world_size: int


def srun_task() -> LauncherTask | None:
    """None unless `srun` started this process, as one of several."""
    if any(name in os.environ for name in NOT_FROM_SRUN):
        return None
    task = _task_from("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if task and task.rank == 0 and (_is_typed_at_a_shell() or _is_in_batch_script()):
        return None
    return task


def _is_typed_at_a_shell() -> bool:
    """As after `srun --ntasks 8 --pty bash`. SLURM_PTY_PORT alone proves nothing: later steps and jobs inherit it."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))  # only the first task of `--pty` has a terminal
    except OSError:
        return False
    # An interactive shell gives each command a process group. A task's own script doesn't.
    return str(os.getpgrp()) != os.environ.get("SLURM_TASK_PID")


def _is_in_batch_script() -> bool:
    """A job submitted from inside a job step inherits that step's variables, so only its ancestors can tell."""
    import psutil

    for process in [psutil.Process(), *psutil.Process().parents()]:
        with suppress(psutil.Error):
            # slurmstepd's title, or the script's name where other users' processes are hidden
            if re.search(r"^slurmstepd: \[\S+\.batch\b|/slurm_script\b", " ".join(process.cmdline()[:3])):
                return True
    return False


def launcher_environment() -> dict[str, str] | None:
    """The parent process's environment from before it changed any of it for the ranks, or None if unreadable."""
    try:
        entries = os.fsdecode(Path(f"/proc/{os.getppid()}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return dict(entry.partition("=")[::2] for entry in entries)


def user_chose_threads() -> bool:
    """Whether the user set OMP_NUM_THREADS. If not, torchrun sets it to 1, so its own environment decides."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        return "OMP_NUM_THREADS" in (launcher_environment() or os.environ)
    return "OMP_NUM_THREADS" in os.environ


def mpi_task() -> LauncherTask | None:
    """None unless an MPI launcher started this process, as one of several."""
    return next(filter(None, (_task_from(*names) for names in MPI_VARIABLES.items())), None)


def _task_from(rank_variable: str, size_variable: str) -> LauncherTask | None:
    if rank_variable in os.environ and int(os.environ.get(size_variable, 1)) > 1:
        return LauncherTask(int(os.environ[rank_variable]), int(os.environ[size_variable]))
    return None


def join_mpi(task: LauncherTask, alternative: str) -> Any:
    """MPI's COMM_WORLD. If mpi4py can't join the launcher's tasks, rank 0 says so and suggests `alternative`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the latter when it finds no MPI library
        problem = "Running under MPI needs mpi4py and an MPI library: pip install mpi4py"
    else:
        if MPI.COMM_WORLD.size == task.world_size:
            return MPI.COMM_WORLD
        problem = f"{task.world_size} tasks were started, but mpi4py can't join them. Use its own MPI library's mpirun"
    if task.rank > 0:
        raise SystemExit(0)  # on a non-zero exit, the launcher might kill rank 0 before it has reported
    raise UserError(f"{problem}, or {alternative}.")


def step_port() -> int:
    """A default MASTER_PORT, which differs among the SLURM jobs and job steps that are likely to share a node."""
    return PORTS[(int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])) % len(PORTS)]


def step_address() -> str:
    """A default MASTER_ADDR: the address of the SLURM job step's first node."""
    if os.environ["SLURM_STEP_NUM_NODES"] == "1":
        return "127.0.0.1"
    node = first_node(os.environ["SLURM_STEP_NODELIST"])
    with suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with suppress(OSError):  # a last resort: a container has no scontrol, and every rank would call it
        described = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
        found = re.search(r"NodeAddr=(\S+)", described)
        if found:
            return found[1]
    raise UserError(f"The node {node} has no known address. Set MASTER_ADDR to one that all nodes can reach.")


def first_node(nodes: str) -> str:
    """The first name in a SLURM node list, such as `rack[2-3]-gpu[07,09],spare`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
