"""The pretraining job, from a config to its last checkpoint."""

import logging
import math
import time
from contextlib import ExitStack
from pathlib import Path

from megabpdec.checkpoint.history import History
from megabpdec.config import Config
from megabpdec.parallel.layout import check_layout
from megabpdec.parallel.world import SharedError, World
from megabpdec.training.agreement import check_ranks_agree
from megabpdec.training.folder import LOCK, claim_folder
from megabpdec.training.hardware import Kernel, choose_kernel, choose_precision
from megabpdec.training.journal import Journal, open_journal
from megabpdec.training.loader import prefetched
from megabpdec.training.resume import check_same_run, checkpoint_to_resume
from megabpdec.training.run import Run, prepare
from megabpdec.training.schedule import learning_rate
from megabpdec.training.trainer import Trainer

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20  # more than fp16 needs to halve its way down to a loss scale that fits


def train(config: Config, world: World) -> None:
    deadline = time.monotonic() + 60 * (config.run.stop_minutes or math.inf)
    folder = Path(config.run.dir).expanduser().resolve()
    config = config.updated("run", dir=str(folder))
    with ExitStack() as closing:
        # An existing run is locked before it is read. A new one leaves nothing behind if it is refused.
        if existed := world.exchange((folder / LOCK).exists())[0]:
            closing.enter_context(claim_folder(folder, world))
        run, precision, kernel = _check_everything(config, world)
        done, last = run.start.progress.step, min(config.train.steps, config.run.stop_step or config.train.steps)
        if done >= last:
            log.info("%s is already at step %d, so there is nothing to do.", folder, done)
            return
        if not existed:
            closing.enter_context(claim_folder(folder, world))

        trainer = Trainer(run, world, precision, kernel)
        with world.together():
            journal = closing.enter_context(open_journal(run.config, done, last, world.is_main))
            if world.is_main:
                History(folder).go_back_to(done)
        trainer.announce()
        take_steps(trainer, journal, range(done + 1, last + 1), deadline)


def _check_everything(config: Config, world: World) -> tuple[Run, str, Kernel]:
    with world.together():
        resumed = checkpoint_to_resume(config, world)
        run = prepare(config, world, resumed)
        if resumed:
            check_same_run(resumed.record, run.record(run.start.progress))
        check_layout(config.parallel, run.architecture, world.size)
        precision, head_size = choose_precision(config.train.precision, world.device), run.architecture.head_size
        kernel = choose_kernel(config.model.kernels, world.device, head_size, precision, config.model.dropout)
        check_ranks_agree(run, precision, kernel.name, world)
    if config.optimizer.warmup > config.train.steps:
        log.warning("optimizer.warmup is longer than train.steps, so the rate never reaches optimizer.lr.")
    return run, precision, kernel


def take_steps(trainer: Trainer, journal: Journal, steps: range, deadline: float) -> None:
    config, world = trainer.run.config, trainer.engine.layout.world
    progress = trainer.run.start.progress.model_copy()
    loader = prefetched(trainer.batches, steps)
    skips_in_a_row = 0
    for step in steps:
        began, lr = time.perf_counter(), learning_rate(config, step)
        result = trainer.engine.train(next(loader), lr)
        seconds = time.perf_counter() - began

        was_applied = math.isfinite(result["grad_norm"])
        skips_in_a_row = 0 if was_applied else skips_in_a_row + 1
        progress.step = step
        progress.tokens += int(result["tokens"])
        progress.updates += was_applied
        metrics = {
            "step": step,
            "loss": result["loss"],
            "grad_norm": result["grad_norm"],
            "lr": lr,
            "tokens": progress.tokens,
            "tokens_per_s": result["tokens"] / seconds,
        }
        if config.train.validate_every and (step % config.train.validate_every == 0 or step == config.train.steps):
            metrics |= trainer.validate()
        journal.record(metrics)
        if not was_applied:
            log.warning("Step %d changed nothing, because its gradient was not finite.", step)
        if skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise SharedError(
                f"The gradient has not been finite for {skips_in_a_row} steps, so the run stops without saving. "
                "Lower optimizer.lr, or pass over that data with data.skip, and resume."
            )

        is_late = deadline < math.inf and world.add_up({"late": time.monotonic() > deadline})["late"] > 0
        is_due = config.checkpoint.every and step % config.checkpoint.every == 0
        if is_late or is_due or step == steps[-1] or step in config.checkpoint.milestones:
            journal.flush()
            trainer.save(progress, prune=was_applied)  # weights that may be bad must not displace good ones
        if is_late:
            log.info("Stopped at step %d, as run.stop_minutes asks. Run the same command to go on.", step)
            return
