"""Setting a run up on these ranks: its engine, filled with its starting state."""

import logging
from pathlib import Path

import torch

from megabpdec.checkpoint.format import Progress
from megabpdec.checkpoint.history import History
from megabpdec.checkpoint.save import save_checkpoint
from megabpdec.model.network import Model
from megabpdec.model.weights import in_decoder, shapes
from megabpdec.objectives.batch import Batch
from megabpdec.parallel.engine import Engine
from megabpdec.parallel.layout import arrange
from megabpdec.parallel.world import World
from megabpdec.parallel.zero import check_precision
from megabpdec.training.hardware import DTYPES, Kernel
from megabpdec.training.loader import Dealer
from megabpdec.training.run import Run
from megabpdec.training.validation import validate

log = logging.getLogger(__name__)

ALIGNMENT = 8  # rows, for tensor cores


class Trainer:
    def __init__(self, run: Run, world: World, precision: str, kernel: Kernel) -> None:
        config, start = run.config, run.start
        self.run, self._precision, self._kernel = run, precision, kernel
        with world.together():
            check_precision(DTYPES[precision])
        layout = arrange(world, config.parallel)
        self.dealer = Dealer.evenly(
            config.train.global_batch,
            layout.data.index,
            layout.data.size,
            most=config.train.micro_batch,
            multiple=ALIGNMENT * layout.tensor.size,
            # A pipeline needs them, and a GPU's allocator does better with them. A CPU would only compute filler.
            fixed_shapes=layout.pipeline.size > 1 or world.device.type == "cuda",
        )
        model = Model(run.architecture, kernel.attend, config.model.dropout, config.run.seed, config.train.recompute)
        self.engine = Engine(model, config, layout, DTYPES[precision], self.dealer.count(config.train.global_batch))
        with world.together():
            self.engine.load(start.weights)
            for moment, read in start.moments.items():
                self.engine.load(read, moment)
        self.engine.zero.set_updates(start.progress.updates)
        self.engine.zero.loss_scaler = start.progress.loss_scaler

    def batches(self, step: int) -> list[Batch]:
        return self.dealer.batches(self.run.samples(step), self.run.corpus, self.run.objective)

    def validate(self) -> dict[str, float]:
        run = self.run
        if run.held_out is None:
            return {}
        return validate(self.engine, self.dealer, run.held_out, run.held_out_objective, run.config.train.validate_rows)

    def save(self, progress: Progress) -> None:
        record = self.run.record(progress.model_copy(update={"loss_scaler": self.engine.zero.loss_scaler}))
        path = save_checkpoint(self.engine, record, self.run.tokenizer, History(Path(self.run.config.run.dir)))
        log.info("saved %s", path)

    def announce(self) -> None:
        run, config, layout = self.run, self.run.config, self.engine.layout
        sizes = {name: shape.numel() for name, shape in shapes(run.architecture).items()}
        decoder = sum(size for name, size in sizes.items() if in_decoder(name))
        device = layout.world.device
        hardware = (
            torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, threads: {torch.get_num_threads()}"
        )
        samples = config.train.steps * config.train.global_batch
        facts = [
            ("run", f"{config.run.dir}, from {run.start.description}"),
            (
                "model",
                f"{run.architecture.family}, {sum(sizes.values()) - decoder:,} parameters + {decoder:,} in the decoder",
            ),
            *(
                (
                    "data",
                    f"{name}: {source.size:,} rows, {share:.1%} of samples, {share * samples / source.size:.3g} epochs",
                )
                for name, share, source in run.corpus.entries()
            ),
            (
                "validation",
                f"{run.held_out.size:,} rows held out" if run.held_out else "none: set data.valid or data.split",
            ),
            (
                "layout",
                f"{layout.data.size} data x {layout.tensor.size} tensor x {layout.pipeline.size} pipeline, "
                f"ZeRO {config.parallel.zero}, {self.dealer.count(config.train.global_batch)} x "
                f"{self.dealer.micro_batch} rows a rank ({hardware})",
            ),
            *(("stage", f"{layers[0]} to {layers[-1]}") for layers in self.engine.stages if layout.pipeline.size > 1),
            ("attention", self._kernel.description),
            ("precision", self._precision),
            ("optimizer", self.engine.zero.optimizer_name + ", offloaded to the CPU" * config.parallel.offload),
        ]
        for name, fact in facts:
            log.info("%-10s  %s", name, fact)
