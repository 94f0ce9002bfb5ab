"""The pretraining job, from a config to its last checkpoint."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from megabpdec.checkpoint.history import History
from megabpdec.config import Config
from megabpdec.parallel.world import SharedError, World
from megabpdec.training.agreement import check_ranks_agree
from megabpdec.training.checks import checked_run
from megabpdec.training.exhaustion import check_it_can_fit, explain_exhaustion
from megabpdec.training.folder import claim_folder, holds_a_run
from megabpdec.training.hardware import Kernel, choose_kernel, choose_precision
from megabpdec.training.journal import Journal, open_journal
from megabpdec.training.pending import PendingStep
from megabpdec.training.run import Run
from megabpdec.training.saving import Saver
from megabpdec.training.status import Status, write_status
from megabpdec.training.stopping import REASONS, Requests, reason_in
from megabpdec.training.tiles import with_tiles_of_run
from megabpdec.training.trackers import check_trackers
from megabpdec.training.trainer import Trainer
from megabpdec.training.watchdog import Watchdog

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20  # more than fp16 needs to halve its way down to a loss scale that fits
SLOW_STEP_SECONDS = 2  # from here on, running ahead gains nothing, and would hold up the answer to a signal


def train(config: Config, world: World, requests: Requests, watchdog: Watchdog) -> Status:
    folder = Path(config.run.dir).expanduser().resolve()
    config = config.updated("run", dir=str(folder))
    with explain_exhaustion(config, world), ExitStack() as held:
        # An existing run is locked before it is read. A new one leaves nothing behind if it is refused.
        if existed := world.exchange(holds_a_run(folder))[0]:
            held.enter_context(claim_folder(folder, world))
        run, precision, kernel = _check_everything(config, world)
        config = run.config  # with the settings that a resumed run keeps
        held.enter_context(explain_exhaustion(config, world))
        if not existed:
            held.enter_context(claim_folder(folder, world, is_new=True))
        done, last = run.start.progress.step, min(config.train.steps, config.run.stop_step or config.train.steps)
        if done >= last:
            log.info("%s is already at step %d, so there is nothing to do.", folder, done)
            return _end(config, world, done, "stop_step")
        if reason := reason_in(_share(world, requests.noticed())()):
            return _end(config, world, done, reason)
        with world.together():
            if world.is_main:
                write_status(folder, Status("running", done))

        kernel = with_tiles_of_run(kernel, run, precision, world)
        with explain_exhaustion(config, world, building=run.architecture):
            trainer = Trainer(run, world, precision, kernel)
        watchdog.follow(trainer.engine)
        if reason := reason_in(_share(world, requests.noticed())()):  # the first step can be long, too
            return _end(config, world, done, reason)
        with world.together():
            journal = held.enter_context(open_journal(run.config, done, last, world.is_main))
            if world.is_main:
                History(folder).go_back_to(done)
        trainer.announce()
        if done == 0 and run.held_out and config.train.validate_every:
            with watchdog.patiently():
                journal.record_start(trainer.validate())
        return _end(config, world, *take_steps(trainer, range(done + 1, last + 1), journal, requests, watchdog))


def take_steps(
    trainer: Trainer, steps: range, journal: Journal, requests: Requests, watchdog: Watchdog
) -> tuple[int, str]:
    """Returns the last step, which is saved, and the reason for stopping there.

    A GPU is given each step before the one before it is read, and the ranks' flags are read a step late too.
    The host catches up only to validate, save or stop, which need weights whose step has a known outcome.
    """
    config, world = trainer.run.config, trainer.engine.layout.world
    recorder = Recorder(trainer, journal, watchdog)
    with closing(Saver(trainer.run, trainer.engine, journal)) as saver, closing(trainer.launch(steps)) as launches:

        def share_flags() -> Callable[[], dict[str, bool]]:
            is_slow = recorder.seconds > SLOW_STEP_SECONDS
            return _share(world, requests.noticed(config.run.stop_minutes) | saver.noticed() | {"is_slow": is_slow})

        unread: tuple[PendingStep, Callable[[], dict[str, bool]]] | None = None
        news = {"is_slow": True}  # the first step compiles
        for pending in launches:
            step = pending.step
            if unread:
                recorder.record(unread[0])
                news, unread = unread[1](), None
            is_routine = not (news["is_slow"] or reason_in(news) or saver.is_due(step, news) or recorder.skips_in_a_row)
            if runs_ahead(world) and is_routine and step != steps[-1] and not _validates(config, step):
                unread = pending, share_flags()
                continue

            recorder.record(pending)
            news = share_flags()()
            reason, skips = reason_in(news), recorder.skips_in_a_row
            with watchdog.patiently():
                if skips >= MOST_SKIPS_IN_A_ROW:
                    saver.finish()
                    raise SharedError(
                        f"The gradient has not been finite for {skips} steps, so the run stops without "
                        "saving. Lower optimizer.lr, or pass over that data with data.skip, and resume."
                    )
                saver.after_step(recorder.progress, news, not skips, is_last=bool(reason) or step == steps[-1])
            if reason:
                return step, reason
    return steps[-1], "stop_step"


def runs_ahead(world: World) -> bool:
    """A CPU has finished a step by the time that the host has issued it."""
    return world.device.type == "cuda"


class Recorder:
    """Counts each finished step into the run's progress, validates if that is due, and logs the metrics."""

    def __init__(self, trainer: Trainer, journal: Journal, watchdog: Watchdog) -> None:
        self._trainer, self._journal, self._watchdog = trainer, journal, watchdog
        self.progress = trainer.run.start.progress.model_copy()
        self.skips_in_a_row, self.seconds = 0, 0.0

    def record(self, pending: PendingStep) -> None:
        metrics, progress = pending.read(), self.progress
        self._watchdog.step_taken()
        was_applied = math.isfinite(metrics["grad_norm"])
        self.skips_in_a_row, self.seconds = 0 if was_applied else self.skips_in_a_row + 1, pending.seconds
        progress.step = pending.step
        progress.tokens += int(metrics["tokens"])
        progress.updates += was_applied
        progress.handover_steps += self._trainer.run.config.hands_over_at(pending.step)
        if _validates(self._trainer.run.config, pending.step):
            with self._watchdog.patiently():
                metrics |= self._trainer.validate()
        self._journal.record(metrics | {"tokens": progress.tokens})
        if not was_applied:
            log.warning("Step %d changed nothing, because its loss or gradient was not finite.", pending.step)


def _validates(config: Config, step: int) -> bool:
    every = config.train.validate_every
    return bool(every) and (step % every == 0 or step == config.train.steps)


def _check_everything(config: Config, world: World) -> tuple[Run, str, Kernel]:
    with world.together():
        check_trackers(config)
        run = checked_run(config, world, world.nodes)
        config = run.config
        check_it_can_fit(config, run.architecture, world)
        precision, head_size = choose_precision(config.train.precision, world.device), run.architecture.head_size
        kernel = choose_kernel(config.model.kernels, world.device, head_size, precision, config.model.dropout)
        check_ranks_agree(run, precision, kernel.name, world)
    return run, precision, kernel


def _share(world: World, flags: dict[str, bool]) -> Callable[[], dict[str, bool]]:
    """Returns at once, with a function that waits to hear which flags any rank has raised."""
    wait = world.start_adding_up(dict(flags))
    return lambda: {name: count > 0 for name, count in wait().items()}


def _end(config: Config, world: World, step: int, reason: str) -> Status:
    status = Status("finished", step) if step >= config.train.steps else Status("stopped", step, reason)
    with world.together():
        if world.is_main:
            write_status(Path(config.run.dir), status)
    if status.reason:
        log.info("Stopped at step %d, %s.", step, REASONS[reason])
    return status
