"""When a run saves a checkpoint, and asynchronous saving: training goes on while a thread writes."""

import logging
import math
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from megabpdec.checkpoint.format import WEIGHTS, Progress
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.checkpoint.writer import CheckpointWriter, WriteResult
from megabpdec.config.schema import CheckpointConfig
from megabpdec.engine.engine import Engine
from megabpdec.training.metrics import Metrics, MetricsLogger
from megabpdec.training.run import Run
from megabpdec.training.run_dir import Status, write_status
from megabpdec.training.signals import Flags

log = logging.getLogger(__name__)


def ranked(
    best: list[tuple[int, float]], step: int, metrics: Metrics, config: CheckpointConfig
) -> list[tuple[int, float]]:
    """`Progress.best` after a validation. Of two equal results, the earlier wins."""
    value, sign = metrics.get(config.best_metric, math.nan), -1 if config.best_metric.endswith("accuracy") else 1
    candidates = [*best, (step, value)] if math.isfinite(value) else best
    return sorted(candidates, key=lambda each: sign * each[1])[: config.keep_best]


class Scorer:
    """What training knows of the process that scores its checkpoints. This one scores nothing. No method may wait."""

    def begin(self) -> None:
        """The run's folder is this job's, and holds no step that will be taken again."""

    def saved(self) -> None:
        """A new checkpoint is visible."""

    def still_needs(self, steps: list[int]) -> list[int]:
        """Which of these checkpoints, which are about to be pruned, should stay. The newest is first."""
        return []

    def end(self) -> None:
        """The job has saved its last checkpoint."""


class Saver:
    """Every rank makes the same calls with the same arguments. The writing thread uses no collectives."""

    def __init__(self, run: Run, engine: Engine, logger: MetricsLogger, scorer: Scorer) -> None:
        self._run, self._engine, self._logger, self._scorer = run, engine, logger, scorer
        self._dist_ctx = engine.parallel_dims.dist_ctx
        self._settings, self._folder = run.config.checkpoint, Path(run.config.run.dir)
        self._manager = CheckpointManager(self._folder)
        self._job_id = self._dist_ctx.all_gather_object(uuid.uuid4().hex[:8])[0]
        self._last_step, self._last_time = run.start.progress.step, time.monotonic()
        self._last_step_was_applied, self._is_saving = True, False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._writes: list[Future[Any]] = []
        self._stages: Iterator[None] = iter(())  # what is left of the save in progress

    def poll(self) -> Flags:
        """The flags that can differ between ranks. The other methods take each as true if it is so on any rank."""
        minutes = self._settings.minutes
        return {
            "is_writing": not all(write.done() for write in self._writes),
            "is_time": minutes is not None and time.monotonic() - self._last_time > 60 * minutes,
        }

    def is_due(self, step: int, flags: Flags) -> bool:
        """Whether `after_step` may have work to do. If not, it needn't be called."""
        can_advance = self._is_saving and not flags["is_writing"]
        return can_advance or step in self._settings.milestones or self._interval_has_passed(step, flags)

    def after_step(self, progress: Progress, flags: Flags, was_applied: bool, is_last: bool) -> None:
        """After a skipped step the weights may be bad, so a periodic save waits, and no older checkpoint is removed."""
        step, self._last_step_was_applied = progress.step, was_applied
        if not flags["is_writing"]:
            next(self._stages, None)
        if is_last or step in self._protected(progress) or (self._interval_has_passed(step, flags) and was_applied):
            self.begin(progress)
        if is_last or not self._settings.background:
            self.finish()

    def begin(self, progress: Progress) -> None:
        """Finishes any earlier save, and returns once this rank has copied its part of the state to CPU memory."""
        self.finish()
        self._stages = self._save(progress.model_copy(update={"loss_scaler": self._engine.loss_scaler}))
        next(self._stages)
        self._last_step, self._last_time = progress.step, time.monotonic()

    def finish(self) -> None:
        """Waits until the save in progress is complete."""
        for _ in self._stages:
            pass

    def close(self) -> None:
        """Abandons an unfinished save, and removes its temporary files."""
        self._thread.shutdown(cancel_futures=True)
        if self._dist_ctx.is_main:
            self._manager.remove_temporary()

    def _interval_has_passed(self, step: int, flags: Flags) -> bool:
        return flags["is_time"] or self._run.timeline.has_passed(self._settings.every, self._last_step, step)

    def _protected(self, progress: Progress) -> list[int]:
        """The steps that are saved whatever the interval, and aren't pruned."""
        return [*self._run.milestones, *(step for step, _ in progress.best)]

    def _save(self, progress: Progress) -> Iterator[None]:
        """One save, as a generator that yields to training wherever it would otherwise wait for the disk."""
        writer = CheckpointWriter(self._manager, self._run.checkpoint_metadata(progress), self._job_id)
        self._writes, self._is_saving = [], True
        self._write(writer, WEIGHTS, self._engine.gather_weights())
        for name in self._engine.optimizer_state_names:
            self._write(writer, name, self._engine.gather_optimizer_state(name))
        yield

        # When every rank has written its files, rank 0 makes the checkpoint visible.
        with self._dist_ctx.sync_errors():
            by_rank = self._dist_ctx.all_gather_object([write.result() for write in self._writes])
        self._writes = []
        if self._dist_ctx.is_main:
            results = [result for of_rank in by_rank for result in of_rank]
            self._writes.append(
                self._thread.submit(self._publish, writer, results, progress, self._last_step_was_applied)
            )
        yield

        with self._dist_ctx.sync_errors():
            for write in self._writes:
                write.result()
        self._is_saving = False

    def _write(self, writer: CheckpointWriter, name: str, tensors: dict[str, Tensor]) -> None:
        self._writes.append(self._thread.submit(writer.write, name, self._dist_ctx.rank, tensors))
        if not self._settings.background:
            self._writes[-1].exception()  # waits, so that a rank holds one kind of state at a time

    def _publish(
        self, writer: CheckpointWriter, results: list[WriteResult], progress: Progress, may_prune: bool
    ) -> None:
        self._logger.flush()
        path = writer.publish(results, self._run.tokenizer, self._run.start.passthrough)
        write_status(self._folder, Status("running", writer.step))
        log.info("saved %s", path)
        if may_prune:
            self._manager.prune(writer.step, self._settings.keep, self._protected(progress), self._scorer.still_needs)
        self._scorer.saved()
