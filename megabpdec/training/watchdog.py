"""Ending the whole job, with one message, when a rank dies, freezes, gets stuck or fails by itself."""

import faulthandler
import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch.distributed as dist

from megabpdec.config.schema.run import RunConfig
from megabpdec.errors import UserError
from megabpdec.logs import append_error
from megabpdec.parallel.world import SharedError, World
from megabpdec.training import verdicts
from megabpdec.training.heartbeat import Beat, connect, stack_of
from megabpdec.training.verdicts import Verdict

if TYPE_CHECKING:
    from megabpdec.parallel.engine import Engine

LONGEST_BEAT = 1.0  # seconds
SECONDS_TO_REPORT = 5
FAILED_NODES = "MEGABPDEC_FAILED_NODES"  # a file in which a SLURM job looks for the node to avoid
SHOW_CURSOR = "\x1b[?25h\n"  # the progress bar hides it


class Watchdog:
    """A thread on each rank. Rank 0 hears from all the others and judges them, and they judge only rank 0."""

    def __init__(self, config: RunConfig, world: World) -> None:
        self._config, self._world = config, world
        self._interval = min(LONGEST_BEAT, 60 * config.timeout_minutes / 20)
        self._ranks, self._links = connect(world, 60 * config.timeout_minutes)
        self._main_thread = threading.get_ident()
        self._is_starting, self._is_patient, self._is_over = True, False, False
        self._failure: str | None = None
        # Our own clock stands still while this process does, so suspending a whole job doesn't end it.
        self._clock = self._moved = 0.0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._outlast_pytorch()
        self._thread.start()

    def follow(self, engine: "Engine") -> None:
        """Count each micro-batch as progress, since a step of many can take any time."""
        engine.before_each_micro_batch(self._note_progress)
        self._outlast_pytorch()

    def step_taken(self) -> None:
        """The first step counts as start-up, because it compiles."""
        self._note_progress()
        self._is_starting = False

    @contextmanager
    def patiently(self) -> Iterator[None]:
        self._is_patient = True
        try:
            yield
        finally:
            self._note_progress()
            self._is_patient = False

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
        beats = {self._world.rank: mine} | {rank: link.beat for rank, link in links.items()}
        if 0 in links and (kill := links[0].beat.kill) is not None:
            return Verdict(None, kill)
        if lost := {rank: link.network_error for rank, link in links.items() if link.network_error}:
            return verdicts.unreachable(list(lost), self._ranks, self._world.rank, next(iter(lost.values())))
        if dead := [rank for rank, link in links.items() if link.is_broken]:
            return verdicts.dead(dead, beats, self._ranks)
        if silent := [
            rank for rank, link in links.items() if self._is_overdue(link.heard, self._config.timeout_minutes)
        ]:
            return verdicts.frozen(silent, beats, self._ranks, self._config)
        if 0 in links:  # the rest is for rank 0 to judge
            return None
        if failed := [rank for rank, beat in beats.items() if beat.failure is not None]:
            return verdicts.failed(failed, beats, self._ranks)
        if all(beat.stalled for beat in beats.values()):
            return verdicts.stuck(beats, self._ranks, self._config)
        return None

    def _end(self, verdict: Verdict) -> NoReturn:
        """Without the main thread, which may never return from a collective."""
        world, folder = self._world, Path(self._config.dir).expanduser()
        # Without rank 0, the others can't tell who else is left. One speaks on each node.
        if verdict.message and (world.rank == 1 or world.local_rank == 0):
            nodes = {world.nodes[rank] for rank in verdict.suspects}
            reporter = threading.Thread(target=_report, args=(verdict.message, folder, nodes), daemon=True)
            reporter.start()
            reporter.join(SECONDS_TO_REPORT)  # the disk or the terminal may be what is stuck
        elif verdict.message:
            time.sleep(2 * self._interval)  # some launchers kill the other ranks as soon as one exits
        if world.is_main:
            for link in self._links.values():
                link.close(Beat(kill=verdict.kill))
        for rank in set(verdict.kill) - {world.rank}:
            self._ranks[rank].kill_if_here()
        os._exit(1)


@contextmanager
def watch(config: RunConfig, world: World) -> Iterator[Watchdog]:
    """Lets out only an error that every rank has. Any other ends the job from inside."""
    faulthandler.enable(2)  # a rank that crashes in compiled code shows its own stack
    watchdog = Watchdog(config, world)
    try:
        try:
            yield watchdog
        except SharedError:
            world.barrier()
            raise
        world.barrier()
    except Exception as error:
        if world.size > 1 and not isinstance(error, SharedError):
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
