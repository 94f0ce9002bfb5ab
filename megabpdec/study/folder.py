"""Checking a whole study before any of it runs, and making its folder this command's alone."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megabpdec.checkpoint.history import is_ours, open_checkpoint
from megabpdec.config import Config
from megabpdec.config.overrides import changes
from megabpdec.errors import UserError
from megabpdec.locks import take_lock
from megabpdec.parallel.world import World
from megabpdec.stored import Format
from megabpdec.study.budgets import plan_variants
from megabpdec.study.record import PROBE, RECORD, STUDY_FORMAT, ProbePlan, Record, StudyRun, is_study
from megabpdec.study.spec import Study, about
from megabpdec.study.tasks import plan_tasks
from megabpdec.training.run import Run, prepare
from megabpdec.training.status import STATUS
from megabpdec.training.trackers import check_trackers

ARM_FORMAT = Format("arm", 1)
BEGUN = (STATUS, "train.sbatch")  # a queued job holds the settings that it was given
LOCK = ".ablate.lock"
# Keys by prefix, that may change under a study. The data and the tokenizer are compared by content instead.
FREE = (
    *("run.", "checkpoint.", "parallel.", "model.kernels", "train.steps", "train.micro_batch", "train.recompute"),
    *("train.compile", "train.profile", "train.validate_", "data.train", "data.valid", "data.tokenizer", "data.cache"),
)


@dataclass(frozen=True)
class Checked:
    folder: Path
    record: Record
    arms: dict[str, Run]

    @property
    def unfinished(self) -> list[StudyRun]:
        return [run for run in self.record.runs(self.folder) if run.unscored]

    def config(self, run: StudyRun) -> Config:
        config = self.arms[run.variant.arm].config.updated("train", steps=run.variant.steps)
        return config.updated("run", dir=str(run.folder), seed=run.seed)


def check_study(study: Study, name: str, folder: Path, data: Sequence[Path]) -> Checked:
    """This writes nothing."""
    folder = folder.expanduser().resolve()
    if folder.exists() and not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} exists, and isn't a study's folder. Choose another --output.")
    variants, arms = plan_variants(study), {}
    for arm in study.arms:
        config = study.config(arm)
        with about(f"the arm {arm}"):
            check_trackers(config)
            arms[arm] = prepare(_with_one_source(config), World())
    tasks = plan_tasks(study, data)
    recipes = {name: recipe for name, (_, recipe) in tasks.items()}
    probe = None
    if study.probe.rows:
        probe, recipes[PROBE] = _plan_probe(study, arms)
    record = Record(
        name=name,
        seeds=study.seeds,
        variants=variants,
        tasks={name: plan for name, (plan, _) in tasks.items()},
        probe=probe,
        recipes={name: _hash(recipe) for name, recipe in recipes.items()},
    )
    return Checked(folder, record, arms)


def _with_one_source(config: Config) -> Config:
    """Every seed must start from the same weights, even if the run that they come from trains on."""
    source, step = config.model.init_from, config.model.init_step
    if source and not step and is_ours(Path(source)):
        return config.updated("model", init_step=open_checkpoint(Path(source), None, World()).record.progress.step)
    return config


def _plan_probe(study: Study, arms: dict[str, Run]) -> tuple[ProbePlan, dict[str, Any]]:
    """Every arm is probed on the baseline's text."""
    baseline, *others = arms.values()
    if baseline.held_out is None:
        raise UserError(
            "The probe needs held-out text. Set data.valid or data.split, or turn it off with probe.rows=0."
        )
    data = baseline.config.data
    if any(
        arm.tokenizer.fingerprint != baseline.tokenizer.fingerprint or arm.architecture.max_positions < data.seq_len
        for arm in others
    ):
        raise UserError("The probe needs every arm to take the first one's tokenizer and row length. Set probe.rows=0.")
    text = {"train": baseline.corpus.identity, "valid": baseline.held_out.identity, "seq_len": data.seq_len}
    section = data.model_dump(mode="json", include={"train", "valid", "split", "seq_len", "cache"})
    return ProbePlan(data=section, settings=study.probe), text | study.probe.model_dump()


def _hash(recipe: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:10]


@contextmanager
def claimed(study: Checked) -> Iterator[None]:
    """Locks the folder and records the plan in it, unless that would mix runs with different settings."""
    study.folder.mkdir(parents=True, exist_ok=True)
    with take_lock(
        study.folder / LOCK, f"Another `ablate` is at work in {study.folder}. `report` shows how far it is."
    ):
        arms = {
            study.folder / each.name / "arm.json": _identity(study.arms[each.arm]) for each in study.record.variants
        }
        for path, settings in arms.items():
            if path.is_file() and any(any(path.parent.glob(f"seed-*/{sign}")) for sign in BEGUN):
                _require_same(ARM_FORMAT.read(path)["settings"], settings, path.parent)
        STUDY_FORMAT.write(study.folder / RECORD, study.record.model_dump(mode="json"))
        for path, settings in arms.items():
            ARM_FORMAT.write(path, {"settings": settings})
        yield


def _identity(arm: Run) -> dict[str, Any]:
    settings = {key: value for key, value in arm.config.flat().items() if not key.startswith(FREE)}
    return settings | {"data.train": arm.corpus.identity, "data.tokenizer": arm.tokenizer.fingerprint}


def _require_same(old: dict[str, Any], new: dict[str, Any], folder: Path) -> None:
    if changed := "; ".join(changes(old, new).values()):
        raise UserError(
            f"{folder} holds runs with other settings: {changed}. Restore them, or choose another --output."
        )
