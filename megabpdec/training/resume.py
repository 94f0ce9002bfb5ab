"""Which checkpoint a run goes on from, which settings it keeps, and whether its new ones allow that."""

import logging
from pathlib import Path

from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.loading import as_override, changes, with_stored
from megabpdec.data.blend import validation_corpus
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.objectives.registry import packing_spec
from megabpdec.training.setup import Run, tokenizer_difference

log = logging.getLogger(__name__)

RULES = Config.change_rules()


def checkpoint_to_resume(config: Config, dist_ctx: DistContext) -> Checkpoint | None:
    """The newest whole one from before any newly skipped steps."""
    newest = None
    for checkpoint in CheckpointManager(Path(config.run.dir)).whole(dist_ctx):
        newest, record = newest or checkpoint, checkpoint.record
        trained_on_unwanted_data = _skips_behind(config, record) - _skips_behind(record.config, record)
        if not trained_on_unwanted_data:
            return checkpoint
    if newest:
        raise UserError(
            f"data.skip has a new range that starts before every checkpoint kept in {config.run.dir}. "
            "Skip later steps, or start a new run.dir."
        )
    return None


def with_settings_of(before: CheckpointMetadata, config: Config) -> Config:
    stored, now = before.config.flat(), config.flat()
    keys = {key for key in stored if RULES[key].sticky} - config.given
    if not config.train.micro_batch:
        keys.add("train.micro_batch")
    if "checkpoint.keep" in keys and keeps_more(config, before.config):
        keys.remove("checkpoint.keep")
    if kept := [as_override(key, stored[key]) for key in stored if key in keys and stored[key] != now[key]]:
        log.info("The run keeps its own %s. To change one, give it on the command line.", " ".join(kept))
    return with_stored(config, stored, keys)


def keeps_more(config: Config, other: Config) -> bool:
    """A config file can raise `checkpoint.keep`. Lowering it deletes checkpoints, so that takes an override."""
    keep, theirs = config.checkpoint.keep, other.checkpoint.keep
    return theirs is not None and (keep is None or keep > theirs)


def check_same_run(resumed: Checkpoint, run: Run) -> None:
    before, config = resumed.record, run.config
    changed = changes(before.config.flat(), config.flat())
    refused = [text for key, text in changed.items() if RULES[key].on_resume == "refuse"]
    forgotten_skips = _skips_behind(before.config, before) - _skips_behind(config, before)
    if forgotten_skips:
        refused.append(changed["data.skip"])
    split = changed.get("data.split") or changed.get("data.split_by")
    if not run.corpus.matches(before.data):
        refused.append(split or changed.get("data.train") or "data.train (its files have changed)")
    elif (valid := _validation_data(before, run)) and not (run.held_out and run.held_out.matches(valid)):
        refused.append(split or changed.get("data.valid") or "data.valid (its files have changed)")
    if difference := tokenizer_difference(resumed.tokenizer(), run.tokenizer):
        refused.append(f"data.tokenizer ({difference})")
    if refused:
        raise UserError(
            f"{config.run.dir} holds a run with other settings: {'; '.join(refused)}. Restore them to resume, or "
            "choose another run.dir. To go on from this run's weights there, set model.init_from to it."
        )
    for key, text in changed.items():
        if RULES[key].on_resume == "warn":
            log.warning("Resuming with a changed setting: %s.", text)


def _validation_data(before: CheckpointMetadata, run: Run) -> list[str]:
    """The identity of what the run has validated on. Version 1 recorded only paths, and files may have moved."""
    if before.valid_data is not None:
        return before.valid_data
    data = before.config.data
    if not data.valid or data.valid == run.config.data.valid:
        return []
    if not run.config.data.valid:
        return ["unknown"]
    try:
        corpus = validation_corpus(data, run.tokenizer, packing_spec(before.config))
    except UserError:
        return []
    return corpus.identity if corpus else []


def _skips_behind(config: Config, record: CheckpointMetadata) -> set[tuple[int, int]]:
    return {(first, last) for first, last in config.data.skip if first <= record.progress.step}
