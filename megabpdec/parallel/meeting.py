"""How the processes that a launcher started find one another."""

import os
import socket
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from megabpdec.discovery import Task, join_mpi, mpi_task, srun_task, step_address, step_port
from megabpdec.errors import UserError

PATIENCE = timedelta(minutes=10)  # hundreds of ranks import PyTorch from one network disk


class Meeting(NamedTuple):
    store: dist.Store
    task: Task  # as the launcher numbers it
    launcher: str | None  # `srun`, `mpirun`, or `torchrun` for all that set its variables, as deepspeed does
    node: str


def meet() -> Meeting:
    host = socket.gethostname()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # first, since srun or mpirun can start torchrun
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all four, or none.")
        store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
        return Meeting(store, Task(rank, size), "torchrun", host)
    if task := srun_task():
        address, port = os.environ.get("MASTER_ADDR") or step_address(), os.environ.get("MASTER_PORT") or step_port()
        return Meeting(_open_store(address, int(port), task), task, "srun", os.environ.get("SLURMD_NODENAME", host))
    if task := mpi_task():
        return Meeting(_store_through_mpi(task, host), task, "mpirun", host)
    return Meeting(dist.HashStore(), Task(0, 1), None, host)


def _store_through_mpi(task: Task, host: str) -> dist.Store:
    mpi = join_mpi(task, "start the ranks with torchrun or srun")
    from mpi4py import MPI

    hosts = mpi.allgather(host)
    address = os.environ.get("MASTER_ADDR") or (hosts[0] if len(set(hosts)) > 1 else "127.0.0.1")
    server = None
    try:
        if task.rank == 0:  # on port 0 the system picks a free one
            server = _open_store(address, int(os.environ.get("MASTER_PORT") or 0), task)
    finally:
        port = mpi.bcast(server and server.port)
        MPI.Finalize()  # at exit, this would make a failed rank wait for the others
    if port is None:
        raise SystemExit(0)  # the first rank reports why
    return server or _open_store(address, port, task)


def _open_store(address: str, port: int, task: Task) -> dist.TCPStore:
    return dist.TCPStore(address, port, is_master=task.rank == 0, timeout=PATIENCE, wait_for_workers=False)
