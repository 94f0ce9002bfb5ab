"""Losses on held-out rows: the same rows and masks every time, on any layout.

Setting a run up on these ranks: its engine, filled with its starting state.

The pretraining job, from a config to its last checkpoint.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.data.blend import BlendedDataset
from megabpdec.distributed.context import DistContext, SharedError
from megabpdec.distributed.parallel_dims import build_mesh
from megabpdec.distributed.watchdog import Watchdog
from megabpdec.engine.engine import Engine
from megabpdec.engine.hardware import Kernel, choose_compilation, choose_kernel, choose_precision, peak_of, traced
from megabpdec.engine.out_of_memory import check_it_can_fit, choose_micro_batch, explain_exhaustion
from megabpdec.model.flops import training_flops
from megabpdec.model.init import in_decoder, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Batch, LossTerms
from megabpdec.objectives.builder import Objective
from megabpdec.optim.build import set_updates
from megabpdec.optim.lr_scheduler import learning_rate
from megabpdec.training.attention_tiles import with_tiles_of_run
from megabpdec.training.checkpointing import Saver
from megabpdec.training.dataloader import ALIGNMENT, MicroBatchSampler, prefetched
from megabpdec.training.metrics import MetricsLogger, PendingStep, check_trackers, open_journal
from megabpdec.training.preflight import check_ranks_agree, checked_run, claim_folder, holds_a_run
from megabpdec.training.run_dir import Status, write_status
from megabpdec.training.setup import Run
from megabpdec.training.signals import REASONS, StopSignals, reason_in
from megabpdec.utils.resources import keep_freed_memory
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)


def validate(
    engine: Engine, sampler: MicroBatchSampler, corpus: BlendedDataset, objective: Objective, most_rows: int
) -> dict[str, float]:
    terms, totals, exported, by_source = objective.terms, Counter[str](), Counter[str](), {}
    names = [f"{loss}/{name}" for loss in ("loss", "encoder_loss") for name in terms.names]
    names += ["mask_loss", "mask_accuracy", "pair_accuracy"]
    for name, share, source in corpus.entries():
        rows = min(source.size, max(1, round(share * most_rows)))
        sums = engine.evaluate(sampler.batches(range(rows), source, objective), names)
        by_source[f"valid_loss/{name}"] = _over_objectives("loss", sums, terms)
        totals.update(sums)
        if objective.hides_keys:
            sums = engine.evaluate(sampler.batches(range(rows), source, objective, as_exported=True), names)
        exported.update(sums)

    means = {f"valid_{loss}": _over_objectives(loss, dict(totals), terms) for loss in ("loss", "encoder_loss")}
    means |= {f"valid_{name}": _mean(totals[name], totals["masks"]) for name in ("mask_loss", "mask_accuracy")}
    means["valid_export_loss"] = _over_objectives("encoder_loss", dict(exported), terms)
    if len(terms.names) > 1:
        means |= {f"valid_loss_{n}": _mean(totals[f"loss/{n}"], totals[f"targets/{n}"]) for n in terms.names}
    if terms.pair:
        means["valid_pair_accuracy"] = _mean(totals["pair_accuracy"], totals[f"targets/{terms.pair}"])
    return means | by_source if len(by_source) > 1 else means


def _over_objectives(loss: str, sums: dict[str, float], terms: LossTerms) -> float:
    factors = terms.factors(sums)
    return sum(factors[name] * sums[f"{loss}/{name}"] for name in terms.objectives) if sums["targets"] else math.nan


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


class StepData(NamedTuple):
    batches: list[Batch]
    flops_per_token: float
    counts: Callable[[], dict[str, float]]  # waits for those of all ranks


def _handover(config: Config) -> str:
    last, early = config.handover_steps, config.early_handover_steps
    parts = [f"steps {last[0]:,} to {last[-1]:,}"] if last else []
    parts += [f"one step in every {early.step} from step {early.start:,}"] if early else []
    return f"{' and '.join(parts)}, with no key hidden and no decoder" if parts else "none"


class Trainer:
    def __init__(self, run: Run, dist_ctx: DistContext, precision: str, kernel: Kernel) -> None:
        config, start = run.config, run.start
        self.run, self._precision, self._kernel = run, precision, kernel
        with dist_ctx.sync_errors():
            self._compilation = choose_compilation(config, dist_ctx.device, kernel)
            sized = config.updated("model", kernels="torch") if kernel.attend is torch_attention else config
            self._micro_batch = choose_micro_batch(sized, run.architecture, dist_ctx, precision)
        parallel_dims = build_mesh(dist_ctx, config.parallel)
        self.sampler = MicroBatchSampler.evenly(
            config.train.global_batch,
            parallel_dims.data.index,
            parallel_dims.data.size,
            most=self._micro_batch.rows,
            multiple=ALIGNMENT * parallel_dims.tensor.size,
            # Pipelines and compiled code need them, and they suit a GPU's allocator. A CPU would only compute filler.
            fixed_shapes=parallel_dims.pipeline.size > 1 or self._compilation.is_on or dist_ctx.device.type == "cuda",
        )
        model = Model(run.architecture, kernel.attend, config.model.dropout, config.run.seed, config.train.recompute)
        self.engine = Engine(
            model, config, parallel_dims, DTYPES[precision], self.sampler.count(config.train.global_batch)
        )
        with dist_ctx.sync_errors():
            self.engine.load(start.weights)
            for moment, read in start.moments.items():
                self.engine.load(read, moment)
        if start.checkpoint:
            start.checkpoint.release()
        set_updates(self.engine.zero.optimizer, start.progress.updates)
        self.engine.zero.loss_scaler = start.progress.loss_scaler
        if self._compilation.is_on:
            model.apply_compile()
        if (
            dist_ctx.device.type == "cpu" and dist_ctx.world_size == 1
        ):  # ranks that share a machine need each other's freed memory
            keep_freed_memory()
        self.peak = peak_of(dist_ctx.device, DTYPES[precision])

    def launch(self, steps: range) -> Generator[PendingStep, None, None]:
        """Starts the next step each time it is advanced."""
        config, loader = self.run.config, self._counted(steps)
        first, last = config.train.profile or (0, 0)
        trace = Path(
            config.run.dir, "profile", f"steps-{first}-{last}.rank-{self.engine.parallel_dims.dist_ctx.rank}.json"
        )
        with ExitStack() as tracing:
            for step in steps:
                if max(first, steps.start) == step <= last:
                    tracing.enter_context(traced(trace))
                pending = self._launch_step(step, loader)
                if step == min(last, steps[-1]):
                    tracing.close()
                yield pending

    def steps(self, steps: range) -> Iterator[dict[str, float]]:
        """Takes the next step each time it is advanced, and waits for its metrics."""
        return (pending.read() for pending in self.launch(steps))

    def _launch_step(self, step: int, loader: Iterator[StepData]) -> PendingStep:
        dist_ctx, lr = self.engine.parallel_dims.dist_ctx, learning_rate(self.run.config, step)
        pending, began = PendingStep(step, dist_ctx.device, self.peak.flops, dist_ctx.world_size), time.perf_counter()
        data = next(loader)
        waited = time.perf_counter() - began
        metrics = self.engine.train(data.batches, lr, data.counts())
        pending.launched(metrics | {"lr": lr}, data.flops_per_token, waited)
        return pending

    def _counted(self, steps: range) -> Iterator[StepData]:
        """A step's targets are added up over the ranks during the step before, so that none waits for that."""
        loader = prefetched(self._prepared, steps)
        counted = (StepData(batches, flops, self.engine.start_counting(batches)) for batches, flops in loader)
        return (current for current, _ in pairwise(chain(counted, [None])) if current)

    def _prepared(self, step: int) -> tuple[list[Batch], float]:
        """This rank's batches, and their FLOPs for each token, which stand for the other ranks' too."""
        batches = self.batches(step)
        flops = sum(training_flops(self.run.architecture, batch) for batch in batches)
        if (device := self.engine.parallel_dims.dist_ctx.device).type == "cuda":
            with torch.cuda.device(device):  # this is the loader's thread, which would otherwise open GPU 0
                batches = [batch.pinned() for batch in batches]
        return batches, flops / max(1, sum(batch.counts["tokens"] for batch in batches))

    def batches(self, step: int) -> list[Batch]:
        return self.sampler.batches(self.run.samples(step), self.run.corpus, self.run.objective, step)

    def validate(self) -> dict[str, float]:
        run = self.run
        if run.held_out is None:
            return {}
        return validate(self.engine, self.sampler, run.held_out, run.held_out_objective, run.config.train.validate_rows)

    def announce(self) -> None:
        for name, fact in [*self._what(), *self._how()]:
            log.info("%-10s  %s", name, fact)

    def _what(self) -> Iterator[tuple[str, str]]:
        run, train = self.run, self.run.config.train
        yield "run", f"{run.config.run.dir}, from {run.start.description}"
        sizes = {name: shape.numel() for name, shape in shapes(run.architecture).items()}
        decoder = sum(size for name, size in sizes.items() if in_decoder(name))
        encoder = sum(sizes.values()) - decoder
        yield "model", f"{run.architecture.family}, {encoder:,} parameters + {decoder:,} in the decoder"
        yield "objective", " + ".join(run.objective.terms.names)
        if run.config.needs_handover:
            yield "hand-over", _handover(run.config)
        for name, share, source in run.corpus.entries():
            epochs = share * train.steps * train.global_batch / source.size
            yield "data", f"{name}: {source.size:,} rows, {share:.1%} of samples, {epochs:.3g} epochs"
        if run.held_out and train.validate_every:
            yield "validation", f"{min(run.held_out.size, train.validate_rows):,} rows"
        else:
            yield "validation", "none" if run.held_out else "none: set data.valid or data.split"

    def _how(self) -> Iterator[tuple[str, str]]:
        config, parallel_dims, kernel = self.run.config, self.engine.parallel_dims, self._kernel
        device, micro_batches = parallel_dims.dist_ctx.device, self.sampler.count(config.train.global_batch)
        on_gpu = device.type == "cuda"
        yield "device", torch.cuda.get_device_name(device) if on_gpu else f"CPU, threads: {torch.get_num_threads()}"
        grid = f"{parallel_dims.data.size} data x {parallel_dims.tensor.size} tensor"
        grid += f" x {parallel_dims.pipeline.size} pipeline"
        yield "layout", f"{grid}, ZeRO {config.parallel.zero}, {micro_batches} x {self.sampler.micro_batch} rows a rank"
        if self._micro_batch.reason:
            yield "memory", self._micro_batch.reason
        if parallel_dims.pipeline.size > 1:
            yield "stages", " | ".join(f"{layers[0]} to {layers[-1]}" for layers in self.engine.stages)
        yield "attention", kernel.name + ("" if kernel.error is None else f", {kernel.error:.0e} from the reference")
        if kernel.tiles:
            yield "tiles", kernel.tiles
        yield "fusion", self._compilation.name
        yield "precision", self._precision
        yield "optimizer", self.engine.zero.optimizer_name + ", offloaded to the CPU" * config.parallel.offload
        yield "peak", f"{self.peak.flops / 1e12:.3g} TFLOP/s a rank ({self.peak.source}), of which `mfu` is a share"


MOST_SKIPS_IN_A_ROW = 20  # more than fp16 needs to halve its way down to a loss scale that fits
SLOW_STEP_SECONDS = 2  # from here on, running ahead gains nothing, and would hold up the answer to a signal


def train(config: Config, dist_ctx: DistContext, requests: StopSignals, watchdog: Watchdog) -> Status:
    folder = Path(config.run.dir).expanduser().resolve()
    config = config.updated("run", dir=str(folder))
    with explain_exhaustion(config, dist_ctx), ExitStack() as held:
        # An existing run is locked before it is read. A new one leaves nothing behind if it is refused.
        if existed := dist_ctx.all_gather_object(holds_a_run(folder))[0]:
            held.enter_context(claim_folder(folder, dist_ctx))
        run, precision, kernel = _check_everything(config, dist_ctx)
        config = run.config  # with the settings that a resumed run keeps
        held.enter_context(explain_exhaustion(config, dist_ctx))
        if not existed:
            held.enter_context(claim_folder(folder, dist_ctx, is_new=True))
        done, last = run.start.progress.step, min(config.train.steps, config.run.stop_step or config.train.steps)
        if done >= last:
            log.info("%s is already at step %d, so there is nothing to do.", folder, done)
            return _end(config, dist_ctx, done, "stop_step")
        if reason := reason_in(_share(dist_ctx, requests.poll())()):
            return _end(config, dist_ctx, done, reason)
        with dist_ctx.sync_errors():
            if dist_ctx.is_main:
                write_status(folder, Status("running", done))

        kernel = with_tiles_of_run(kernel, run, precision, dist_ctx)
        with explain_exhaustion(config, dist_ctx, building=run.architecture):
            trainer = Trainer(run, dist_ctx, precision, kernel)
        watchdog.follow(trainer.engine.before_each_micro_batch)
        if reason := reason_in(_share(dist_ctx, requests.poll())()):  # the first step can be long, too
            return _end(config, dist_ctx, done, reason)
        with dist_ctx.sync_errors():
            journal = held.enter_context(open_journal(run.config, done, last, dist_ctx.is_main))
            if dist_ctx.is_main:
                CheckpointManager(folder).go_back_to(done)
        trainer.announce()
        if done == 0 and run.held_out and config.train.validate_every:
            with watchdog.patiently():
                journal.record_start(trainer.validate())
        return _end(config, dist_ctx, *take_steps(trainer, range(done + 1, last + 1), journal, requests, watchdog))


def take_steps(
    trainer: Trainer, steps: range, journal: MetricsLogger, requests: StopSignals, watchdog: Watchdog
) -> tuple[int, str]:
    """Returns the last step, which is saved, and the reason for stopping there.

    A GPU is given each step before the one before it is read, and the ranks' flags are read a step late too.
    The host catches up only to validate, save or stop, which need weights whose step has a known outcome.
    """
    config, dist_ctx = trainer.run.config, trainer.engine.parallel_dims.dist_ctx
    recorder = Recorder(trainer, journal, watchdog)
    with closing(Saver(trainer.run, trainer.engine, journal)) as saver, closing(trainer.launch(steps)) as launches:

        def share_flags() -> Callable[[], dict[str, bool]]:
            is_slow = recorder.seconds > SLOW_STEP_SECONDS
            return _share(dist_ctx, requests.poll(config.run.stop_minutes) | saver.poll() | {"is_slow": is_slow})

        unread: tuple[PendingStep, Callable[[], dict[str, bool]]] | None = None
        news = {"is_slow": True}  # the first step compiles
        for pending in launches:
            step = pending.step
            if unread:
                recorder.record(unread[0])
                news, unread = unread[1](), None
            is_routine = not (news["is_slow"] or reason_in(news) or saver.is_due(step, news) or recorder.skips_in_a_row)
            if runs_ahead(dist_ctx) and is_routine and step != steps[-1] and not _validates(config, step):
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


def runs_ahead(dist_ctx: DistContext) -> bool:
    """A CPU has finished a step by the time that the host has issued it."""
    return dist_ctx.device.type == "cuda"


class Recorder:
    """Counts each finished step into the run's progress, validates if that is due, and logs the metrics."""

    def __init__(self, trainer: Trainer, journal: MetricsLogger, watchdog: Watchdog) -> None:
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


def _check_everything(config: Config, dist_ctx: DistContext) -> tuple[Run, str, Kernel]:
    with dist_ctx.sync_errors():
        check_trackers(config)
        run = checked_run(config, dist_ctx, dist_ctx.nodes)
        config = run.config
        check_it_can_fit(config, run.architecture, dist_ctx)
        precision, head_size = choose_precision(config.train.precision, dist_ctx.device), run.architecture.head_size
        kernel = choose_kernel(config.model.kernels, dist_ctx.device, head_size, precision, config.model.dropout)
        check_ranks_agree(run, precision, kernel.name, dist_ctx)
    return run, precision, kernel


def _share(dist_ctx: DistContext, flags: dict[str, bool]) -> Callable[[], dict[str, bool]]:
    """Returns at once, with a function that waits to hear which flags any rank has raised."""
    wait = dist_ctx.all_reduce_scalars(dict(flags))
    return lambda: {name: count > 0 for name, count in wait().items()}


def _end(config: Config, dist_ctx: DistContext, step: int, reason: str) -> Status:
    status = Status("finished", step) if step >= config.train.steps else Status("stopped", step, reason)
    with dist_ctx.sync_errors():
        if dist_ctx.is_main:
            write_status(Path(config.run.dir), status)
    if status.reason:
        log.info("Stopped at step %d, %s.", step, REASONS[reason])
    return status
