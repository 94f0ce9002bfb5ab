"""A study's downstream tasks: their settings, and their files.

How long each arm trains so that it spends what the base config does, and what the whole study costs.

Checking a whole study before any of it runs, and making its folder this command's alone.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megabpdec.checkpoint.manager import is_ours, open_checkpoint
from megabpdec.config import Config, load_config
from megabpdec.config.loading import BEFORE_THE_KEY, DEFAULTS, as_override, changes, with_stored
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.settings import Settings, load_settings
from megabpdec.finetune.tasks.classification import TextHead
from megabpdec.finetune.tasks.registry import Task, capped, find_files, find_task, plain, read_splits, task_folder
from megabpdec.model.flops import PASSES, forward_flops
from megabpdec.planner.plan import architecture_of
from megabpdec.study.record import PROBE, RECORD, STUDY_FORMAT, ProbePlan, Record, StudyRun, TaskPlan, Variant, is_study
from megabpdec.study.spec import Budget, Study, about
from megabpdec.training.metrics import check_trackers
from megabpdec.training.preflight import check_new_run, warn_of_the_plan
from megabpdec.training.resume import keeps_more
from megabpdec.training.run_dir import ARM, ARM_FORMAT, CONFIG, STATUS, arm_settings
from megabpdec.training.setup import Run, check_finished, prepare
from megabpdec.utils.files import checksum, take_lock
from megabpdec.utils.logging import in_units, table_lines

log = logging.getLogger(__name__)


KINDS = ("train", "dev")


def task_settings(study: Study) -> dict[str, Settings]:
    settings = {}
    for name in study.tasks:
        if plain(name) == "glue":
            raise UserError("A study takes GLUE's tasks one by one. List those that you want, such as sst2 and mrpc.")
        with about(f"the task {name}"):
            settings[name] = load_settings([*study.finetune, *study.tasks[name]], find_task(name).usual)
    if len(set(map(plain, settings))) < len(settings):
        raise UserError("The study lists a task twice. Remove one.")
    return settings


def plan_tasks(study: Study, folders: Sequence[Path]) -> dict[str, tuple[TaskPlan, dict[str, Any]]]:
    """Each task, and all that its scores depend on. Its files are read now, rather than after hours of training."""
    planned = {}
    for name, settings in task_settings(study).items():
        task, overrides = find_task(name), [*study.finetune, *study.tasks[name]]
        folder = _folder_of(task, folders)
        files = find_files(task, folder, KINDS)
        examples = read_splits(task, files, settings.data)["train"]
        if settings.train.steps or issubclass(task.head, TextHead):  # else the windows decide how many steps there are
            settings.require_warmup_ends(len(capped(examples, settings.data.train_rows)), task.name)
        chosen = {key: settings.flat()[key] for key, _, _ in (override.partition("=") for override in overrides)}
        chosen.pop("train.micro_batch", None)  # lowering it must not cost the finished scores
        if (warmup := chosen.get("optimizer.warmup")) is not None:  # stored recipes have floats for steps
            chosen["optimizer.warmup"] = "all" if warmup == 1 and isinstance(warmup, float) else float(warmup)
        recipe = chosen | {split: checksum(path) for split, path in files.items()}
        planned[task.name] = TaskPlan(data=str(folder.resolve()), overrides=overrides), recipe
    return planned


def _folder_of(task: Task, folders: Sequence[Path]) -> Path:
    """One that is named after the task or holds one that is. Otherwise, the first with files that suit it."""
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UserError(f"--data {missing[0]} is not a folder. Give the one that holds the tasks' folders.")
    for folder in folders:
        if plain(folder.resolve().name) == task.name or task_folder(task, folder):
            return folder
    for folder in folders:
        with suppress(UserError):
            find_files(task, folder, KINDS)
            return folder
    raise UserError(
        f"No --data folder holds the task {task.name}. Add --data with its folder or the one above, "
        "or choose other tasks with tasks=A,B."
    )


SAME_LENGTH = 0.02  # lengths this close share one run


def plan_variants(study: Study) -> list[Variant]:
    base = study.config()
    allowance = {budget: cost * base.train.steps for budget, cost in _step_cost(base).items()}
    variants = []
    for arm in study.arms:
        config = study.config(arm)
        with about(f"the arm {arm}"):
            cost = _step_cost(config)
        lengths: dict[int, list[Budget]] = {}
        for budget in sorted(study.equal, key=lambda budget: budget != "tokens"):
            wanted = max(1, round(allowance[budget] / cost[budget]))
            known = (base.train.steps, *lengths) if budget == "flops" else ()
            steps = next((other for other in known if abs(other / wanted - 1) <= SAME_LENGTH), wanted)
            lengths.setdefault(steps, []).append(budget)
        variants += [
            Variant(
                arm=arm,
                steps=steps,
                most_tokens=steps * int(cost["tokens"]),
                flops_per_token=cost["flops"] / cost["tokens"],
                budgets=budgets,
            )
            for steps, budgets in lengths.items()
        ]
    return variants


def _step_cost(config: Config) -> dict[Budget, float]:
    architecture, _ = architecture_of(config, None)
    tokens = config.train.global_batch * config.data.seq_len
    return {"tokens": tokens, "flops": tokens * PASSES * sum(forward_flops(architecture, config).values())}


def cost_of(study: Study, tflops: float | None) -> dict[str, Any]:
    """Of the whole study, whatever part of it is done."""
    variants, seeds = plan_variants(study), len(study.seeds)
    trials = sum(len(task.optimizer.lr) * len(task.run.seed) for task in task_settings(study).values())
    flops = seeds * sum(variant.most_tokens * variant.flops_per_token for variant in variants)
    return {
        "variants": [variant.model_dump() for variant in variants],
        "seeds": study.seeds,
        "vocabulary": architecture_of(study.config(), None)[0].vocab_size,
        "pretrainings": seeds * len(variants),
        "finetunings": seeds * len(variants) * trials,
        "most_tokens": seeds * sum(variant.most_tokens for variant in variants),
        "flops": flops,
        "device_hours": flops / (tflops * 1e12) / 3600 if tflops else None,
    }


def cost_lines(cost: dict[str, Any]) -> Iterator[str]:
    rows = [
        [
            variant.arm,
            ", ".join(variant.budgets),
            f"{variant.steps:,}",
            in_units(variant.most_tokens),
            in_units(variant.most_tokens * variant.flops_per_token),
        ]
        for variant in map(Variant.model_validate, cost["variants"])
    ]
    yield from table_lines(["Arm", "Equal in", "Steps", "Tokens a run", "FLOPs a run"], rows)
    yield (
        f"\nWith {len(cost['seeds'])} seed(s): {cost['pretrainings']:,} pretrainings, on "
        f"{in_units(cost['most_tokens'])} tokens and {in_units(cost['flops'])} FLOPs if every row is full."
    )
    if hours := cost["device_hours"]:
        yield f"At --tflops, that is {hours:,.1f} device-hours."
    yield f"{cost['finetunings']:,} fine-tunings come on top. FLOPs are for a vocabulary of {cost['vocabulary']:,}."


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
            arms[arm] = prepare(_with_one_source(config, is_new=not begun), DistContext())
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
        newest = open_checkpoint(Path(source), None, DistContext())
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
