"""The watchdog ends the whole job, with one message, when a rank dies, freezes, gets stuck or raises an error.

A thread on each rank exchanges heartbeats with rank 0 over a TCP connection, which still works when a collective hangs.
From the top: the thread (`Watchdog`), failure diagnosis (`FailureDetector`), and the connections (`HeartbeatLink`).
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
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.rendezvous import store_host
from megabpdec.errors import SharedError, UserError
from megabpdec.utils.logging import append_error

MAX_HEARTBEAT_SECONDS = 1.0
CONNECT_SECONDS = 60
UNREACHABLE_SECONDS = 30  # a machine that has lost power or its network closes no connection
REPORT_SECONDS = 5
UNREACHABLE_ERRORS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)
FAILED_NODES = "MEGABPDEC_FAILED_NODES"  # names the file in which a SLURM job looks for a node to avoid
SHOW_CURSOR = "\x1b[?25h\n"  # the progress bar hides the cursor

MAX_FRAMES_SHOWN = 30
MAX_RANKS_SHOWN = 8
RESUME = "Run the same command to resume from the last checkpoint."
# A rank in this code is waiting for others: in a collective, or in a kernel launch that is queued behind one.
WAITING_IN = (
    "/torch/distributed/",
    "/torch/cuda/",
    "/deepspeed/",
    "/megabpdec/distributed/",
    "/megabpdec/engine/",
    "/triton/backends/",
)
# Errors that another node might not have. A bug, or a model that is too large, would follow the job anywhere.
HARDWARE_ERRORS = re.compile(
    "ECC error|NVLink error|unspecified launch failure|busy or unavailable|CUDA error: unknown error|Input/output error"
)


@dataclass(frozen=True)
class Heartbeat:
    stack: list[str] = field(default_factory=list)  # of the main thread, outermost call first
    stalled: str | None = None  # the setting whose time limit has passed without progress
    error: str | None = None  # which the main thread has raised
    is_leaving: bool = False  # the rank has finished normally
    kill: list[int] | None = None  # from rank 0: end the job, and kill these ranks, which can't end themselves

    @cached_property
    def line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class RankProcess(NamedTuple):
    rank: int
    host: str
    pid: int
    created: float  # tells the process from a later one with the same pid

    def __str__(self) -> str:
        return f"{self.rank} (process {self.pid} on {self.host})"

    def kill_if_local(self) -> None:
        if self.host == socket.gethostname():
            with suppress(psutil.Error):
                process = psutil.Process(self.pid)
                if process.create_time() == self.created:
                    process.kill()


class Diagnosis(NamedTuple):
    message: str | None  # None if rank 0 has already reported the failure
    kill: list[int]  # ranks that can't end themselves
    suspects: tuple[int, ...] = ()  # ranks whose node may be at fault


@contextmanager
def watch(config: RunConfig, dist_ctx: DistContext) -> Iterator["Watchdog"]:
    """Run the block under a watchdog. With several ranks, any error but a `SharedError` ends the job from inside."""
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


class Watchdog:
    """Allows run.timeout_minutes without progress, or run.patience_minutes in start-up and in a `long_operation`."""

    def __init__(self, config: RunConfig, dist_ctx: DistContext) -> None:
        self._config, self._dist_ctx = config, dist_ctx
        self._processes, self._links = _connect(dist_ctx, 60 * config.timeout_minutes)
        self._detector = FailureDetector(config, dist_ctx.rank, self._processes, self._links)
        self._main_thread = threading.get_ident()
        self._is_starting, self._in_long_operation, self._is_closed = True, False, False
        self._error: str | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._extend_pytorch_timeouts()
        self._thread.start()

    def watch_micro_batches(self, register_hook: Callable[[Callable[[], None]], None]) -> None:
        """Count each micro-batch as progress, since a step of many micro-batches can take any time."""
        register_hook(self._detector.note_progress)
        self._extend_pytorch_timeouts()  # again, for the process groups that the engine has added

    def step_taken(self) -> None:
        """Start-up lasts until the end of the first step, because that step compiles."""
        self._detector.note_progress()
        self._is_starting = False

    def start_again(self) -> None:
        """A new phase builds and compiles its model, and so gets the patience of start-up."""
        self._is_starting = True

    @contextmanager
    def long_operation(self) -> Iterator[None]:
        """For validating and saving."""
        self._in_long_operation = True
        try:
            yield
        finally:
            self._detector.note_progress()
            self._in_long_operation = False

    def fail(self, error: Exception) -> NoReturn:
        """Stay alive until rank 0 has reported the error. Else the other ranks would fail too, and hide the cause."""
        time.sleep(0.5)  # if another rank's death caused this error, rank 0 hears of the death first
        is_expected = isinstance(error, UserError | OSError)
        self._error = str(error) if is_expected else "\n" + "".join(traceback.format_exception(error)).rstrip()
        self._wake.set()
        self._thread.join()
        raise error

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()
        for link in self._links.values():
            link.close(Heartbeat(is_leaving=True))

    def _extend_pytorch_timeouts(self) -> None:
        """PyTorch's limits (10 minutes for NCCL, 30 for gloo) would end a slow job first, and blame a healthy rank."""
        limit = timedelta(minutes=10 + 2 * max(self._config.timeout_minutes, self._config.patience_minutes))
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(limit)

    def _watch(self) -> None:
        detector, previous = self._detector, time.monotonic()
        while not self._is_closed:
            now = time.monotonic()
            detector.advance_clock(now - previous)
            previous = now
            stalled = detector.stalled(is_patient=self._is_starting or self._in_long_operation)
            heartbeat = Heartbeat(_stack_of(self._main_thread), stalled, self._error)
            for link in self._links.values():
                link.send(heartbeat)
                link.receive(detector.clock)
            diagnosis = detector.diagnose(heartbeat)
            if diagnosis:
                self._end_job(diagnosis)
            if self._wake.wait(detector.interval):
                self._wake.clear()

    def _end_job(self, diagnosis: Diagnosis) -> NoReturn:
        """Exits from this thread, since the main thread may never return from a collective."""
        dist_ctx, folder = self._dist_ctx, Path(self._config.dir).expanduser()
        # If rank 0 is lost, the other ranks can't tell who else is left, so one reports on each node.
        if diagnosis.message and (dist_ctx.rank == 1 or dist_ctx.local_rank == 0):
            nodes = {dist_ctx.nodes[rank] for rank in diagnosis.suspects}
            reporter = threading.Thread(target=_report, args=(diagnosis.message, folder, nodes), daemon=True)
            reporter.start()
            reporter.join(REPORT_SECONDS)  # the disk or the terminal may be what is stuck
        elif diagnosis.message:
            time.sleep(2 * self._detector.interval)  # some launchers kill the other ranks as soon as one exits
        if dist_ctx.is_main:
            for link in self._links.values():
                link.close(Heartbeat(kill=diagnosis.kill))
        for rank in set(diagnosis.kill) - {dist_ctx.rank}:
            self._processes[rank].kill_if_local()
        os._exit(1)


def _stack_of(thread: int) -> list[str]:
    """Reads no source file, since the disk may be what hangs."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames][::-1]


def _report(message: str, folder: Path, suspect_nodes: set[str]) -> None:
    """Bypasses the loggers, whose locks the main thread may hold, or which it may have closed."""
    with suppress(OSError):
        prefix = SHOW_CURSOR if os.isatty(2) else ""
        os.write(2, f"{prefix}error: {message}\n".encode(errors="replace"))
    with suppress(OSError):
        append_error(folder / "train.log", message)
    # If several nodes fail at once, the fault is in something that they share.
    if len(suspect_nodes) == 1 and os.environ.get(FAILED_NODES):
        with suppress(OSError), Path(os.environ[FAILED_NODES]).open("a", encoding="utf-8") as file:
            print(*suspect_nodes, file=file)


class FailureDetector:
    """Finds the rank to blame, from the latest heartbeats. Rank 0 watches all ranks, and the others watch rank 0."""

    def __init__(
        self, config: RunConfig, rank: int, processes: list[RankProcess], links: dict[int, "HeartbeatLink"]
    ) -> None:
        self._config, self._rank, self._processes, self._links = config, rank, processes, links
        self.interval = min(MAX_HEARTBEAT_SECONDS, 60 * config.timeout_minutes / 20)  # between heartbeats
        self.clock = self._last_progress = 0.0  # in seconds

    def advance_clock(self, seconds: float) -> None:
        """The clock all but stands still while this process does, so suspending a whole job doesn't end it."""
        self.clock += min(seconds, 2 * self.interval)

    def note_progress(self) -> None:
        self._last_progress = self.clock

    def stalled(self, is_patient: bool) -> str | None:
        """The name of the setting whose time limit this rank has exceeded, if any."""
        setting = "patience_minutes" if is_patient else "timeout_minutes"
        return setting if self._is_overdue(self._last_progress, getattr(self._config, setting)) else None

    def diagnose(self, heartbeat: Heartbeat) -> Diagnosis | None:
        """None while the job is healthy. `heartbeat` is this rank's own."""
        links = {rank: link for rank, link in self._links.items() if not link.latest.is_leaving}
        heartbeats = {self._rank: heartbeat} | {rank: link.latest for rank, link in links.items()}
        if 0 in links and links[0].latest.kill is not None:
            return Diagnosis(None, links[0].latest.kill)

        lost = [rank for rank, link in links.items() if link.network_error]
        if lost:
            host, error = self._processes[self._rank].host, links[lost[0]].network_error
            cause = "the network between them is down, or that machine is"
            message = f"{self._name(lost)} can't be reached from {host} ({error}): {cause}. {RESUME}"
            return Diagnosis(message, [], tuple(lost))

        dead = [rank for rank, link in links.items() if link.is_broken]
        if dead:
            advice = "If nothing above says why, it was killed, perhaps for lack of memory: see the system's log."
            message = f"{self._name(dead)} died. {advice} {RESUME} It was last seen at:"
            return Diagnosis(_with_stack(message, heartbeats[dead[0]]), dead, tuple(dead))

        minutes = self._config.timeout_minutes
        frozen = [rank for rank, link in links.items() if self._is_overdue(link.last_heard, minutes)]
        if frozen:
            silence = f"it gave no sign of life within run.timeout_minutes={minutes:g}"
            message = f"{self._name(frozen)} is frozen: {silence}. {RESUME} It was last seen at:"
            return Diagnosis(_with_stack(message, heartbeats[frozen[0]]), frozen, tuple(frozen))

        if 0 in links:  # the rest is for rank 0 to diagnose
            return None
        failed = [rank for rank, each in heartbeats.items() if each.error is not None]
        if failed:
            suspects = tuple(rank for rank in failed if HARDWARE_ERRORS.search(str(heartbeats[rank].error)))
            return Diagnosis(f"{self._name(failed)} failed: {heartbeats[failed[0]].error}", [], suspects)
        if all(each.stalled for each in heartbeats.values()):
            return self._diagnose_hang(heartbeats)
        return None

    def _diagnose_hang(self, heartbeats: dict[int, Heartbeat]) -> Diagnosis:
        """All ranks stall once one does. Blame the ranks that aren't waiting for others, or else the smallest group."""
        by_stack: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for rank, heartbeat in heartbeats.items():
            by_stack[tuple(heartbeat.stack)].append(rank)

        def innocence(stack: tuple[str, ...]) -> tuple[bool, int]:
            return any(library in stack[-1] for library in WAITING_IN), len(by_stack[stack])

        stuck, *waiting = (by_stack[stack] for stack in sorted(by_stack, key=innocence))
        setting = str(heartbeats[stuck[0]].stalled)
        message = (
            f"{self._name(stuck)} is stuck: the job made no progress within run.{setting}="
            f"{getattr(self._config, setting):g}. If it is only slow, raise that setting. {RESUME} It is at:"
        )
        lines = [_with_stack(message, heartbeats[stuck[0]])]
        for ranks in waiting[:MAX_RANKS_SHOWN]:
            lines.append(f"Waiting at {heartbeats[ranks[0]].stack[-1]}: rank {_list_ranks(ranks)}")
        if not waiting and len(stuck) > 1:
            lines.append("All ranks are at the same place, so suspect the network, a device or a shared disk.")
        return Diagnosis("\n".join(lines), [], tuple(stuck) if waiting else ())

    def _is_overdue(self, since: float, minutes: float) -> bool:
        return self.clock - since > 60 * minutes - 4 * self.interval  # leaves time to end the job within the limit

    def _name(self, ranks: list[int]) -> str:
        others = f", like rank {_list_ranks(ranks[1:])}," if ranks[1:] else ""
        return f"Rank {self._processes[ranks[0]]}{others}"


def _with_stack(message: str, heartbeat: Heartbeat) -> str:
    return "\n  ".join([message, *(heartbeat.stack[-MAX_FRAMES_SHOWN:] or ["start-up"])])


def _list_ranks(ranks: list[int]) -> str:
    more = len(ranks) - MAX_RANKS_SHOWN
    return ", ".join(map(str, ranks[:MAX_RANKS_SHOWN])) + (f" and {more} more" if more > 0 else "")


class HeartbeatLink:
    """A connection to another rank, which never blocks. Each line is a heartbeat, and an empty one repeats the last."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            # A frozen rank's kernel still acknowledges packets, and a lost machine's doesn't. With this timeout,
            # a lost machine shows as a network error before its ranks would count as frozen.
            milliseconds = int(1000 * min(UNREACHABLE_SECONDS, timeout_seconds / 2))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._connection, self._unsent, self._unread, self._last_sent = connection, b"", b"", Heartbeat()
        self.latest, self.last_heard, self.is_broken = Heartbeat(), 0.0, False
        self.network_error: str | None = None  # set if the other machine has stopped answering

    def send(self, heartbeat: Heartbeat) -> None:
        self._unsent += b"\n" if heartbeat == self._last_sent else heartbeat.line
        self._last_sent = heartbeat
        try:
            self._unsent = self._unsent[self._connection.send(self._unsent) :]
        except OSError as error:  # `receive` marks the link as broken, after reading the last heartbeat
            self._note_error(error)

    def receive(self, now: float) -> None:
        try:
            while data := self._connection.recv(1 << 16):
                self._unread, self.last_heard = self._unread + data, now
            self.is_broken = True
        except OSError as error:
            self.is_broken |= not isinstance(error, BlockingIOError)
            self._note_error(error)
        *lines, self._unread = self._unread.split(b"\n")
        changes = [line for line in lines if line]
        if changes:
            self.latest = Heartbeat(**json.loads(changes[-1]))

    def close(self, last: Heartbeat) -> None:
        self.receive(self.last_heard)  # closing with data unread would reset the connection, and could lose `last`
        self.send(last)
        self._connection.close()

    def _note_error(self, error: OSError) -> None:
        """The system reports a network error only once, to whichever of `send` and `receive` comes first."""
        if error.errno in UNREACHABLE_ERRORS:
            self.network_error = error.strerror


def _connect(dist_ctx: DistContext, timeout_seconds: float) -> tuple[list[RankProcess], dict[int, HeartbeatLink]]:
    """Every rank's process, and this rank's links by the rank at their other end."""
    process = RankProcess(dist_ctx.rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())
    if dist_ctx.world_size == 1:
        return [process], {}
    with dist_ctx.sync_errors(), ExitStack() as listening:
        server = listening.enter_context(_listen(dist_ctx.world_size)) if dist_ctx.is_main else None
        port, secret = dist_ctx.all_gather_object((server.getsockname()[1] if server else 0, uuid.uuid4().bytes))[0]
        host = store_host(dist_ctx.store)
        try:
            if server:
                peers = _accept(server, secret, dist_ctx.world_size)
            else:
                peers = {0: socket.create_connection((host, port), CONNECT_SECONDS)}
                peers[0].sendall(secret + dist_ctx.rank.to_bytes(4))
        except OSError as error:
            raise UserError(
                f"Not every rank can reach rank 0 at {host}, port {port} ({error}). "
                "MASTER_ADDR must name rank 0's machine, and the nodes must be free to use any port between them."
            ) from None
    links = {rank: HeartbeatLink(connection, timeout_seconds) for rank, connection in peers.items()}
    return dist_ctx.all_gather_object(process), links


def _listen(world_size: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=world_size)
    return socket.create_server(("", 0), backlog=world_size)


def _accept(server: socket.socket, secret: bytes, world_size: int) -> dict[int, socket.socket]:
    """A connection from every other rank. Each begins with the job's secret and the rank's number."""
    peers: dict[int, socket.socket] = {}
    server.settimeout(CONNECT_SECONDS)
    while len(peers) < world_size - 1:
        connection, greeting = server.accept()[0], b""
        connection.settimeout(CONNECT_SECONDS)
        with suppress(OSError):
            greeting = connection.recv(len(secret) + 4)
        if greeting.startswith(secret):
            peers[int.from_bytes(greeting.removeprefix(secret))] = connection
        else:
            connection.close()
    return dict(sorted(peers.items()))
