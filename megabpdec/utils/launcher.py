"""Where `srun` or `mpirun` has put this process, and where it can meet the others. Imports nothing slow."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError

# The variables that hold a task's rank and their number: Open MPI, MPICH or `srun --mpi=pmi2`, and PMIx.
MPI_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
# With these, SLURM's variables are only inherited from the step of mpirun's daemons.
NOT_FROM_SRUN = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections


class Task(NamedTuple):
    rank: int
    size: int


def srun_task() -> Task | None:
    if any(name in os.environ for name in NOT_FROM_SRUN):
        return None
    task = _one_of_several("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if task and task.rank == 0 and (_is_typed_at_a_shell() or _is_in_batch_script()):
        return None
    return task


def _is_typed_at_a_shell() -> bool:
    """As after `srun --ntasks 8 --pty bash`. The variable alone proves nothing: later steps and jobs inherit it."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))  # only the first task of `--pty` has a terminal
    except OSError:
        return False
    # An interactive shell gives each command a process group. A task's own script doesn't.
    return str(os.getpgrp()) != os.environ.get("SLURM_TASK_PID")


def _is_in_batch_script() -> bool:
    """A job that was submitted from inside a step inherits that step's variables, and no variable tells of it."""
    import psutil

    for process in [psutil.Process(), *psutil.Process().parents()]:
        with suppress(psutil.Error):
            # slurmstepd's title, or the script's name where other users' processes are hidden
            if re.search(r"^slurmstepd: \[\S+\.batch\b|/slurm_script\b", " ".join(process.cmdline()[:3])):
                return True
    return False


def launcher_environment() -> dict[str, str] | None:
    """What the parent process began with, before it changed anything for its ranks. None if that can't be read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{os.getppid()}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return dict(entry.partition("=")[::2] for entry in entries)


def user_chose_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 if the user hasn't. The environment that it began with tells the two apart."""
    may_be_torchruns = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    return "OMP_NUM_THREADS" in ((may_be_torchruns and launcher_environment()) or os.environ)


def mpi_task() -> Task | None:
    return next(filter(None, (_one_of_several(*names) for names in MPI_VARIABLES.items())), None)


def _one_of_several(rank: str, size: str) -> Task | None:
    if rank in os.environ and int(os.environ.get(size, 1)) > 1:
        return Task(int(os.environ[rank]), int(os.environ[size]))
    return None


def join_mpi(task: Task, alternative: str) -> Any:
    """MPI's world. If that isn't the one that the launcher started, the first rank says so."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the latter when it finds no MPI library
        problem = "Running under MPI needs mpi4py and an MPI library: pip install mpi4py"
    else:
        if MPI.COMM_WORLD.size == task.size:
            return MPI.COMM_WORLD
        problem = f"{task.size} tasks were started, but mpi4py can't join them. Use its own MPI library's mpirun"
    if task.rank > 0:
        raise SystemExit(0)  # after a failure, the launcher might kill the first rank before it has reported
    raise UserError(f"{problem}, or {alternative}.")


def step_port() -> int:
    """Differs among the jobs, and among a job's steps, that are likely to share a node."""
    return PORTS[(int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])) % len(PORTS)]


def step_address() -> str:
    """The address of the step's first node."""
    if os.environ["SLURM_STEP_NUM_NODES"] == "1":
        return "127.0.0.1"
    node = first_node(os.environ["SLURM_STEP_NODELIST"])
    with suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with suppress(OSError):  # only now, since there is no scontrol in a container, and every rank would call it
        described = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
        if found := re.search(r"NodeAddr=(\S+)", described):
            return found[1]
    raise UserError(f"The node {node} has no known address. Set MASTER_ADDR to one that all nodes can reach.")


def first_node(nodes: str) -> str:
    """From SLURM's short form, such as `rack[2-3]-gpu[07,09],spare`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
