"""Checking a whole study before any of it runs, and making its folder this command's alone."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megabpdec.checkpoint.history import is_ours, open_checkpoint
from megabpdec.config import Config, load_config
from megabpdec.config.loading import DEFAULTS
from megabpdec.config.overrides import as_override, changes, with_stored
from megabpdec.config.upgrade import BEFORE_THE_KEY
from megabpdec.errors import UserError
from megabpdec.locks import take_lock
from megabpdec.parallel.world import World
from megabpdec.study.budgets import plan_variants
from megabpdec.study.record import PROBE, RECORD, STUDY_FORMAT, ProbePlan, Record, StudyRun, is_study
from megabpdec.study.spec import Study, about
from megabpdec.study.tasks import plan_tasks
from megabpdec.training.arm import ARM, ARM_FORMAT, arm_settings
from megabpdec.training.checks import check_new_run, warn_of_the_plan
from megabpdec.training.origin import check_finished
from megabpdec.training.resume import keeps_more
from megabpdec.training.run import Run, prepare
from megabpdec.training.status import CONFIG, STATUS
from megabpdec.training.trackers import check_trackers

log = logging.getLogger(__name__)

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
        if (run.folder / CONFIG).is_file() and keeps_more(before := load_config(str(run.folder / CONFIG)), config):
            config = config.updated("checkpoint", keep=before.checkpoint.keep)  # or `train` would delete the others
        return config.updated("run", dir=str(run.folder), seed=run.seed)


def check_study(study: Study, name: str, folder: Path, data: Sequence[Path]) -> Checked:
    """This writes nothing."""
    folder = folder.expanduser().resolve()
    if folder.exists() and not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} exists, and isn't a study's folder. Choose another --output.")
    variants, arms = plan_variants(study), {}
    begun = {each.arm: settings for each in variants if (settings := _begun_with(folder / each.name))}
    for arm, config in _as_begun(study, begun).items():
        with about(f"the arm {arm}"):
            check_trackers(config)
            arms[arm] = prepare(_with_one_source(config, is_new=not begun), World())
            if arm not in begun:
                check_new_run(arms[arm])
                warn_of_the_plan(arms[arm])
    tasks = plan_tasks(study, data)
    recipes = {name: _hash(recipe) for name, (_, recipe) in tasks.items()}
    probe = None
    if study.probe.rows:
        probe, recipes[PROBE] = _plan_probe(study, arms, folder)
    record = Record(
        name=name,
        seeds=study.seeds,
        variants=variants,
        tasks={name: plan for name, (plan, _) in tasks.items()},
        probe=probe,
        recipes=recipes,
    )
    return Checked(folder, record, arms)


def _begun_with(variant: Path) -> dict[str, Any]:
    """The settings of a variant's runs, if any has begun."""
    return arm_settings(variant) if any(any(variant.glob(f"seed-*/{sign}")) for sign in BEGUN) else {}


def _as_begun(study: Study, begun: dict[str, dict[str, Any]]) -> dict[str, Config]:
    """Where a default has changed since the study began, every arm keeps the old one, so that they stay comparable."""
    configs = {arm: study.config(arm) for arm in study.arms}
    kept = {key: begun[arm][key] for arm in begun for key in BEFORE_THE_KEY if key not in configs[arm].given}
    if changed := [as_override(key, value) for key, value in kept.items() if value != DEFAULTS[key]]:
        log.info("The study keeps its own %s.", " ".join(changed))
    return {
        arm: with_stored(config, kept | begun.get(arm, {}), kept.keys() - config.given)
        for arm, config in configs.items()
    }


def _with_one_source(config: Config, is_new: bool) -> Config:
    """Every seed must start from the same weights, even if the run that they come from trains on."""
    source, step = config.model.init_from, config.model.init_step
    if source and not step and is_ours(Path(source)):
        newest = open_checkpoint(Path(source), None, World())
        if is_new:
            check_finished(newest, config)
        return config.updated("model", init_step=newest.record.progress.step)
    return config


def _plan_probe(study: Study, arms: dict[str, Run], folder: Path) -> tuple[ProbePlan, str]:
    """Every arm is probed on the baseline's text. Also returns the hash of its recipe."""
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
    section = data.model_dump(mode="json", include={"train", "valid", "split", "split_by", "seq_len", "cache"})
    plan, recipe = ProbePlan(data=section, settings=study.probe), {"seq_len": data.seq_len} | study.probe.model_dump()
    train, valid = baseline.corpus, baseline.held_out
    as_in_version_1 = _hash(recipe | {"train": train.sampled_identity, "valid": valid.sampled_identity})
    if any(folder.glob(f"*/seed-*/scores/{PROBE}-{as_in_version_1}.json")):
        return plan, as_in_version_1
    return plan, _hash(recipe | {"train": train.identity, "valid": valid.identity})


def _hash(recipe: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:10]


@contextmanager
def claimed(study: Checked) -> Iterator[None]:
    """Locks the folder and records the plan in it, unless that would mix runs with different settings."""
    study.folder.mkdir(parents=True, exist_ok=True)
    with take_lock(
        study.folder / LOCK, f"Another `ablate` is at work in {study.folder}. `report` shows how far it is."
    ):
        arms = {study.folder / each.name: study.arms[each.arm] for each in study.record.variants}
        for variant, arm in arms.items():
            _require_same(variant, arm)
        STUDY_FORMAT.write(study.folder / RECORD, study.record.model_dump(mode="json"))
        for variant, arm in arms.items():
            ARM_FORMAT.write(variant / ARM, {"settings": _identity(arm)})
        yield


def _identity(arm: Run) -> dict[str, Any]:
    settings = {key: value for key, value in arm.config.flat().items() if not key.startswith(FREE)}
    return settings | {"data.train": arm.corpus.identity, "data.tokenizer": arm.tokenizer.fingerprint}


def _require_same(variant: Path, arm: Run) -> None:
    old = _begun_with(variant)
    if old and arm.corpus.matches(old["data.train"]):
        del old["data.train"]
    if changed := "; ".join(changes(old, _identity(arm)).values()):
        raise UserError(
            f"{variant} holds runs with other settings: {changed}. Restore them, or choose another --output."
        )
