"""What a job starts from. A run moves on and prunes its checkpoints, so one of them is exported, once."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megabpdec.checkpoint.format import CHECKSUMS
from megabpdec.checkpoint.history import History, is_ours, open_checkpoint
from megabpdec.convert.provenance import Card, write_card
from megabpdec.convert.sources import open_model
from megabpdec.convert.stock_model import write_stock
from megabpdec.errors import UserError
from megabpdec.files import checksum
from megabpdec.parallel.world import World

MODEL_FILES = ("config.json", "tokenizer*.json", "model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Start:
    name: str  # as the user gave it
    folder: str  # or Hugging Face name, for `transformers`
    checkpoint: Path | None = None  # these three if it is ours
    step: int | None = None
    checkpoint_checksum: str | None = None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """For the record, which is published with the model."""
        return {"model": self._public_name(), "step": self.step, "model_checksum": self._checksum()}

    def _public_name(self) -> str:
        if not Path(self.name).exists():
            return self.name
        path = Path(self.name).resolve()
        run = path.parent.parent
        return (run if self.step is not None and History(run).path(self.step) == path else path).name

    def _checksum(self) -> str:
        if self.checkpoint_checksum:
            return self.checkpoint_checksum
        files = sorted(path for pattern in MODEL_FILES for path in Path(self.folder).glob(pattern))
        return hashlib.sha256(" ".join([*map(checksum, files)] or [self.name]).encode()).hexdigest()


def checkpoint_checksum(checkpoint: Path) -> str:
    return checksum(checkpoint / CHECKSUMS)


def is_stock(model: str) -> bool:
    path = Path(model)
    if not path.exists() and model.startswith(("/", ".", "~")):
        raise UserError(f"{model} doesn't exist. Give --model a run, a model's folder or a Hugging Face name.")
    return not path.exists() or (path / "config.json").is_file()


@contextmanager
def open_start(model: str, world: World) -> Iterator[Start]:
    with tempfile.TemporaryDirectory(prefix="megabpdec-") as scratch:
        with world.together():
            start = Start(model, model) if is_stock(model) else _exported(model, Path(scratch, "model"), world)
        yield start


def _exported(model: str, folder: Path, world: World) -> Start:
    """Once this returns, the checkpoint is no longer held, and its run may prune it."""
    start = Start(model, str(folder))
    if is_ours(Path(model)):
        checkpoint = open_checkpoint(Path(model), None, world)  # the ranks agree on which
        path, step = checkpoint.path.resolve(), checkpoint.record.progress.step
        start = replace(start, checkpoint=path, step=step, checkpoint_checksum=checkpoint_checksum(path))
    source = open_model(str(start.checkpoint or model))
    write_stock(source, folder, torch.float32)
    write_card(folder, Card({}, ""), source.provenance)
    return start
