"""A connection from each rank to rank 0 that needs no collective, so it still works when one hangs.

What the watchdog says when it ends a job: which rank is to blame, and where it was.

Ending the whole job, with one message, when a rank dies, freezes, gets stuck or fails by itself.
"""

import errno
import faulthandler
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil
import torch.distributed as dist

from megabpdec.config.schema import RunConfig
from megabpdec.distributed.context import DistContext, SharedError
from megabpdec.distributed.rendezvous import store_host
from megabpdec.errors import UserError
from megabpdec.utils.logging import append_error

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


def connect(dist_ctx: DistContext, timeout: float) -> tuple[list[Identity], dict[int, Link]]:
    """Who each rank is, and this rank's links by the rank at their other end. `timeout` is in seconds."""
    me = Identity(dist_ctx.rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())
    if dist_ctx.world_size == 1:
        return [me], {}
    with dist_ctx.sync_errors(), ExitStack() as listening:
        server = listening.enter_context(_listen(dist_ctx.world_size)) if dist_ctx.is_main else None
        port, secret = dist_ctx.all_gather_object((server.getsockname()[1] if server else 0, uuid.uuid4().bytes))[0]
        host = store_host(dist_ctx.store)
        try:
            peers = (
                _accept(server, secret, dist_ctx.world_size)
                if server
                else {0: _call((host, port), secret, dist_ctx.rank)}
            )
        except OSError as error:
            raise UserError(
                f"Not every rank can reach rank 0 at {host}, port {port} ({error}). "
                "MASTER_ADDR must name rank 0's machine, and the nodes must be free to use any port between them."
            ) from None
    return dist_ctx.all_gather_object(me), {rank: Link(connection, timeout) for rank, connection in peers.items()}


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


MOST_FRAMES = 30
MOST_NAMED = 8
# In a collective, or in a launch that a GPU has no room for because it waits in one.
WAITING_IN = (
    "/torch/distributed/",
    "/torch/cuda/",
    "/deepspeed/",
    "/megabpdec/distributed/",
    "/megabpdec/engine/",
    "/triton/backends/",
)
# Errors that another node might not have. A bug, or a model that is too large, would follow the job anywhere.
HARDWARE = re.compile(
    "ECC error|NVLink error|unspecified launch failure|busy or unavailable|CUDA error: unknown error|Input/output error"
)
RESUME = "Run the same command to resume from the last checkpoint."

Beats = dict[int, Beat]


class Verdict(NamedTuple):
    message: str | None  # None if rank 0 has already spoken
    kill: list[int]
    suspects: tuple[int, ...] = ()  # ranks whose node may be at fault


def dead(culprits: list[int], beats: Beats, ranks: list[Identity]) -> Verdict:
    advice = "If nothing above says why, it was killed, perhaps for lack of memory: see the system's log."
    message = _blame(culprits, beats, ranks, f"died. {advice} {RESUME} It was last seen at")
    return Verdict(message, culprits, tuple(culprits))


def unreachable(culprits: list[int], ranks: list[Identity], me: int, error: str) -> Verdict:
    message = (
        f"Rank {ranks[culprits[0]]}{_and_others(culprits)} can't be reached from {ranks[me].host} ({error}): "
        f"the network between them is down, or that machine is. {RESUME}"
    )
    return Verdict(message, [], tuple(culprits))


def frozen(culprits: list[int], beats: Beats, ranks: list[Identity], config: RunConfig) -> Verdict:
    what = f"is frozen: it gave no sign of life within run.timeout_minutes={config.timeout_minutes:g}."
    return Verdict(_blame(culprits, beats, ranks, f"{what} {RESUME} It was last seen at"), culprits, tuple(culprits))


def failed(culprits: list[int], beats: Beats, ranks: list[Identity]) -> Verdict:
    message = f"Rank {ranks[culprits[0]]}{_and_others(culprits)} failed: {beats[culprits[0]].failure}"
    return Verdict(message, [], tuple(rank for rank in culprits if HARDWARE.search(str(beats[rank].failure))))


def stuck(beats: Beats, ranks: list[Identity], config: RunConfig) -> Verdict:
    """Every rank stands still once one does. Suspect those that aren't waiting for others, and then the fewest."""
    places: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, beat in beats.items():
        places[tuple(beat.stack)].append(rank)
    suspects, *others = (places[stack] for stack in sorted(places, key=lambda s: (_is_waiting(s), len(places[s]))))
    setting = str(beats[suspects[0]].stalled)
    what = f"is stuck: the job made no progress within run.{setting}={getattr(config, setting):g}."
    lines = [_blame(suspects, beats, ranks, f"{what} If it is only slow, raise that setting. {RESUME} It is at")]
    lines += [f"Waiting at {beats[group[0]].stack[-1]}: rank {_listed(group)}" for group in others[:MOST_NAMED]]
    if not others and len(suspects) > 1:
        lines.append("All ranks are at the same place, so suspect the network, a device or a shared disk.")
    return Verdict("\n".join(lines), [], tuple(suspects) if others else ())


def _is_waiting(stack: tuple[str, ...]) -> bool:
    return any(library in stack[-1] for library in WAITING_IN)


def _blame(culprits: list[int], beats: Beats, ranks: list[Identity], what: str) -> str:
    stack = beats[culprits[0]].stack[-MOST_FRAMES:] or ["start-up"]
    return "\n  ".join([f"Rank {ranks[culprits[0]]}{_and_others(culprits)} {what}:", *stack])


def _and_others(culprits: list[int]) -> str:
    return f", like rank {_listed(culprits[1:])}," if culprits[1:] else ""


def _listed(ranks: list[int]) -> str:
    more = len(ranks) - MOST_NAMED
    return ", ".join(map(str, ranks[:MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


LONGEST_BEAT = 1.0  # seconds
SECONDS_TO_REPORT = 5
FAILED_NODES = "MEGABPDEC_FAILED_NODES"  # a file in which a SLURM job looks for the node to avoid
SHOW_CURSOR = "\x1b[?25h\n"  # the progress bar hides it


class Watchdog:
    """A thread on each rank. Rank 0 hears from all the others and judges them, and they judge only rank 0."""

    def __init__(self, config: RunConfig, dist_ctx: DistContext) -> None:
        self._config, self._dist_ctx = config, dist_ctx
        self._interval = min(LONGEST_BEAT, 60 * config.timeout_minutes / 20)
        self._ranks, self._links = connect(dist_ctx, 60 * config.timeout_minutes)
        self._main_thread = threading.get_ident()
        self._is_starting, self._is_patient, self._is_over = True, False, False
        self._failure: str | None = None
        # Our own clock stands still while this process does, so suspending a whole job doesn't end it.
        self._clock = self._moved = 0.0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._outlast_pytorch()
        self._thread.start()

    def watch_micro_batches(self, register_hook: Callable[[Callable[[], None]], None]) -> None:
        """Count each micro-batch as progress, since a step of many can take any time."""
        register_hook(self._note_progress)
        self._outlast_pytorch()

    def step_taken(self) -> None:
        """The first step counts as start-up, because it compiles."""
        self._note_progress()
        self._is_starting = False

    @contextmanager
    def long_operation(self) -> Iterator[None]:
        self._is_patient = True
        try:
            yield
        finally:
            self._note_progress()
            self._is_patient = False

    follow, patiently = watch_micro_batches, long_operation  # TEMP-SHIM

    def fail(self, error: Exception) -> NoReturn:
        """Stay alive until rank 0 has spoken. Otherwise the other ranks would fail too, and hide the cause."""
        time.sleep(0.5)  # if this error is only the echo of a rank's death, that death is heard of first
        is_expected = isinstance(error, UserError | OSError)
        self._failure = str(error) if is_expected else "\n" + "".join(traceback.format_exception(error)).rstrip()
        self._wake.set()
        self._thread.join()
        raise error

    def close(self) -> None:
        self._is_over = True
        self._wake.set()
        self._thread.join()
        for link in self._links.values():
            link.close(Beat(is_leaving=True))

    def _note_progress(self) -> None:
        self._moved = self._clock

    def _outlast_pytorch(self) -> None:
        """Its own limits, 10 minutes for NCCL and 30 for gloo, would end a slow job first and blame a healthy rank."""
        limit = timedelta(minutes=10 + 2 * max(self._config.timeout_minutes, self._config.patience_minutes))
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(limit)

    def _watch(self) -> None:
        last_look = time.monotonic()
        while not self._is_over:
            self._clock += min((now := time.monotonic()) - last_look, 2 * self._interval)
            last_look, mine = now, self._beat()
            for link in self._links.values():
                link.send(mine)
                link.receive(self._clock)
            if verdict := self._judge(mine):
                self._end(verdict)
            if self._wake.wait(self._interval):
                self._wake.clear()

    def _beat(self) -> Beat:
        setting = "patience_minutes" if self._is_starting or self._is_patient else "timeout_minutes"
        stalled = setting if self._is_overdue(self._moved, getattr(self._config, setting)) else None
        return Beat(stack=stack_of(self._main_thread), stalled=stalled, failure=self._failure)

    def _is_overdue(self, since: float, minutes: float) -> bool:
        return self._clock - since > 60 * minutes - 4 * self._interval  # leaves time to end the job within the limit

    def _judge(self, mine: Beat) -> Verdict | None:
        links = {rank: link for rank, link in self._links.items() if not link.beat.is_leaving}
        beats = {self._dist_ctx.rank: mine} | {rank: link.beat for rank, link in links.items()}
        if 0 in links and (kill := links[0].beat.kill) is not None:
            return Verdict(None, kill)
        if lost := {rank: link.network_error for rank, link in links.items() if link.network_error}:
            return unreachable(list(lost), self._ranks, self._dist_ctx.rank, next(iter(lost.values())))
        if broken := [rank for rank, link in links.items() if link.is_broken]:
            return dead(broken, beats, self._ranks)
        if silent := [
            rank for rank, link in links.items() if self._is_overdue(link.heard, self._config.timeout_minutes)
        ]:
            return frozen(silent, beats, self._ranks, self._config)
        if 0 in links:  # the rest is for rank 0 to judge
            return None
        if failing := [rank for rank, beat in beats.items() if beat.failure is not None]:
            return failed(failing, beats, self._ranks)
        if all(beat.stalled for beat in beats.values()):
            return stuck(beats, self._ranks, self._config)
        return None

    def _end(self, verdict: Verdict) -> NoReturn:
        """Without the main thread, which may never return from a collective."""
        dist_ctx, folder = self._dist_ctx, Path(self._config.dir).expanduser()
        # Without rank 0, the others can't tell who else is left. One speaks on each node.
        if verdict.message and (dist_ctx.rank == 1 or dist_ctx.local_rank == 0):
            nodes = {dist_ctx.nodes[rank] for rank in verdict.suspects}
            reporter = threading.Thread(target=_report, args=(verdict.message, folder, nodes), daemon=True)
            reporter.start()
            reporter.join(SECONDS_TO_REPORT)  # the disk or the terminal may be what is stuck
        elif verdict.message:
            time.sleep(2 * self._interval)  # some launchers kill the other ranks as soon as one exits
        if dist_ctx.is_main:
            for link in self._links.values():
                link.close(Beat(kill=verdict.kill))
        for rank in set(verdict.kill) - {dist_ctx.rank}:
            self._ranks[rank].kill_if_here()
        os._exit(1)


@contextmanager
def watch(config: RunConfig, dist_ctx: DistContext) -> Iterator[Watchdog]:
    """Lets out only an error that every rank has. Any other ends the job from inside."""
    faulthandler.enable(2)  # a rank that crashes in compiled code shows its own stack
    watchdog = Watchdog(config, dist_ctx)
    try:
        try:
            yield watchdog
        except SharedError:
            dist_ctx.barrier()
            raise
        dist_ctx.barrier()
    except Exception as error:
        if dist_ctx.world_size > 1 and not isinstance(error, SharedError):
            watchdog.fail(error)
        raise
    finally:
        watchdog.close()


def _report(message: str, folder: Path, suspect_nodes: set[str]) -> None:
    """Past the loggers, which the main thread may hold, or have closed on its way out."""
    with suppress(OSError):
        os.write(2, f"{SHOW_CURSOR * os.isatty(2)}error: {message}\n".encode(errors="replace"))
    with suppress(OSError):
        append_error(folder / "train.log", message)
    # Several nodes that fail at once point to something that they share.
    if len(suspect_nodes) == 1 and (path := os.environ.get(FAILED_NODES)):
        with suppress(OSError), Path(path).open("a", encoding="utf-8") as file:
            print(*suspect_nodes, file=file)
