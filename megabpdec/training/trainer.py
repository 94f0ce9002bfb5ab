"""Setting a run up on these ranks: its engine, filled with its starting state."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.config import Config
from megabpdec.model.cost import training_flops
from megabpdec.model.network import Model
from megabpdec.model.precision import DTYPES
from megabpdec.model.weights import in_decoder, shapes
from megabpdec.objectives.batch import Batch
from megabpdec.parallel.engine import Engine
from megabpdec.parallel.layout import arrange
from megabpdec.parallel.optimizer import set_updates
from megabpdec.parallel.world import World
from megabpdec.training.allocator import keep_freed_memory
from megabpdec.training.hardware import Kernel, choose_compilation
from megabpdec.training.loader import ALIGNMENT, Dealer, prefetched
from megabpdec.training.micro_batch import choose_micro_batch
from megabpdec.training.pending import PendingStep
from megabpdec.training.run import Run
from megabpdec.training.schedule import learning_rate
from megabpdec.training.speed import peak_of, traced
from megabpdec.training.validation import validate
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)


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
    def __init__(self, run: Run, world: World, precision: str, kernel: Kernel) -> None:
        config, start = run.config, run.start
        self.run, self._precision, self._kernel = run, precision, kernel
        with world.together():
            self._compilation = choose_compilation(config, world.device, kernel)
            sized = config.updated("model", kernels="torch") if kernel.attend is torch_attention else config
            self._micro_batch = choose_micro_batch(sized, run.architecture, world, precision)
        layout = arrange(world, config.parallel)
        self.dealer = Dealer.evenly(
            config.train.global_batch,
            layout.data.index,
            layout.data.size,
            most=self._micro_batch.rows,
            multiple=ALIGNMENT * layout.tensor.size,
            # Pipelines and compiled code need them, and they suit a GPU's allocator. A CPU would only compute filler.
            fixed_shapes=layout.pipeline.size > 1 or self._compilation.is_on or world.device.type == "cuda",
        )
        model = Model(run.architecture, kernel.attend, config.model.dropout, config.run.seed, config.train.recompute)
        self.engine = Engine(model, config, layout, DTYPES[precision], self.dealer.count(config.train.global_batch))
        with world.together():
            self.engine.load(start.weights)
            for moment, read in start.moments.items():
                self.engine.load(read, moment)
        if start.checkpoint:
            start.checkpoint.release()
        set_updates(self.engine.zero.optimizer, start.progress.updates)
        self.engine.zero.loss_scaler = start.progress.loss_scaler
        if self._compilation.is_on:
            model.fuse()
        if world.device.type == "cpu" and world.size == 1:  # ranks that share a machine need each other's freed memory
            keep_freed_memory()
        self.peak = peak_of(world.device, DTYPES[precision])

    def launch(self, steps: range) -> Generator[PendingStep, None, None]:
        """Starts the next step each time it is advanced."""
        config, loader = self.run.config, self._counted(steps)
        first, last = config.train.profile or (0, 0)
        trace = Path(config.run.dir, "profile", f"steps-{first}-{last}.rank-{self.engine.layout.world.rank}.json")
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
        world, lr = self.engine.layout.world, learning_rate(self.run.config, step)
        pending, began = PendingStep(step, world.device, self.peak.flops, world.size), time.perf_counter()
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
        if (device := self.engine.layout.world.device).type == "cuda":
            with torch.cuda.device(device):  # this is the loader's thread, which would otherwise open GPU 0
                batches = [batch.pinned() for batch in batches]
        return batches, flops / max(1, sum(batch.counts["tokens"] for batch in batches))

    def batches(self, step: int) -> list[Batch]:
        return self.dealer.batches(self.run.samples(step), self.run.corpus, self.run.objective, step)

    def validate(self) -> dict[str, float]:
        run = self.run
        if run.held_out is None:
            return {}
        return validate(self.engine, self.dealer, run.held_out, run.held_out_objective, run.config.train.validate_rows)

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
        config, layout, kernel = self.run.config, self.engine.layout, self._kernel
        device, micro_batches = layout.world.device, self.dealer.count(config.train.global_batch)
        on_gpu = device.type == "cuda"
        yield "device", torch.cuda.get_device_name(device) if on_gpu else f"CPU, threads: {torch.get_num_threads()}"
        grid = f"{layout.data.size} data x {layout.tensor.size} tensor x {layout.pipeline.size} pipeline"
        yield "layout", f"{grid}, ZeRO {config.parallel.zero}, {micro_batches} x {self.dealer.micro_batch} rows a rank"
        if self._micro_batch.reason:
            yield "memory", self._micro_batch.reason
        if layout.pipeline.size > 1:
            yield "stages", " | ".join(f"{layers[0]} to {layers[-1]}" for layers in self.engine.stages)
        yield "attention", kernel.name + ("" if kernel.error is None else f", {kernel.error:.0e} from the reference")
        if kernel.tiles:
            yield "tiles", kernel.tiles
        yield "fusion", self._compilation.name
        yield "precision", self._precision
        yield "optimizer", self.engine.zero.optimizer_name + ", offloaded to the CPU" * config.parallel.offload
        yield "peak", f"{self.peak.flops / 1e12:.3g} TFLOP/s a rank ({self.peak.source}), of which `mfu` is a share"
