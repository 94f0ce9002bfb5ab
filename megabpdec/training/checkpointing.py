"""When a run saves, and how it trains on while a thread writes."""

import logging
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megabpdec.checkpoint.format import WEIGHTS, Progress
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.checkpoint.writer import CheckpointWriter, Receipt
from megabpdec.engine.engine import Engine
from megabpdec.optim.build import MOMENTS
from megabpdec.training.metrics import MetricsLogger
from megabpdec.training.run_dir import Status, write_status
from megabpdec.training.setup import Run

log = logging.getLogger(__name__)


class Saver:
    """Every rank makes the same calls with the same arguments. Only the calling thread talks to other ranks."""

    def __init__(self, run: Run, engine: Engine, journal: MetricsLogger) -> None:
        self._run, self._engine, self._journal, self._world = run, engine, journal, engine.parallel_dims.dist_ctx
        self._settings, self._folder = run.config.checkpoint, Path(run.config.run.dir)
        self._history = CheckpointManager(self._folder)
        self._job = self._world.all_gather_object(uuid.uuid4().hex[:8])[0]
        self._last_step, self._last_time = run.start.progress.step, time.monotonic()
        self._is_healthy, self._is_under_way = True, False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._work: list[Future[Any]] = []
        self._stages: Iterator[None] = iter(())

    def poll(self) -> dict[str, bool]:
        """What can differ between ranks. `after_step` is given each as true if any rank says so."""
        minutes = self._settings.minutes
        return {
            "is_writing": not all(work.done() for work in self._work),
            "is_time": minutes is not None and time.monotonic() - self._last_time > 60 * minutes,
        }

    def is_due(self, step: int, news: dict[str, bool]) -> bool:
        """Whether `after_step` may have work to do. If not, it needn't be called."""
        is_ready_to_go_on = self._is_under_way and not news["is_writing"]
        return is_ready_to_go_on or step in self._settings.milestones or self._is_routine(step, news)

    def after_step(self, progress: Progress, news: dict[str, bool], was_applied: bool, is_last: bool) -> None:
        """After a skipped step the weights may be bad, so a routine save waits, and none removes an older one."""
        step, self._is_healthy = progress.step, was_applied
        if not news["is_writing"]:
            next(self._stages, None)
        if is_last or step in self._settings.milestones or (self._is_routine(step, news) and was_applied):
            self.begin(progress)
        if is_last or not self._settings.background:
            self.finish()

    def begin(self, progress: Progress) -> None:
        """Returns once this rank has a copy of its share. One save is under way at a time."""
        self.finish()
        self._stages = self._save(progress.model_copy(update={"loss_scaler": self._engine.zero.loss_scaler}))
        next(self._stages)
        self._last_step, self._last_time = progress.step, time.monotonic()

    def finish(self) -> None:
        for _ in self._stages:
            pass

    def close(self) -> None:
        """Gives up an unfinished save, and the space that it took."""
        self._thread.shutdown(cancel_futures=True)
        if self._world.is_main:
            self._history.remove_drafts()

    def _is_routine(self, step: int, news: dict[str, bool]) -> bool:
        every = self._settings.every
        return news["is_time"] or (every > 0 and step // every > self._last_step // every)

    def _save(self, progress: Progress) -> Iterator[None]:
        """Pauses wherever it would otherwise wait for the disk."""
        dist_ctx, draft = self._world, CheckpointWriter(self._history, self._run.record(progress), self._job)
        self._work, self._is_under_way = [], True
        for moment in (None, *MOMENTS):
            writing = self._thread.submit(draft.write, moment or WEIGHTS, dist_ctx.rank, self._engine.gather(moment))
            self._work.append(writing)
            if not self._settings.background:
                writing.exception()  # waits, so that a rank holds a third of its share at a time
        yield

        with dist_ctx.sync_errors():
            by_rank = dist_ctx.all_gather_object([work.result() for work in self._work])
        receipts = [receipt for theirs in by_rank for receipt in theirs]
        self._work = [self._thread.submit(self._publish, draft, receipts, self._is_healthy)] if dist_ctx.is_main else []
        yield

        with dist_ctx.sync_errors():
            for work in self._work:
                work.result()
        self._is_under_way = False

    def _publish(self, draft: CheckpointWriter, receipts: list[Receipt], may_prune: bool) -> None:
        self._journal.flush()
        path = draft.publish(receipts, self._run.tokenizer, self._run.start.carried)
        write_status(self._folder, Status("running", draft.step))
        log.info("saved %s", path)
        if may_prune:
            self._history.prune(draft.step, self._settings.keep, self._settings.milestones)
