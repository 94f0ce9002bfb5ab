"""Which checkpoint a run goes on from, and whether its new settings allow that."""

import logging
from pathlib import Path

from megabpdec.checkpoint.format import Checkpoint, Record
from megabpdec.checkpoint.history import History
from megabpdec.config import Config
from megabpdec.config.overrides import changes
from megabpdec.errors import UserError
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

# Keys by prefix. The data and the tokenizer are compared by content, so their files may move.
FIXED = (
    "data.seq_len",
    "data.format",
    "data.short_share",
    "model.",
    "decoder.",
    "objective.",
    "train.global_batch",
    "optimizer.name",
    "run.seed",
)
FREE = ("model.kernels",)
ANNOUNCED = ("train.steps", "train.precision", "optimizer.")


def checkpoint_to_resume(config: Config, world: World) -> Checkpoint | None:
    """The newest whole one from before any newly skipped steps."""
    newest = None
    for checkpoint in History(Path(config.run.dir)).whole(world, with_optimizer=True, notes_damage=True):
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


def with_micro_batch_of(before: Record, config: Config) -> Config:
    """Unless it is set anew. Another would change the rounding, and a default may have changed since."""
    if config.train.micro_batch or not (kept := before.config.train.micro_batch):
        return config
    log.info("Resuming with the checkpoint's train.micro_batch=%s.", kept)
    return config.updated("train", micro_batch=kept)


def check_same_run(before: Record, now: Record) -> None:
    changed = changes(before.config.flat(), now.config.flat())
    refused = [text for key, text in changed.items() if key.startswith(FIXED) and key not in FREE]
    forgotten_skips = _skips_behind(before.config, before) - _skips_behind(now.config, before)
    if forgotten_skips:
        refused.append(changed["data.skip"])
    if before.data != now.data:
        refused.append(changed.get("data.split") or changed.get("data.train") or "data.train (its files have changed)")
    if before.tokenizer != now.tokenizer:
        refused.append(f"data.tokenizer (its fingerprint was {before.tokenizer}, now {now.tokenizer})")
    if refused:
        raise UserError(
            f"{now.config.run.dir} holds a run with other settings: {'; '.join(refused)}. Restore them to resume, or "
            "choose another run.dir. To go on from this run's weights there, set model.init_from to it."
        )
    for key, text in changed.items():
        if key.startswith(ANNOUNCED):
            log.warning("Resuming with a changed setting: %s.", text)


def _skips_behind(config: Config, record: Record) -> set[tuple[int, int]]:
    return {(first, last) for first, last in config.data.skip if first <= record.progress.step}
