"""How the processes that a launcher started find one another.

The network interface for gloo, which by itself listens wherever the machine's own name resolves.
"""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from megabpdec.errors import UserError
from megabpdec.utils.launcher import Task, join_mpi, mpi_task, srun_task, step_address, step_port

PATIENCE = timedelta(minutes=10)  # hundreds of ranks import PyTorch from one network disk


class Rendezvous(NamedTuple):
    store: dist.Store
    task: Task  # as the launcher numbers it
    node: str
    is_first: bool  # it serves the store, and will be rank 0


def rendezvous() -> Rendezvous:
    host = socket.gethostname()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # first, since srun or mpirun can start torchrun
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all four, or none.")
        store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
        return Rendezvous(store, Task(rank, size), host, rank == 0)
    if task := srun_task():
        address, port = os.environ.get("MASTER_ADDR") or step_address(), os.environ.get("MASTER_PORT") or step_port()
        is_first = os.environ["SLURM_NODEID"] == os.environ["SLURM_LOCALID"] == "0"  # task 0 can be on any node
        return Rendezvous(_open_store(address, int(port), is_first), task, os.environ["SLURMD_NODENAME"], is_first)
    if task := mpi_task():
        return Rendezvous(_store_through_mpi(task, host), task, host, task.rank == 0)
    return Rendezvous(dist.HashStore(), Task(0, 1), host, True)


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


VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, nodes: tuple[str, ...]) -> None:
    """Debian resolves a machine's own name to 127.0.1.1, which no other can reach. Every rank must call this."""
    if len(set(nodes)) == 1:
        return
    # The store's address may be that very name on its own node, so the first node goes by a route to the second.
    is_on_first_node = nodes[rank] == nodes[0]
    if rank == nodes.count(nodes[0]):
        store.set("second node", _source_address(store_host(store)))
    if os.environ.get(VARIABLE) or _own_name_is_reachable():
        return
    mine = _source_address(store.get("second node").decode() if is_on_first_node else store_host(store))
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == mine for address in addresses):
            os.environ[VARIABLE] = name


def store_host(store: dist.Store) -> str:
    """Rank 0's machine, as this rank knows it."""
    return getattr(store, "underlying_store", store).host  # type: ignore[union-attr]


def _source_address(host: str) -> str:
    """This machine's own, on its route to `host`. Connecting a UDP socket sends nothing."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise failure


def _own_name_is_reachable() -> bool:
    """Gloo takes the first of the name's addresses that it can bind, or else the loopback."""
    try:
        candidates = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
    except OSError:
        return False
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
        except OSError:
            continue
        bound = ipaddress.ip_address(address[0])
        return not bound.is_loopback and not (bound.version == 6 and bound.is_link_local)
    return False
