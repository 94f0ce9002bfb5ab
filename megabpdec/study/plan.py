"""Turns a study's spec into a plan: how long each arm trains, how it is scored, and what all that will cost.

Planning writes nothing. It reads every config, dataset and task file, so that no mistake shows only hours later.
"""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from megabpdec.checkpoint.manager import is_run_or_checkpoint, open_checkpoint
from megabpdec.config import Config, load_config
from megabpdec.config.loading import DEFAULTS, as_override, with_stored
from megabpdec.config.migration import IMPLIED_IN_VERSION_1
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError, error_context
from megabpdec.finetune.models import Backbone, BaseModelFiles
from megabpdec.model.families import NO_EXPORT
from megabpdec.model.flops import PASSES, flops_per_token
from megabpdec.model.init import parameter_count
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.planner.plan import architecture_of
from megabpdec.scoring.stored import UNTRAINED_TASKS, kind_of
from megabpdec.scoring.tasks import (
    check_model,
    check_run,
    plan_task,
    recipe_of,
    settings_of,
    short_hash,
    with_plain_names,
)
from megabpdec.study.spec import Budget, StudySpec, setting_names
from megabpdec.study.study_dir import PROBE, ArmVariant, FixedModel, ProbePlan, StudyPlan, StudyRun, is_study, read_plan
from megabpdec.training.ineffective_settings import warn_about_ineffective_settings
from megabpdec.training.metrics import check_trackers
from megabpdec.training.preflight import check_new_run, warn_about_schedule
from megabpdec.training.resume import keeps_more_checkpoints
from megabpdec.training.run import Run
from megabpdec.training.run_dir import CONFIG, STATUS, read_arm
from megabpdec.training.setup import check_finished, check_names, prepare, with_inherited_dropout
from megabpdec.utils.files import checksum
from megabpdec.utils.logging import in_units, table_lines

log = logging.getLogger(__name__)

STEPS_TOLERANCE = 0.02  # if an arm's two budgets give numbers of steps this close, one run serves both
SIGNS_OF_A_START = (STATUS, "train.sbatch")  # a queued job counts, since its script holds the settings


@dataclass(frozen=True)
class PlannedStudy:
    folder: Path
    plan: StudyPlan
    arms: dict[str, Run]
    models: dict[str, Backbone]  # by the name of each fixed model

    @property
    def unfinished(self) -> list[StudyRun]:
        return [run for run in self.plan.runs(self.folder) if run.unscored]

    def config(self, run: StudyRun) -> Config:
        assert isinstance(run.variant, ArmVariant)
        config = self.arms[run.variant.arm].config.updated("train", steps=run.variant.steps)
        if (run.folder / CONFIG).is_file():
            stored = load_config(str(run.folder / CONFIG))
            if keeps_more_checkpoints(stored, config):  # with the lower number, `train` would delete checkpoints
                config = config.updated("checkpoint", keep=stored.checkpoint.keep)
        return config.updated("run", dir=str(run.folder), seed=run.seed)

    def parameters(self, run: StudyRun) -> int:
        if isinstance(run.variant, ArmVariant):
            return parameter_count(self.arms[run.variant.arm].architecture)
        return self.models[run.variant.name].num_parameters


def plan_study(
    spec: StudySpec, name: str, folder: Path, data: Sequence[Path], opened: Sequence[BaseModelFiles] = ()
) -> PlannedStudy:
    """`folder` is the output, which may hold the study's earlier runs. `data` are the folders of the tasks' files.

    `opened` has each of the spec's `models`.
    """
    folder = folder.expanduser().resolve()
    if folder.exists() and not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} exists, and isn't a study's folder. Choose another --output.")
    if not spec.arms and is_study(folder) and read_plan(folder).variants:
        raise UserError(f"{folder} holds a study of `ablate`, whose tables would be replaced. Choose another --output.")
    variants = plan_variants(spec) if spec.arms else []
    arms, models = _prepare_arms(spec, variants, folder), _plan_models(opened, taken=spec.arms)
    backbones = {model.name: Backbone(each.name, each.hf_path) for model, each in zip(models, opened, strict=True)}
    tokenizers = [*(arm.tokenizer for arm in arms.values()), *(each.tokenizer for each in backbones.values())]
    backends = {tokenizer.fingerprint: tokenizer.backend for tokenizer in tokenizers}.values()
    # A study that has begun keeps its own rules for labels: see `scoring._earlier_overrides`.
    checks_labels = not (arms and is_study(folder))
    listed = with_plain_names(spec.tasks, spec.finetune)
    for task, overrides in listed.items():  # before any file is read
        settings_of(task, overrides)
    for arm, run in arms.items():
        with error_context(f"the arm {arm}"):
            check_run(run.config, run.architecture, listed)
    tasks = {task: plan_task(task, overrides, data, backends, checks_labels) for task, overrides in listed.items()}
    recipes, probe = {task: recipe_of(task, each) for task, each in tasks.items()}, None
    for backbone in backbones.values():
        check_model(backbone, tasks)
    if spec.probe.rows:
        probe, recipes[PROBE] = _plan_probe(spec, arms, folder)
    plan = StudyPlan(
        name=name, seeds=spec.seeds, variants=variants, models=models, tasks=tasks, probe=probe, recipes=recipes
    )
    return PlannedStudy(folder, plan, arms, backbones)


def _plan_models(opened: Sequence[BaseModelFiles], taken: Collection[str]) -> list[FixedModel]:
    """A label holds no absolute path, since it goes into the report."""
    models: list[FixedModel] = []
    for base in opened:
        path, label = Path(base.name), base.public_name
        namesakes = [each for each in opened if (each.public_name, each.step) == (label, base.step)]
        if any(each.name != base.name for each in namesakes) and not path.is_absolute() and ".." not in path.parts:
            label = str(path)
        label += "" if base.step is None else f" at step {base.step}"
        label = _unused(label, " ({})", [*taken, *(model.label for model in models)])
        if label != base.name:
            log.info("In the tables, %s is called %s.", base.name, label)

        source = None if base.hf_path != base.name else str(path.resolve()) if path.exists() else base.name
        # A sentence-transformers folder's modules decide its scores too.
        files = [file for pattern in ("*.json", "[0-9]_*/*") for file in sorted(path.glob(pattern)) if source]
        content = short_hash([base.checksum, [checksum(file) for file in files if file.is_file()]])
        plain = re.sub(r"[^A-Za-z0-9_]+", "-", base.public_name)[-60:]
        name = _unused(f"{plain}-{content}".lstrip("-"), "-{}", [model.name for model in models])
        models.append(FixedModel(label=label, name=name, source=source))
    return models


def _unused(name: str, numbered: str, taken: Collection[str]) -> str:
    candidates = (name + (numbered.format(number) if number > 1 else "") for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def plan_variants(spec: StudySpec) -> list[ArmVariant]:
    """Gives each arm the number of steps at which it spends the base config's tokens, or its FLOPs."""
    base = spec.config()
    with error_context("the study's base and settings"):
        totals = {budget: cost * base.train.steps for budget, cost in _cost_per_step(base).items()}
    variants = []
    for arm in spec.arms:
        config = spec.config(arm)
        with error_context(f"the arm {arm}"):
            cost = _cost_per_step(config)
        budgets_by_steps: dict[int, list[Budget]] = {}
        for budget in sorted(spec.equal, key=lambda budget: budget != "tokens"):
            exact = max(1, round(totals[budget] / cost[budget]))
            reusable = (base.train.steps, *budgets_by_steps) if budget == "flops" else ()
            steps = next((other for other in reusable if abs(other / exact - 1) <= STEPS_TOLERANCE), exact)
            budgets_by_steps.setdefault(steps, []).append(budget)
        for steps, budgets in budgets_by_steps.items():
            tokens, rate = steps * int(cost["tokens"]), cost["flops"] / cost["tokens"]
            variants.append(ArmVariant(arm=arm, steps=steps, most_tokens=tokens, flops_per_token=rate, budgets=budgets))
    return variants


def _cost_per_step(config: Config) -> dict[Budget, float]:
    check_names(config)
    architecture, _ = architecture_of(config, None)
    if architecture.export_as == NO_EXPORT:
        raise UserError("A study scores each run's export, so it can't have model.export_as=none.")
    by_layer = flops_per_token(architecture, ObjectiveSpec.of(config))
    tokens = config.train.global_batch * config.data.seq_len
    return {"tokens": tokens, "flops": tokens * PASSES * sum(by_layer.values())}


def started_settings(variant_dir: Path) -> dict[str, Any]:
    """The stored settings of a variant's runs. Empty if none of them has started."""
    has_started = any(any(variant_dir.glob(f"seed-*/{name}")) for name in SIGNS_OF_A_START)
    return read_arm(variant_dir).settings if has_started else {}


def _prepare_arms(spec: StudySpec, variants: Sequence[ArmVariant], folder: Path) -> dict[str, Run]:
    """Opens each arm's data and model as `train` would, with the same checks."""
    started = {variant.arm: stored for variant in variants if (stored := started_settings(folder / variant.name))}
    arms = {}
    for arm, config in _with_original_defaults(spec, started).items():
        with error_context(f"the arm {arm}"):
            check_trackers(config)
            arms[arm] = prepare(_pin_init_step(config, is_new=not started), DistContext())
            if arm not in started:
                check_new_run(arms[arm])
                warn_about_schedule(arms[arm])
                own_settings = arms[arm].config.with_given(setting_names(spec.arms[arm]))
                warn_about_ineffective_settings(own_settings, arms[arm].architecture)
    return arms


def _with_original_defaults(spec: StudySpec, started: dict[str, dict[str, Any]]) -> dict[str, Config]:
    """If a default has changed since the study started, every arm keeps the old one, so that arms stay comparable."""
    configs = {arm: spec.config(arm) for arm in spec.arms}
    kept = {
        name: started[arm][name] for arm in started for name in IMPLIED_IN_VERSION_1 if name not in configs[arm].given
    }
    changed = [as_override(name, value) for name, value in kept.items() if value != DEFAULTS[name]]
    if changed:
        log.info("The study keeps %s, which it started with.", " ".join(changed))
    inheriting = [arm for arm in started if "model.dropout" not in configs[arm].given]
    dropout_by_source = {configs[arm].model.init_from: started[arm]["model.dropout"] for arm in inheriting}
    for arm, config in configs.items():
        if config.model.init_from in dropout_by_source:
            config = with_inherited_dropout(config, dropout_by_source[config.model.init_from])
        configs[arm] = with_stored(config, kept | started.get(arm, {}), kept.keys() - config.given)
    return configs


def _pin_init_step(config: Config, is_new: bool) -> Config:
    """Every seed must start from the same weights, even if the run in `model.init_from` trains on."""
    source = config.model.init_from
    if source and not config.model.init_step and is_run_or_checkpoint(Path(source)):
        newest = open_checkpoint(Path(source), None, DistContext())
        if is_new:
            check_finished(newest, config)
        return config.updated("model", init_step=newest.metadata.progress.step)
    return config


def _plan_probe(spec: StudySpec, arms: dict[str, Run], folder: Path) -> tuple[ProbePlan, str]:
    """Every arm is probed on the baseline's data. Also returns the probe's recipe, as `recipe_of` does a task's."""
    baseline, *others = arms.values()
    train, valid, data = baseline.train_data, baseline.valid_data, baseline.config.data
    if valid is None:
        raise UserError("The probe needs validation data. Set data.valid or data.split, or probe.rows=0 to skip it.")
    for arm in others:
        if arm.tokenizer.fingerprint != baseline.tokenizer.fingerprint or arm.architecture.max_positions < data.seq_len:
            raise UserError("The probe needs every arm to accept the first arm's tokens and length. Set probe.rows=0.")
    section = data.model_dump(mode="json", include={"train", "valid", "split", "split_by", "seq_len", "cache"})
    plan, recipe = ProbePlan(data=section, settings=spec.probe), {"seq_len": data.seq_len} | spec.probe.model_dump()
    version_1_hash = short_hash(recipe | {"train": train.sampled_identity, "valid": valid.sampled_identity})
    if any(folder.glob(f"*/seed-*/scores/{PROBE}-{version_1_hash}.json")):
        return plan, version_1_hash
    return plan, short_hash(recipe | {"train": train.identity, "valid": valid.identity})


def estimate_cost(spec: StudySpec, tflops: float | None) -> dict[str, Any]:
    """For `--dry-run`: the cost of the whole study, including any part that is done. This needs no data."""
    variants, seeds = plan_variants(spec), len(spec.seeds)
    tasks = {task: settings_of(task, own) for task, own in with_plain_names(spec.tasks, spec.finetune).items()}
    trials = sum(
        len(each.optimizer.lr) * len(each.run.seed)
        for task, each in tasks.items()
        if kind_of(task) not in UNTRAINED_TASKS
    )
    flops = seeds * sum(variant.most_tokens * variant.flops_per_token for variant in variants)
    return {
        "variants": [variant.model_dump() for variant in variants],
        "seeds": spec.seeds,
        "vocabulary": architecture_of(spec.config(), None)[0].vocab_size,
        "pretrainings": seeds * len(variants),
        "finetunings": seeds * (len(variants) + len(spec.models)) * trials,
        "most_tokens": seeds * sum(variant.most_tokens for variant in variants),
        "flops": flops,
        "device_hours": flops / (tflops * 1e12) / 3600 if tflops else None,
    }


def cost_lines(cost: dict[str, Any]) -> Iterator[str]:
    rows = []
    for variant in map(ArmVariant.model_validate, cost["variants"]):
        tokens, flops = in_units(variant.most_tokens), in_units(variant.most_tokens * variant.flops_per_token)
        rows.append([variant.arm, ", ".join(variant.budgets), f"{variant.steps:,}", tokens, flops])
    yield from table_lines(["Arm", "Compared at equal", "Steps", "Tokens per run", "FLOPs per run"], rows)
    yield (
        f"\nWith {len(cost['seeds'])} seed(s), that is {cost['pretrainings']:,} pretraining runs: up to "
        f"{in_units(cost['most_tokens'])} tokens and {in_units(cost['flops'])} FLOPs in all."
    )
    if cost["device_hours"]:
        yield f"At the rate given by --tflops, they take {cost['device_hours']:,.1f} device-hours."
    yield f"{cost['finetunings']:,} fine-tunings come on top. FLOPs assume a vocabulary of {cost['vocabulary']:,}."
