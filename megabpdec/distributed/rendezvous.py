"""The rendezvous: how the processes that a launcher started find one another, and on which network interface."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from megabpdec.errors import UserError
from megabpdec.utils.launcher import LauncherTask, join_mpi, mpi_task, srun_task, step_address, step_port

TIMEOUT = timedelta(minutes=10)  # hundreds of ranks may be importing PyTorch from one network disk
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class Rendezvous(NamedTuple):
    store: dist.Store
    task: LauncherTask
    node: str
    is_first: bool  # this process serves the store, and will be rank 0


def rendezvous() -> Rendezvous:
    """Open a store that all processes share: under torchrun or deepspeed, under srun, under mpirun, or alone."""
    host = socket.gethostname()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # first, since srun or mpirun can start torchrun
        missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
        if missing:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all four, or none.")
        store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
        return Rendezvous(store, LauncherTask(rank, world_size), host, rank == 0)
    task = srun_task()
    if task:
        address, port = os.environ.get("MASTER_ADDR") or step_address(), os.environ.get("MASTER_PORT") or step_port()
        is_first = os.environ["SLURM_NODEID"] == os.environ["SLURM_LOCALID"] == "0"  # task 0 can be on any node
        return Rendezvous(_open_store(address, int(port), is_first), task, os.environ["SLURMD_NODENAME"], is_first)
    task = mpi_task()
    if task:
        return Rendezvous(_store_through_mpi(task, host), task, host, task.rank == 0)
    return Rendezvous(dist.HashStore(), LauncherTask(0, 1), host, True)


def _store_through_mpi(task: LauncherTask, host: str) -> dist.Store:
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
        MPI.Finalize()  # now, since at exit it would make a failed rank wait for the others
    if port is None:
        raise SystemExit(0)  # rank 0 reports why
    return server or _open_store(address, port, serves=False)


def _open_store(address: str, port: int, serves: bool) -> dist.TCPStore:
    return dist.TCPStore(address, port, is_master=serves, timeout=TIMEOUT, wait_for_workers=False)


def choose_gloo_interface(store: dist.Store, rank: int, nodes: tuple[str, ...]) -> None:
    """Set GLOO_SOCKET_IFNAME where gloo's default would fail. Every rank must call this.

    Gloo listens wherever the machine's own name resolves. On Debian that is 127.0.1.1, which no other node can reach.
    """
    if len(set(nodes)) == 1:
        return
    # Other nodes use their route to the store. The first node, which hosts the store, uses its route to the second.
    is_on_first_node = nodes[rank] == nodes[0]
    if rank == nodes.count(nodes[0]):
        store.set("second node", _source_address(store_host(store)))
    if os.environ.get(GLOO_INTERFACE) or _own_name_is_reachable():
        return
    own_address = _source_address(store.get("second node").decode() if is_on_first_node else store_host(store))
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            os.environ[GLOO_INTERFACE] = name


def store_host(store: dist.Store) -> str:
    """Rank 0's machine, as this rank knows it."""
    return getattr(store, "underlying_store", store).host  # type: ignore[union-attr]


def _source_address(host: str) -> str:
    """This machine's address on its route to `host`. Connecting a UDP socket sends nothing."""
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
