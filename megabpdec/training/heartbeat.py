"""A connection from each rank to rank 0 that needs no collective, so it still works when one hangs."""

import errno
import json
import os
import socket
import sys
import traceback
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import NamedTuple

import psutil

from megabpdec.errors import UserError
from megabpdec.parallel.interface import store_host
from megabpdec.parallel.world import World

SECONDS_TO_CONNECT = 60
SECONDS_UNREACHABLE = 30  # a machine that has lost power or its network closes no connection
UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)


@dataclass(frozen=True)
class Beat:
    stack: list[str] = field(default_factory=list)  # the main thread's, outermost call first
    stalled: str | None = None  # the setting whose time has passed without progress
    failure: str | None = None
    is_leaving: bool = False  # in good order
    kill: list[int] | None = None  # from rank 0: end the job, and these ranks, which can't end themselves

    @cached_property
    def line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class Identity(NamedTuple):
    rank: int
    host: str
    pid: int
    born: float

    def __str__(self) -> str:
        return f"{self.rank} (process {self.pid} on {self.host})"

    def kill_if_here(self) -> None:
        with suppress(psutil.Error):
            if self.host == socket.gethostname() and (process := psutil.Process(self.pid)).create_time() == self.born:
                process.kill()


class Link:
    """Never blocks. Each line is a beat, and an empty one repeats the last."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            # A frozen rank's kernel still acknowledges. So a lost network must show before the rank counts as frozen.
            milliseconds = int(1000 * min(SECONDS_UNREACHABLE, timeout / 2))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._connection, self._unsent, self._unread, self._sent = connection, b"", b"", Beat()
        self.beat, self.heard, self.is_broken = Beat(), 0.0, False
        self.network_error: str | None = None  # why it broke, if the other machine stopped answering

    def send(self, beat: Beat) -> None:
        self._unsent += b"\n" if beat == self._sent else beat.line
        self._sent = beat
        try:
            self._unsent = self._unsent[self._connection.send(self._unsent) :]
        except OSError as error:  # `receive` marks it broken, after reading the other's last words
            self._note(error)

    def receive(self, now: float) -> None:
        try:
            while data := self._connection.recv(1 << 16):
                self._unread, self.heard = self._unread + data, now
            self.is_broken = True
        except OSError as error:
            self.is_broken |= not isinstance(error, BlockingIOError)
            self._note(error)
        *lines, self._unread = self._unread.split(b"\n")
        if newest := next(filter(None, reversed(lines)), None):
            self.beat = Beat(**json.loads(newest))

    def close(self, last: Beat) -> None:
        self.receive(self.heard)  # closing with data unread would reset the connection, and could lose `last`
        self.send(last)
        self._connection.close()

    def _note(self, error: OSError) -> None:
        """The system reports it once, to whichever call comes first."""
        if error.errno in UNREACHABLE:
            self.network_error = error.strerror


def stack_of(thread: int) -> list[str]:
    """Reads no source file, since the disk may be what hangs."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames][::-1]


def connect(world: World, timeout: float) -> tuple[list[Identity], dict[int, Link]]:
    """Who each rank is, and this rank's links by the rank at their other end. `timeout` is in seconds."""
    me = Identity(world.rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())
    if world.size == 1:
        return [me], {}
    with world.together(), ExitStack() as listening:
        server = listening.enter_context(_listen(world.size)) if world.is_main else None
        port, secret = world.exchange((server.getsockname()[1] if server else 0, uuid.uuid4().bytes))[0]
        host = store_host(world.store)
        try:
            peers = _accept(server, secret, world.size) if server else {0: _call((host, port), secret, world.rank)}
        except OSError as error:
            raise UserError(
                f"Not every rank can reach rank 0 at {host}, port {port} ({error}). "
                "MASTER_ADDR must name rank 0's machine, and the nodes must be free to use any port between them."
            ) from None
    return world.exchange(me), {rank: Link(connection, timeout) for rank, connection in peers.items()}


def _listen(ranks: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=ranks)
    return socket.create_server(("", 0), backlog=ranks)


def _accept(server: socket.socket, secret: bytes, ranks: int) -> dict[int, socket.socket]:
    peers: dict[int, socket.socket] = {}
    server.settimeout(SECONDS_TO_CONNECT)
    while len(peers) < ranks - 1:
        connection, greeting = server.accept()[0], b""
        connection.settimeout(SECONDS_TO_CONNECT)
        with suppress(OSError):
            greeting = connection.recv(len(secret) + 4)
        if greeting.startswith(secret):
            peers[int.from_bytes(greeting.removeprefix(secret))] = connection
        else:
            connection.close()
    return dict(sorted(peers.items()))


def _call(address: tuple[str, int], secret: bytes, rank: int) -> socket.socket:
    connection = socket.create_connection(address, SECONDS_TO_CONNECT)
    connection.sendall(secret + rank.to_bytes(4))
    return connection
