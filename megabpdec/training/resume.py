"""Resuming a run: which checkpoint it continues from, which settings it keeps, and which changes it refuses.

Each setting's `ChangeRule` in config/schema.py says whether it may change.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.loading import as_override, changes, with_stored
from megabpdec.config.names import split_phase
from megabpdec.config.phases import phases_of
from megabpdec.config.schema import BUDGET_SETTINGS
from megabpdec.data.blend import build_validation_dataset
from megabpdec.data.dataset_tokenizer import difference
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.families import FAMILIES, PROPERTIES, Properties, choose_hf_type
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.training.run import Run
from megabpdec.training.run_dir import ArmRecord
from megabpdec.training.teacher import teacher_change

log = logging.getLogger(__name__)


def checkpoint_to_resume(config: Config, dist_ctx: DistContext) -> Checkpoint | None:
    """The newest valid checkpoint that hasn't trained on data which `data.skip` now excludes."""
    has_checkpoints = False
    for checkpoint in CheckpointManager(Path(config.run.dir)).valid_checkpoints(dist_ctx):
        has_checkpoints, step = True, checkpoint.metadata.progress.step
        if _skips_up_to(step, config) <= _skips_up_to(step, checkpoint.metadata.config):
            return checkpoint
    if has_checkpoints:
        raise UserError(
            f"data.skip has a new range that starts before every checkpoint kept in {config.run.dir}. "
            "Skip later steps, or start a new run.dir."
        )
    return None


def with_sticky_settings(before: CheckpointMetadata, config: Config) -> Config:
    """Takes the sticky settings from the checkpoint: an override may have been forgotten, or a default changed."""
    stored, now = before.recipe.flat(), config.flat()
    kept = {name for name, rule in config.change_rules().items() if rule.sticky}
    if config.phases:  # the budget is now the phases'
        kept -= set(BUDGET_SETTINGS)
    # Whatever a phase states is kept, since nothing would refuse a change to one that hasn't begun.
    shared = [f"phases.{name}." for name in config.phases if name in before.recipe.phases]
    kept = (kept | {name for name in (*stored, *now) if split_phase(name)[0] in shared}) - config.given
    if not config.train.micro_batch:
        kept.add("train.micro_batch")
    if keeps_more_checkpoints(config, before.config):
        kept.discard("checkpoint.keep")
    differing = [as_override(name, stored[name]) for name in stored if name in kept and stored[name] != now.get(name)]
    if differing:
        log.info("The run keeps its own %s. To change one, give it on the command line.", " ".join(differing))
    return with_stored(config, stored, kept)


def family_defaults(config: Config) -> dict[str, Any]:
    """The family's properties in this release, as JSON values. Empty with `model.init_from`, which decides them."""
    if config.model.init_from:
        return {}
    return TypeAdapter(Properties).dump_python(FAMILIES[choose_hf_type(config.model)], mode="json")


def with_family_of_arm(arm: ArmRecord, config: Config) -> Config:
    """If a family's properties have changed since a study's arm started, all the arm's seeds keep the earlier ones."""
    now = family_defaults(config) if arm.family else {}
    earlier = {f"model.{name}": value for name, value in arm.family.items() if now.get(name, value) != value}
    return with_stored(config, earlier, [name for name, value in config.flat().items() if value is None])


def keeps_more_checkpoints(config: Config, other: Config) -> bool:
    """A config file can raise `checkpoint.keep`. Lowering it deletes checkpoints, so that takes an override."""
    keep, other_keep = config.checkpoint.keep, other.checkpoint.keep
    return other_keep is not None and (keep is None or keep > other_keep)


def check_same_run(resumed: Checkpoint, run: Run) -> None:
    before, rules = resumed.metadata, Config.change_rules()
    run = run.in_phase(before.phase_index)
    config = run.config
    changed = _changed_settings(before, config)
    refused = [text for name, text in changed.items() if rules[name].on_resume == "refuse"]
    refused += _changes_to_finished_phases(before, run)
    if _skips_up_to(before.progress.step, before.config) - _skips_up_to(before.progress.step, config):
        refused.append(changed["data.skip"])

    # The data and the tokenizer are compared by content, so their files may move.
    split = changed.get("data.split") or changed.get("data.split_by")
    if not run.train_data.matches(before.data):
        refused.append(split or changed.get("data.train") or "data.train (its files have changed)")
    elif not _has_same_validation_data(before, run):
        refused.append(split or changed.get("data.valid") or "data.valid (its files have changed)")
    if change := difference(resumed.tokenizer, run.tokenizer):
        refused.append(f"data.tokenizer ({change}), which can be left out to use the run's own copy")
    if change := teacher_change(before, run.teacher):
        refused.append(change)

    if refused:
        raise UserError(
            f"{config.run.dir} holds a run with other settings: {'; '.join(refused)}. Restore them to resume, or "
            "choose another run.dir. A new run can start from this one's weights with model.init_from."
        )
    for name, text in changed.items():
        if rules[name].on_resume == "warn":
            log.warning("Resuming with a changed setting: %s.", text)
    later, span = list(_changes_to_later_phases(before, run)), run.timeline.lr_spans[run.index]
    for text in later:
        log.warning("Resuming with a changed phase: %s.", text)
    if later and config.optimizer.schedule != "constant":
        log.warning("The present learning rate schedule now spans the steps %d to %d.", span.start, span[-1])


def _changes_to_finished_phases(before: CheckpointMetadata, run: Run) -> Iterator[str]:
    """Where a phase starts in the data follows from all those before it."""
    rules = Config.change_rules()
    for old, record, phase in zip(phases_of(before.recipe), before.phases[:-1], run.each_phase(), strict=False):
        changed = changes(old.config.flat(), phase.plan.settings.config.flat())
        fixed = [name for name in changed if name in BUDGET_SETTINGS or rules[name].on_resume == "refuse"]
        texts = [changed[name] for name in fixed if rules[name].by_phase]
        if not phase.train_data.matches(record.data):
            texts.append(changed.get("data.train", "data.train (its files have changed)"))
        yield from (f"{text} in the finished phase {old.name}" for text in texts)


def _changes_to_later_phases(before: CheckpointMetadata, run: Run) -> Iterator[str]:
    old, new = ([phase.name for phase in phases_of(each)][run.index + 1 :] for each in (before.recipe, run.recipe))
    if old != new:
        yield f"those still to come were {', '.join(old) or 'none'}, and are now {', '.join(new) or 'none'}"
    stored, now = before.recipe.flat(), run.recipe.flat()
    prefixes = [f"phases.{name}." for name in new if name in old]
    names = [name for name in stored | now if split_phase(name)[0] in prefixes]
    yield from changes(*({name: each.get(name) for name in names} for each in (stored, now))).values()


def _changed_settings(before: CheckpointMetadata, config: Config) -> dict[str, str]:
    """As `changes`. Stating a property or leaving it out is no change if the architecture stays the same."""
    saved, family, stored = before.architecture, FAMILIES[choose_hf_type(config.model)], before.config.flat()
    stated = before.config.model.model_dump(include=set(PROPERTIES), exclude_none=True)
    for name in PROPERTIES:
        value = getattr(config.model, name)
        if replace(saved, **stated | {name: getattr(family, name) if value is None else value}) == saved:
            del stored[f"model.{name}"]
        elif value is not None and name not in stated:
            stored[f"model.{name}"] = saved.settings()[name]
    return changes(stored, config.flat())


def _has_same_validation_data(before: CheckpointMetadata, run: Run) -> bool:
    """A run that had no validation data may gain some."""
    identity = before.valid_data
    if identity is None:  # version 1 recorded only the paths, so the files there are read if they still exist
        data = before.config.data
        if not data.valid or data.valid == run.config.data.valid:
            return True
        if not run.config.data.valid:
            return False
        try:
            dataset = build_validation_dataset(data, run.tokenizer, ObjectiveSpec.of(before.config).packing())
        except UserError:
            return True
        identity = dataset.identity if dataset else []
    return not identity or bool(run.valid_data and run.valid_data.matches(identity))


def _skips_up_to(step: int, config: Config) -> set[tuple[int, int]]:
    return {(first, last) for first, last in config.data.skip if first <= step}
