"""What a fine-tuning job produces: its scores, the `finetune.json` that stores them, and its output folders."""

import glob
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

import numpy as np

from megabpdec.checkpoint.format import CHECKSUMS_FILE
from megabpdec.data.tokenizer_folders import read_optional
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.utils.files import VersionedJson, atomic, checksum, require_vacant, take_lock

METADATA_FILE = "finetune.json"
COUNT = re.compile(
    r"\w*examples\w*|documents|entities(/.*)?", re.DOTALL
)  # the names of `Assessment.counts` in that file
VERSION_1_SEQ_LEN = 512  # version 1's default length for a user's table, whatever the model was trained at
FINETUNE_DEFAULTS_VERSION = 5  # stored with scores as `defaults`, so that those of different releases aren't mixed
BEST_EPOCH_SINCE = 5  # earlier versions kept the last epoch
# Before version 4, fine-tuning these model types reset the encoder's last linear layer instead of the head's.
ONCE_DAMAGED_TYPES = ("xlm-roberta", "camembert", "jina_embeddings_v3")


class Assessment(NamedTuple):
    """A model's scores on a task's data."""

    score: float  # the one number by which models are ranked
    scores: dict[str, float]  # by metric. That of one part of the data has a name such as f1/person
    counts: dict[str, int]  # how much data they are from. `examples` is always there
    jackknife: Callable[[], list[float]]  # computes the score without each fold of the examples

    def as_json(self) -> dict[str, float]:
        return self.scores | {"score": self.score} | self.counts

    def describe(self, examples: str) -> str:
        shown = ", ".join(f"{name} {value:.2f}" for name, value in self.scores.items() if "/" not in name)
        return f"on {self.counts['examples']:,} {examples}, {shown}"


@dataclass(frozen=True)
class Trial:
    """One training, at one learning rate and with one seed."""

    lr: float
    seed: int
    score: float  # the one number by which trials are ranked
    scores: dict[str, float]
    epoch: int | None = None  # the one that was kept, from 1. None in an earlier release's, which kept the last
    jackknife: Sequence[float] = ()  # only if it was asked for. It isn't stored
    layer_weights: Sequence[float] = field(
        default_factory=list
    )  # with model.frozen: the embeddings', then each layer's


@dataclass(frozen=True)
class FinetuneResult:
    """All of a job's trials. The job's scores are the means over the seeds at the best learning rate."""

    task: str
    model: str
    trials: Sequence[Trial]
    skipped: Mapping[str, int] = field(default_factory=dict)  # the number of bad examples, by split
    counts: Mapping[str, int] = field(default_factory=dict)  # as in `Assessment`. Earlier releases stored none

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        trials = [Trial(**trial) for trial in metadata["trials"]]
        counts = {name: value for name, value in metadata.items() if COUNT.fullmatch(name)}
        return cls(metadata["task"], metadata["model"], trials, metadata.get("skipped", {}), counts)

    def trials_at(self, lr: float) -> list[Trial]:
        return [trial for trial in self.trials if trial.lr == lr]

    @property
    def best_lr(self) -> float:
        return max((trial.lr for trial in self.trials), key=lambda lr: fmean(t.score for t in self.trials_at(lr)))

    @property
    def best_trial(self) -> Trial:
        """The trial whose model is saved."""
        return max(self.trials_at(self.best_lr), key=lambda trial: trial.score)

    @property
    def score(self) -> float:
        return fmean(trial.score for trial in self.trials_at(self.best_lr))

    @property
    def scores(self) -> dict[str, float]:
        trials = self.trials_at(self.best_lr)
        return {name: fmean(trial.scores[name] for trial in trials) for name in trials[0].scores}

    @property
    def spread(self) -> dict[str, float]:
        """Each score's standard deviation over the seeds. Empty if there is only one seed."""
        trials = self.trials_at(self.best_lr)
        return {name: stdev(trial.scores[name] for trial in trials) for name in trials[0].scores if len(trials) > 1}

    @property
    def jackknife(self) -> list[float]:
        """Of `score`, if the trials have theirs."""
        return np.mean([trial.jackknife for trial in self.trials_at(self.best_lr)], axis=0).tolist()

    def as_json(self) -> dict[str, Any]:
        layer_weights = self.best_trial.layer_weights
        left_out = ["jackknife"] if layer_weights else ["jackknife", "layer_weights"]
        trials = [{name: value for name, value in vars(trial).items() if name not in left_out} for trial in self.trials]
        return {
            "task": self.task,
            "model": self.model,
            **self.scores,
            **self.counts,
            "spread": self.spread,
            "score": self.score,
            "lr": self.best_lr,
            "kept_seed": self.best_trial.seed,
            "kept_epoch": self.best_trial.epoch,
            **({"layer_weights": layer_weights} if layer_weights else {}),
            "trials": trials,
            **({"skipped": self.skipped} if self.skipped else {}),
        }


def _from_version_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew the model and the data by their paths, and read a warm-up of 1.0 as one step."""
    if not isinstance(metadata.get("settings"), dict):
        return metadata
    settings = dict(metadata["settings"])
    warmup, seq_len = settings.get("optimizer.warmup", 0.1), settings.get("data.seq_len") or VERSION_1_SEQ_LEN
    if not 0 < warmup < 1:
        settings["optimizer.warmup"] = int(warmup)
    return metadata | {
        "model_path": metadata.get("model"),
        "seq_len": seq_len,
        "most_trained": seq_len,  # the limit in version 1's tokenizer may be only the number of positions
        "settings": settings,
    }


def _from_version_2(metadata: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(metadata.get("settings"), dict):
        return metadata
    return metadata | {"settings": metadata["settings"] | {"train.keep_epoch": "last"}}


METADATA_FORMAT = VersionedJson("finetune", 3, (_from_version_1, _from_version_2))


def write_finetune_json(
    folder: Path, result: FinetuneResult, origin: Mapping[str, Any], seq_len: int, settings: FinetuneSettings
) -> None:
    metadata = {**result.as_json(), **origin, "seq_len": seq_len, "settings": settings.flat()}
    METADATA_FORMAT.write(folder / METADATA_FILE, metadata | {"defaults": FINETUNE_DEFAULTS_VERSION})


def read_finetune_json(folder: Path) -> dict[str, Any] | None:
    path = folder / METADATA_FILE
    if not path.is_file():
        return None
    metadata = METADATA_FORMAT.read(path)
    if not {"task", "model", "settings", "trials"} <= metadata.keys():
        raise UserError(f"{path} is incomplete. Restore it, or remove it.")
    return metadata


def is_from_damaged_encoder(scores: Mapping[str, Any], model: Path) -> bool:
    """Whether an earlier release reset a layer of the encoder in the folder `model` when it computed `scores`."""
    model_type = read_optional(model / "config.json").get("model_type")
    return model_type in ONCE_DAMAGED_TYPES and scores.get("defaults", 1) < 4


def checkpoint_checksum(checkpoint: Path) -> str:
    """The `model_checksum` of a model that was fine-tuned from this pretraining checkpoint."""
    return checksum(checkpoint / CHECKSUMS_FILE)


def is_finetuned_from(metadata: Mapping[str, Any], checkpoint: Path) -> bool:
    with suppress(FileNotFoundError):  # the checkpoint may have been pruned
        if metadata.get("model_checksum") == checkpoint_checksum(checkpoint):
            return True
    return metadata.get("checkpoint") == str(checkpoint.resolve())  # version 1 stored the path instead


class OutputFolders(NamedTuple):
    model: Path
    predictions: Path  # outside the model's folder, so that uploading the model publishes none of the user's data

    @classmethod
    def of(cls, output: Path) -> Self:
        named = output.resolve() if output.name in ("", "..") else output
        return cls(output, named.with_name(f"{named.name}.predictions"))


@contextmanager
def lock_outputs(dist_ctx: DistContext, *folders: Path | None, may_exist: bool = False) -> Iterator[None]:
    """Refuses a folder that is in use or can't be written now, rather than after hours of training."""
    with ExitStack() as locks:
        with dist_ctx.sync_errors():
            for folder in folders:
                if not folder or not dist_ctx.is_main:
                    continue
                final = folder.resolve()
                final.parent.mkdir(parents=True, exist_ok=True)
                lock = final.parent / f".{final.name}.lock"
                locks.enter_context(take_lock(lock, f"Another job is writing {folder}. Choose another --output."))
                locks.callback(lock.unlink, missing_ok=True)  # two jobs may then lock two files, but one gets the lease
                for leftover in final.parent.glob(f".{glob.escape(final.name)}.{'[0-9a-f]' * 8}.partial"):
                    shutil.rmtree(leftover)  # the temporary folder of a job that was killed
                if not may_exist:
                    require_vacant(folder)
        yield


@contextmanager
def writing_output(output: Path, dist_ctx: DistContext) -> Iterator[Path | None]:
    """Gives the main rank a temporary folder that becomes `output`. Other ranks get None, and wait for the main one.

    Nothing is ever replaced: if `output` was filled in the meantime, the result goes to a new folder beside it.
    """
    with dist_ctx.sync_errors():
        if not dist_ctx.is_main:
            yield None
            return
        final = output.resolve()
        is_taken = final.exists() and (not final.is_dir() or any(final.iterdir()))
        spare = final.with_name(f"{final.name}.{uuid.uuid4().hex[:8]}")
        with atomic(spare if is_taken else final) as temporary:
            yield temporary
        if is_taken:
            raise UserError(f"Something else has written to {output} meanwhile, so the job's result is in {spare}.")
