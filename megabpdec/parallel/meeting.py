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
    node: str
    is_first: bool  # it serves the store, and will be rank 0


def meet() -> Meeting:
    host = socket.gethostname()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # first, since srun or mpirun can start torchrun
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all four, or none.")
        store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
        return Meeting(store, Task(rank, size), host, rank == 0)
    if task := srun_task():
        address, port = os.environ.get("MASTER_ADDR") or step_address(), os.environ.get("MASTER_PORT") or step_port()
        is_first = os.environ["SLURM_NODEID"] == os.environ["SLURM_LOCALID"] == "0"  # task 0 can be on any node
        return Meeting(_open_store(address, int(port), is_first), task, os.environ["SLURMD_NODENAME"], is_first)
    if task := mpi_task():
        return Meeting(_store_through_mpi(task, host), task, host, task.rank == 0)
    return Meeting(dist.HashStore(), Task(0, 1), host, True)


def _store_through_mpi(task: Task, host: str) -> dist.Store:
    mpi = join_mpi(task, "start the ranks with torchrun or srun")
    from mpi4py import MPI

    hosts = mpi.allgather(host)
    address = os.environ.get("MASTER_ADDR") or (hosts[0] if len(set(hosts)) > 1 else "127.0.0.1")
    server = None
    try:
        if task.rank == 0:  # on port 0 the system picks a free one
            server = _open_store(address, int(os.environ.get("MASTER_PORT") or 0), serves=True)
    finally:
        port = mpi.bcast(server and server.port)
        MPI.Finalize()  # at exit, this would make a failed rank wait for the others
    if port is None:
        raise SystemExit(0)  # the first rank reports why
    return server or _open_store(address, port, serves=False)


def _open_store(address: str, port: int, serves: bool) -> dist.TCPStore:
    return dist.TCPStore(address, port, is_master=serves, timeout=PATIENCE, wait_for_workers=False)
