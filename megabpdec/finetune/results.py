"""The scores of a job's trials, and the record of them that stands beside its model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

from megabpdec.convert.provenance import Card
from megabpdec.errors import UserError
from megabpdec.files import checksum
from megabpdec.finetune.metrics import Scores
from megabpdec.finetune.settings import Settings
from megabpdec.stored import Format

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


FORMAT = Format("finetune", 2, (_from_version_1,))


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
