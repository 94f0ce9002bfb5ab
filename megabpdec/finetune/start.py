"""What a job starts from. A run moves on and prunes its checkpoints, so one of them is exported, once."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megabpdec.checkpoint.history import is_ours, open_checkpoint
from megabpdec.convert.sources import open_model
from megabpdec.convert.stock_model import write_stock
from megabpdec.errors import UserError
from megabpdec.parallel.world import World


@dataclass(frozen=True)
class Start:
    name: str  # as the user gave it
    folder: str  # or Hugging Face name, for `transformers`
    identity: dict[str, Any]  # for the record: its `checkpoint` and `step`, if it is ours


def is_stock(model: str) -> bool:
    path = Path(model)
    if not path.exists() and model.startswith(("/", ".", "~")):
        raise UserError(f"{model} doesn't exist. Give --model a run, a model's folder or a Hugging Face name.")
    return not path.exists() or (path / "config.json").is_file()


@contextmanager
def open_start(model: str, world: World) -> Iterator[Start]:
    with tempfile.TemporaryDirectory(prefix="megabpdec-") as scratch:
        folder, identity = model, dict.fromkeys(("checkpoint", "step"))
        with world.together():
            if not is_stock(model):
                if is_ours(Path(model)):
                    checkpoint = open_checkpoint(Path(model), None, world)  # the ranks agree on which
                    identity |= {"checkpoint": str(checkpoint.path.resolve()), "step": checkpoint.record.progress.step}
                folder = str(Path(scratch, "model"))
                write_stock(open_model(identity["checkpoint"] or model), Path(folder), torch.float32)
        yield Start(model, folder, identity)
