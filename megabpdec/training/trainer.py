"""The pretraining loop.

`train` is the whole job, from a config to the last checkpoint. It builds a `Trainer` for each phase.
`Trainer.train_step` is one optimizer step: gradient accumulation, gradient reduction, clipping and the update.
`Trainer.train` repeats it, validates and saves checkpoints.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, pairwise
from pathlib import Path

import torch

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import CheckpointManager, open_checkpoint
from megabpdec.config import Config
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.watchdog import Watchdog
from megabpdec.engine.hardware import AttentionKernel, device_peak_flops, free_unused_memory, profiler_trace
from megabpdec.errors import SharedError
from megabpdec.model.flops import training_flops
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import DISCRIMINATOR, Batch, LossTerms
from megabpdec.training.attention_tiles import with_tiles_of_run
from megabpdec.training.checkpointing import Saver, Scorer, ranked
from megabpdec.training.dataloader import StepData, prefetched
from megabpdec.training.metrics import MainRankLogger, Metrics, MetricsLogger, PendingStep
from megabpdec.training.out_of_memory import explain_out_of_memory
from megabpdec.training.preflight import claim_folder, holds_a_run, kernel_of, preflight, wait_until_visible
from megabpdec.training.run import Run
from megabpdec.training.run_dir import Status, set_aside_scores_after, write_phases, write_status
from megabpdec.training.setup import next_phase, set_up_rank
from megabpdec.training.signals import STOP_REASONS, Flags, StopSignals, stop_reason
from megabpdec.training.summary import describe_run

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 20  # in a row; more than fp16 needs to halve its loss scale down to one that fits
SLOW_STEP_SECONDS = 2  # with slower steps, running ahead gains nothing and delays the answer to a signal


def train(
    config: Config,
    dist_ctx: DistContext,
    signals: StopSignals,
    watchdog: Watchdog,
    plan_scorer: Callable[[Run], Scorer],
) -> Status:
    """Starts the run in `run.dir` or resumes it, and trains until it is finished or is asked to stop."""
    folder = Path(config.run.dir).expanduser().resolve()
    config = config.updated("run", dir=str(folder))
    with explain_out_of_memory(config, dist_ctx), ExitStack() as stack:
        # An existing run is locked before it is read. A new one leaves nothing behind if it is refused.
        exists = dist_ctx.all_gather_object(holds_a_run(folder))[0]
        if exists:
            stack.enter_context(claim_folder(folder, dist_ctx))
        run, precision = preflight(config, dist_ctx)
        config, done = run.config, run.start.progress.step  # with the settings that a resumed run keeps
        with dist_ctx.sync_errors():
            scorer = plan_scorer(run) if config.score.tasks and dist_ctx.is_main else Scorer()
        if not exists:
            stack.enter_context(claim_folder(folder, dist_ctx, is_new=True))

        last = min(config.train.steps, config.run.stop_step or config.train.steps)
        if done >= last:
            log.info("%s is already at step %d, so there is nothing to do.", folder, done)
            return _finish(config, dist_ctx, done, "stop_step")
        if reason := stop_reason(_any_rank(dist_ctx, signals.poll())()):
            return _finish(config, dist_ctx, done, reason)
        _write_status(folder, dist_ctx, Status("running", done))

        logger = None
        while True:  # once for each phase
            with explain_out_of_memory(run.config, dist_ctx):
                trainer = _build_trainer(run, dist_ctx, precision, watchdog)
                # Stop now if asked to, rather than wait for a long first step.
                if reason := stop_reason(_any_rank(dist_ctx, signals.poll())()):
                    return _finish(config, dist_ctx, done, reason)
                summary = [("phase", f"{run.name} begins")] if logger else list(describe_run(run))
                logger = logger or _open_logger(run, last, scorer, dist_ctx, stack)
                logger.begin_phase(run.config)
                for topic, text in [*summary, *trainer.choices.items()]:
                    if text:
                        log.info("%-10s  %s", topic, text)
                steps = range(done + 1, min(last, run.plan.steps[-1]) + 1)
                done, reason = trainer.train(steps, logger, scorer, signals, watchdog)
            if done == last or reason != "stop_step":
                status = _finish(config, dist_ctx, done, reason)
                scorer.end()
                return status

            # The next phase starts from the checkpoint, exactly as it would in a new job.
            watchdog.start_again()
            trainer.close()
            del trainer
            free_unused_memory(dist_ctx.device)
            run = next_phase(run, _checkpoint_just_saved(folder, done, dist_ctx))


def _build_trainer(run: Run, dist_ctx: DistContext, precision: str, watchdog: Watchdog) -> "Trainer":
    with dist_ctx.sync_errors():
        kernel = kernel_of(run, dist_ctx, precision)
    kernel = with_tiles_of_run(kernel, run, precision, dist_ctx)
    with explain_out_of_memory(run.config, dist_ctx, building=run.architecture):
        trainer = Trainer(run, dist_ctx, precision, kernel)
    watchdog.watch_micro_batches(trainer.engine.register_micro_batch_hook)
    return trainer


def _open_logger(run: Run, last: int, scorer: Scorer, dist_ctx: DistContext, stack: ExitStack) -> MetricsLogger:
    """Also clears the run's folder of any steps after the one that it resumes from."""
    folder, done = Path(run.config.run.dir), run.start.progress.step
    with dist_ctx.sync_errors():
        logger = MainRankLogger(run.recipe, done, last, stack) if dist_ctx.is_main else MetricsLogger()
        if dist_ctx.is_main:
            write_phases(folder, {phase.name: phase.plan.steps for phase in run.each_phase()})
            CheckpointManager(folder).go_back_to(done)
            set_aside_scores_after(folder, done)
            scorer.begin()
    return logger


def _checkpoint_just_saved(folder: Path, step: int, dist_ctx: DistContext) -> Checkpoint:
    path = CheckpointManager(folder).path(step)
    with dist_ctx.sync_errors():
        wait_until_visible(path, folder, dist_ctx)
    with dist_ctx.sync_errors():
        return open_checkpoint(path, step, dist_ctx, with_optimizer=True)


class Trainer:
    """One rank's part of one phase of a run. Every rank makes the same calls in the same order."""

    def __init__(self, run: Run, dist_ctx: DistContext, precision: str, kernel: AttentionKernel) -> None:
        self.run, self.config, self.dist_ctx = run, run.config, dist_ctx
        self.engine, self.sampler, self.choices = set_up_rank(run, dist_ctx, precision, kernel)
        self.peak = device_peak_flops(dist_ctx.device, DTYPES[precision])
        speed = f"{self.peak.flops / 1e12:.3g} TFLOP/s per rank ({self.peak.source})"
        self.choices["peak speed"] = f"{speed}. MFU, below, is training speed as a percentage of this"
        self.progress = run.start.progress.model_copy()
        self._skipped_steps, self._step_seconds = 0, 0.0

    def train_step(self, step: int, data_loader: Iterator[StepData]) -> PendingStep:
        """One training step. On a GPU this only queues the work, and `PendingStep.read` waits for the metrics."""
        pending = PendingStep(step, self.dist_ctx.device, self.peak.flops, self.dist_ctx.world_size)

        # This rank's micro-batches of the global batch.
        data = next(data_loader)
        pending.data_loaded(data.flops_per_token)

        # The loss is the mean over all ranks' targets, so they are counted before the first backward pass.
        counts = data.wait_for_counts()

        # Gradient accumulation: forward and backward on each micro-batch, in 1F1B order if there is a pipeline.
        self.engine.forward_backward(data.micro_batches, counts)

        # Reduce the gradients over the data-parallel ranks. Their reduce-scatters began during backward.
        self.engine.reduce_gradients()

        # Clip the gradients and take the optimizer step, which is skipped if their norm isn't finite.
        lr = self.run.lr(step)
        grad_norm = self.engine.optimizer_step(lr)

        losses = self.engine.all_reduce_losses(data.micro_batches[0].terms, counts)
        pending.launched(losses | {"grad_norm": grad_norm, "tokens": counts["tokens"], "lr": lr})
        return pending

    def train(
        self, steps: range, logger: MetricsLogger, scorer: Scorer, signals: StopSignals, watchdog: Watchdog
    ) -> tuple[int, str]:
        """The training loop. Returns the last step taken, which is saved, and the reason for stopping there.

        To keep a GPU busy, the host runs ahead: it queues each step before it reads the previous step's metrics and
        flags. It catches up only to validate, save or stop, which need to know whether the latest update was applied.
        """
        if steps.start == 1 and self.run.valid_data and self.config.train.validate_every:
            with watchdog.long_operation():
                logger.log_first_validation(self.validate())

        with ExitStack() as stack, ExitStack() as profiler:
            saver = stack.enter_context(closing(Saver(self.run, self.engine, logger, scorer)))
            data_loader = stack.enter_context(closing(self.data_loader(steps)))

            def exchange_flags() -> Callable[[], Flags]:
                mine = signals.poll(self.config.run.stop_minutes) | saver.poll()
                return _any_rank(self.dist_ctx, mine | {"is_slow": self._step_seconds > SLOW_STEP_SECONDS})

            first_profiled, last_profiled = self.config.train.profile or (0, 0)
            unread: tuple[PendingStep, Callable[[], Flags]] | None = None
            flags = {"is_slow": True}  # the first step compiles
            for step in steps:
                if step == max(first_profiled, steps.start) and step <= last_profiled:
                    name = f"steps-{first_profiled}-{last_profiled}.rank-{self.dist_ctx.rank}.json"
                    profiler.enter_context(profiler_trace(Path(self.config.run.dir, "profile", name)))
                pending = self.train_step(step, data_loader)
                if step == min(last_profiled, steps[-1]):
                    profiler.close()

                if unread:
                    previous, wait_for_flags = unread
                    self._finish_step(previous, logger, watchdog)
                    flags, unread = wait_for_flags(), None
                if step != steps[-1] and self._may_run_ahead(step, flags) and not saver.is_due(step, flags):
                    unread = pending, exchange_flags()
                    continue

                self._finish_step(pending, logger, watchdog)
                flags = exchange_flags()()
                reason = stop_reason(flags)
                with watchdog.long_operation():
                    self._stop_if_diverged(saver)
                    is_last = bool(reason) or step == steps[-1]
                    saver.after_step(self.progress, flags, was_applied=not self._skipped_steps, is_last=is_last)
                if reason:
                    return step, reason
        return steps[-1], "stop_step"

    def _finish_step(self, pending: PendingStep, logger: MetricsLogger, watchdog: Watchdog) -> None:
        """Waits for a step's metrics, counts it into the run's progress, validates if that is due, and logs."""
        metrics = pending.read()
        watchdog.step_taken()
        was_applied = math.isfinite(metrics["grad_norm"])
        self._skipped_steps = 0 if was_applied else self._skipped_steps + 1
        self._step_seconds = pending.seconds
        self.progress.step = pending.step
        self.progress.tokens += int(metrics["tokens"])
        self.progress.updates += was_applied
        self.progress.handover_steps += self.config.hands_over_at(pending.step)
        if self._validates_at(pending.step):
            with watchdog.long_operation():
                metrics |= self.validate()
            if was_applied:
                self.progress.best = ranked(self.progress.best, pending.step, metrics, self.config.checkpoint)
        if self.run.name:
            metrics["phase"] = self.run.index + 1
        if self.run.name or self.run.plan.batch.rampup_steps:
            metrics["batch_size"] = len(self.run.samples(pending.step))
        logger.log_step(metrics | {"tokens": self.progress.tokens})
        if not was_applied:
            log.warning("Step %d changed nothing, because its loss or gradient was not finite.", pending.step)

    def _may_run_ahead(self, step: int, flags: Flags) -> bool:
        must_wait = flags["is_slow"] or stop_reason(flags) or self._skipped_steps or self._validates_at(step)
        return runs_ahead(self.dist_ctx) and not must_wait

    def _validates_at(self, step: int) -> bool:
        every = self.config.train.validate_every
        return bool(every) and (self.run.timeline.has_passed(every, step - 1, step) or step == self.run.plan.steps[-1])

    def _stop_if_diverged(self, saver: Saver) -> None:
        if self._skipped_steps >= MAX_SKIPPED_STEPS:
            saver.finish()
            raise SharedError(
                f"The gradient has not been finite for {self._skipped_steps} steps, so the run stops without "
                f"saving. Lower {self.run.setting('optimizer.lr')}, or skip that data with data.skip, and resume."
            )

    def close(self) -> None:
        """Lets go of the model and its compiled code, so that another phase can be built."""
        self.engine.close()
        if self.engine.model.is_compiled:
            torch.compiler.reset()

    def steps(self, steps: range) -> Iterator[Metrics]:
        """For benchmarks: takes one step each time it is advanced, with no validation, logging or saving."""
        data_loader = self.data_loader(steps)
        return (self.train_step(step, data_loader).read() for step in steps)

    def data_loader(self, steps: range) -> Generator[StepData, None, None]:
        """Builds batches in a thread. The all-reduce of a step's counts starts a step early, so that none waits."""
        loaded = prefetched(self._load, steps)
        counting = (StepData(batches, flops, self.engine.all_reduce_counts(batches)) for batches, flops in loaded)
        return (current for current, _ in pairwise(chain(counting, [None])) if current)

    def _load(self, step: int) -> tuple[list[Batch], float]:
        """This rank's micro-batches, and their FLOPs per token, which are taken to hold for the other ranks too."""
        batches = self.batches(step)
        flops = sum(training_flops(self.run.architecture, batch) for batch in batches)
        if self.dist_ctx.device.type == "cuda":
            with torch.cuda.device(self.dist_ctx.device):  # the loader's thread would otherwise open GPU 0
                batches = [batch.pin_memory() for batch in batches]
        return batches, flops / max(1, sum(batch.counts["tokens"] for batch in batches))

    def batches(self, step: int) -> list[Batch]:
        return self.sampler.batches(self.run.samples(step), self.run.train_data, self.run.objective, step)

    def validate(self) -> Metrics:
        """Losses on the validation data. The samples and their masks are the same every time, on any layout.

        `valid_loss` is predicted from the decoder's output, and `valid_encoder_loss` from the encoder's, both with keys
        hidden as in training. `valid_export_loss` is the encoder's with no key hidden, as it runs after export.
        In replaced-token detection, the first two sum both networks' losses, and the third is the discriminator's.
        """
        if self.run.valid_data is None:
            return {}
        objective = self.run.valid_objective
        terms = objective.terms
        names = [f"{loss}/{term}" for loss in ("loss", "encoder_loss") for term in terms.names]
        names += ["mask_loss", "mask_accuracy", "pair_accuracy", "replaced", "flagged", "detected"]
        differs_after_export = self.config.objective.hides_keys or self.run.architecture.lm_heads[1:]
        totals, exported_totals, by_dataset = Counter[str](), Counter[str](), {}
        for name, share, dataset in self.run.valid_data.entries():
            samples = range(min(dataset.size, max(1, round(share * self.config.train.validate_rows))))
            sums = self.engine.evaluate(self.sampler.batches(samples, dataset, objective), names)
            by_dataset[f"valid_loss/{name}"] = _weighted_loss("loss", sums, terms)
            totals.update(sums)
            if differs_after_export and not self.config.objective.detects:
                sums = self.engine.evaluate(self.sampler.batches(samples, dataset, objective, as_exported=True), names)
            exported_totals.update(sums)

        metrics = {
            "valid_loss": _weighted_loss("loss", dict(totals), terms),
            "valid_encoder_loss": _weighted_loss("encoder_loss", dict(totals), terms),
            "valid_mask_loss": _mean(totals["mask_loss"], totals["masks"]),
            "valid_mask_accuracy": _mean(totals["mask_accuracy"], totals["masks"]),
            "valid_export_loss": _weighted_loss("encoder_loss", dict(exported_totals), terms),
        }
        if len(terms.names) > 1:
            for term in terms.names:
                metrics[f"valid_loss_{term}"] = _mean(totals[f"loss/{term}"], totals[f"targets/{term}"])
        if terms.pair:
            metrics["valid_pair_accuracy"] = _mean(totals["pair_accuracy"], totals[f"targets/{terms.pair}"])
        if terms.discriminator_weight:
            metrics |= {
                "valid_export_loss": metrics[f"valid_loss_{DISCRIMINATOR}"],
                "valid_replaced_share": _mean(totals["replaced"], totals["inputs"]),
                "valid_detection_precision": _mean(totals["detected"], totals["flagged"]),
                "valid_detection_recall": _mean(totals["detected"], totals["replaced"]),
            }
        return metrics | by_dataset if len(by_dataset) > 1 else metrics


def _weighted_loss(loss: str, sums: dict[str, float], terms: LossTerms) -> float:
    """Over the terms of the loss, weighted as in training. NSP and SOP are left out."""
    factors = {name: factor for name, factor in terms.factors(sums).items() if name != terms.pair}
    return sum(factor * sums[f"{loss}/{name}"] for name, factor in factors.items()) if sums["targets"] else math.nan


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


def runs_ahead(dist_ctx: DistContext) -> bool:
    """Only a GPU works asynchronously. A CPU has finished a step by the time that `train_step` returns."""
    return dist_ctx.device.type == "cuda"


def _any_rank(dist_ctx: DistContext, flags: Flags) -> Callable[[], Flags]:
    """An asynchronous all-reduce. The function that it returns waits to hear which flags are set on any rank."""
    wait = dist_ctx.all_reduce_scalars(dict(flags))
    return lambda: {name: count > 0 for name, count in wait().items()}


def _write_status(folder: Path, dist_ctx: DistContext, status: Status) -> None:
    with dist_ctx.sync_errors():
        if dist_ctx.is_main:
            write_status(folder, status)


def _finish(config: Config, dist_ctx: DistContext, step: int, reason: str) -> Status:
    status = Status("finished", step) if step >= config.train.steps else Status("stopped", step, reason)
    _write_status(Path(config.run.dir), dist_ctx, status)
    if status.reason:
        log.info("Stopped at step %d, %s.", step, STOP_REASONS[reason])
    return status
