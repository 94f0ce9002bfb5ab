"""The network interface for gloo, which by itself listens wherever the machine's own name resolves."""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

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
