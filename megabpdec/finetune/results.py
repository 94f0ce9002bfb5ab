"""A job's output folders, which one job at a time may claim, and which never replace anything.

The scores of a job's trials, and the record of them that stands beside its model.
"""

import glob
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from megabpdec.convert.pretrained import Card
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.settings import Settings
from megabpdec.finetune.tasks.base import Scores
from megabpdec.utils.files import VersionedJson, atomic, checksum, require_vacant, take_lock


class Outputs(NamedTuple):
    model: Path
    predictions: Path


def predictions_beside(output: Path) -> Path:
    """Outside the model's folder, so that uploading it publishes nothing of the user's data."""
    output = output if output.name not in ("", "..") else output.resolve()
    return output.with_name(f"{output.name}.predictions")


@contextmanager
def claim(dist_ctx: DistContext, *folders: Path | None, may_exist: bool = False) -> Iterator[None]:
    """A folder that is taken or can't be written is refused now, rather than after hours of training."""
    with ExitStack() as held:
        with dist_ctx.sync_errors():
            for folder in filter(None, folders if dist_ctx.is_main else ()):
                held.enter_context(_locked(folder))
                if not may_exist:
                    require_vacant(folder)
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    final = folder.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    path = final.parent / f".{final.name}.lock"
    with take_lock(path, f"Another job is writing {folder}. Choose another --output."):
        try:
            for left in final.parent.glob(f".{glob.escape(final.name)}.{'[0-9a-f]' * 8}.partial"):
                shutil.rmtree(left)  # a killed job's draft
            yield
        finally:
            path.unlink(missing_ok=True)  # two jobs may then lock different files, but only one gets the lease


@contextmanager
def drafted(output: Path, dist_ctx: DistContext) -> Iterator[Path | None]:
    """The main rank gets a folder to fill, and the others wait for it."""
    with dist_ctx.sync_errors():
        if not dist_ctx.is_main:
            yield None
            return
        final = output.resolve()
        is_taken = final.exists() and (not final.is_dir() or any(final.iterdir()))
        spare = final.with_name(f"{final.name}.{uuid.uuid4().hex[:8]}")
        with atomic(spare if is_taken else final) as draft:
            yield draft
        if is_taken:
            raise UserError(
                f"Something else has written to {output} since this job began, so its result is in {spare}."
            )


RECORD = "finetune.json"
LENGTH_IN_VERSION_1 = 512  # its default for a table, whatever the model was trained at


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """It knew its model and data by their paths, and took a warm-up of 1.0 for one step."""
    if not isinstance(record.get("settings"), dict):
        return record
    settings = dict(record["settings"])
    if not 0 < (warmup := settings.get("optimizer.warmup", 0.1)) < 1:
        settings["optimizer.warmup"] = int(warmup)
    return record | {
        "model_path": record.get("model"),
        "seq_len": (seq_len := settings.get("data.seq_len") or LENGTH_IN_VERSION_1),
        "most_trained": seq_len,  # its tokenizer's limit may be only the number of positions
        "settings": settings,
    }


FORMAT = VersionedJson("finetune", 2, (_from_version_1,))


@dataclass(frozen=True)
class Trial:
    lr: float
    seed: int
    score: float  # the one number that ranks it
    scores: Scores


@dataclass(frozen=True)
class Result:
    """Its scores are over the seeds at the best rate."""

    task: str
    model: str
    trials: Sequence[Trial]

    def at(self, lr: float) -> list[Trial]:
        return [trial for trial in self.trials if trial.lr == lr]

    @property
    def lr(self) -> float:
        return max((trial.lr for trial in self.trials), key=lambda lr: fmean(trial.score for trial in self.at(lr)))

    @property
    def kept(self) -> Trial:
        return max(self.at(self.lr), key=lambda trial: trial.score)

    @property
    def score(self) -> float:
        return fmean(trial.score for trial in self.at(self.lr))

    @property
    def scores(self) -> Scores:
        return {name: fmean(trial.scores[name] for trial in self.at(self.lr)) for name in self.kept.scores}

    @property
    def spread(self) -> Scores:
        """Sample standard deviations. One seed has none."""
        trials = self.at(self.lr)
        return {name: stdev(trial.scores[name] for trial in trials) for name in self.kept.scores if len(trials) > 1}

    def facts(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "model": self.model,
            **self.scores,
            "spread": self.spread,
            "score": self.score,
            "lr": self.lr,
            "kept_seed": self.kept.seed,
            "trials": list(map(asdict, self.trials)),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["task"], record["model"], [Trial(**trial) for trial in record["trials"]])


def data_checksums(files: Mapping[str, Path]) -> dict[str, str]:
    """Of the files that a model and its scores depend on."""
    return {split: checksum(path) for split, path in files.items() if not split.startswith("test")}


def write_record(folder: Path, result: Result, settings: Settings, seq_len: int, origin: Mapping[str, Any]) -> None:
    """It is published with the model, so `origin` has checksums where paths would be."""
    FORMAT.write(folder / RECORD, {**result.facts(), **origin, "seq_len": seq_len, "settings": settings.flat()})


def card_for(result: Result, seq_len: int) -> Card:
    body = (
        f"Fine-tuned with MegaBPDec for the task `{result.task}`, on inputs of up to {seq_len:,} tokens. "
        f"`{RECORD}` has its settings and its scores on the dev data."
    )
    return Card({"library_name": "transformers", "tags": ["megabpdec"]}, body)


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / RECORD).is_file():
        return None
    record = FORMAT.read(folder / RECORD)
    if not {"task", "model", "settings", "trials"} <= record.keys():
        raise UserError(f"{folder / RECORD} is not a whole record. Restore it, or remove it.")
    return record
