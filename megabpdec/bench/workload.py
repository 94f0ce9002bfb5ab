"""What every suite starts from: the user's settings, and text to run them on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from megabpdec.bench.synthetic import make_data, make_tokenizer
from megabpdec.config import Config, load_config
from megabpdec.data.indexed_dataset import dataset_file
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.engine.hardware import Kernel, choose_compilation, choose_kernel, choose_precision
from megabpdec.errors import UserError
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.training.attention_tiles import with_fastest_tiles
from megabpdec.training.dataloader import ALIGNMENT
from megabpdec.training.setup import Run, prepare
from megabpdec.training.trainer import Trainer

ALIGNED = Capacity(multiple=ALIGNMENT)


@dataclass(frozen=True)
class Workload:
    preset: str
    overrides: list[str]
    folder: Path  # for scratch files
    dist_ctx: DistContext
    turns: int = 5
    warm_ups: int = 2  # compilers see a second shape, and optimizers make their state
    sides: tuple[str, ...] = ("ours",)
    peer_batch: int | None = None

    @cached_property
    def config(self) -> Config:
        return self._config_with()

    @property
    def device(self) -> torch.device:
        return self.dist_ctx.device

    @property
    def precision(self) -> str:
        return choose_precision(self.config.train.precision, self.device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def run(self, *changes: str) -> Run:
        config = self._config_with(*changes)
        if not config.data.train:
            is_ragged = config.data.format == "doc-sentences"
            prefix = self.folder / f"text-{config.data.seq_len}-{config.data.format}"
            if not dataset_file(prefix, ".idx").exists():
                make_data(prefix, self._tokenizer, config.data.seq_len, is_ragged)
            config = config.updated("data", train=[str(prefix)])
        return prepare(config, self.dist_ctx)

    def kernel(self, run: Run) -> Kernel:
        model = run.config.model
        kernel = choose_kernel(model.kernels, self.device, run.architecture.head_size, self.precision, model.dropout)
        return with_fastest_tiles(kernel, run, self.precision, self.device)

    def compiles(self, run: Run) -> bool:
        return choose_compilation(run.config, self.device, self.kernel(run)).is_on

    def trainer(self, run: Run) -> Trainer:
        return Trainer(run, self.dist_ctx, self.precision, self.kernel(run))

    def _config_with(self, *changes: str) -> Config:
        """The most rows that fit for us would not fit for a peer, so a GPU's default isn't `auto` here."""
        config = load_config(self.preset, [*self.overrides, *changes])
        return config.updated("train", micro_batch=config.train.micro_batch_on(gpu=False))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        name = self.config.data.tokenizer
        return load_tokenizer(name) if name else make_tokenizer(self.folder / "tokenizer")


def micro_batch(run: Run, index: int = 0) -> range:
    """The samples of one micro-batch."""
    train = run.config.train
    if not isinstance(train.micro_batch, int):
        raise UserError("Every side of a benchmark takes the same micro-batch. Set train.micro_batch to a number.")
    rows = min(train.micro_batch, train.global_batch)
    return range(index * rows, (index + 1) * rows)


def batch_of(run: Run, samples: range, capacity: Capacity = ALIGNED) -> Batch:
    return run.objective(run.corpus.rows(np.array(samples)), capacity)
