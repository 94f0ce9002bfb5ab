"""A run's checkpoints: finding a whole one, and removing old ones."""

import logging
import re
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from megabpdec.checkpoint.format import CHECKSUMS, RECORD, Checkpoint, DamageError
from megabpdec.errors import UserError
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

DAMAGE_NOTE = "DAMAGED"


class History:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def whole(self, world: World, with_optimizer: bool, notes_damage: bool = False) -> Iterator[Checkpoint]:
        """The undamaged checkpoints, newest first. Raises if there are only damaged ones."""
        problems, found = [], False
        for step in world.exchange(self.steps())[0]:
            checkpoint = Checkpoint(self.path(step))
            problem = _damage(checkpoint, world, with_optimizer)
            if notes_damage and world.is_main:  # the note keeps `prune` from removing the evidence
                (checkpoint.path / DAMAGE_NOTE).unlink(missing_ok=True)
                if problem:
                    (checkpoint.path / DAMAGE_NOTE).write_text(problem + "\n")
            if problem:
                problems.append(problem)
                continue
            while problems:
                log.warning("%s It is left in place, and an earlier one is used.", problems.pop(0))
            found = True
            yield checkpoint
        if problems and not found:
            raise UserError(f"{problems[0]} The run has no whole one. Restore it from a copy, or start a new run.dir.")

    def set_aside(self, step: int, reason: str) -> None:
        """Free a step's name, and lose nothing."""
        path = self.path(step)
        names = (path.with_name(f"{path.name}.{reason}{f'-{number}' if number else ''}") for number in count())
        new_path = path.rename(next(name for name in names if not name.exists()))
        log.warning("Renamed %s to %s.", path, new_path.name)

    def go_back_to(self, step: int) -> None:
        """Take later checkpoints out of the run's history, and a dead job's drafts off the disk.

        Damaged checkpoints stay where they are.
        """
        self.remove_drafts()
        for later in self.steps():
            if later > step and not (self.path(later) / DAMAGE_NOTE).exists():
                self.set_aside(later, "superseded")

    def prune(self, newest: int, keep: int | None, milestones: list[int]) -> None:
        """Only ever removes checkpoints older than `newest`, which has just been written."""
        older = [step for step in self.steps() if step < newest and step not in milestones]
        for step in [step for step in older if keep and self._is_ordinary(step)][(keep or 1) - 1 :]:
            # Renamed first, so that a half-removed checkpoint is never taken for a damaged one.
            self.path(step).rename(self.folder / f".removed-{step}.partial")
        self.remove_drafts()

    def remove_drafts(self) -> None:
        for draft in self.folder.glob(".*.partial"):
            shutil.rmtree(draft)

    def _is_ordinary(self, step: int) -> bool:
        """Neither damaged or unreadable, nor a milestone by the config that it was saved with."""
        if (self.path(step) / DAMAGE_NOTE).exists():
            return False
        try:
            return step not in Checkpoint(self.path(step)).record.config.checkpoint.milestones
        except UserError:
            return False


def is_ours(path: Path) -> bool:
    """Whether this is a run's folder or a checkpoint."""
    history = History(path)
    is_stock = (path / "config.json").is_file() and not history.steps()  # other trainers have `checkpoints` too
    return _is_checkpoint(path) or (history.folder.is_dir() and not is_stock)


def open_checkpoint(path: Path, step: int | None, world: World, with_optimizer: bool = False) -> Checkpoint:
    """A checkpoint by its own folder, by its run and step, or a run's newest whole one."""
    if not is_ours(path):
        raise UserError(f"{path} is neither a run's folder nor a checkpoint.")
    history = History(path)
    if not _is_checkpoint(path):
        if not (steps := history.steps()):
            raise UserError(f"The run {path} has no checkpoint yet.")
        if step is None:
            return next(history.whole(world, with_optimizer))
        if step not in steps:
            raise UserError(f"The run {path} hasn't kept step {step}. It has {', '.join(map(str, sorted(steps)))}.")
        path = history.path(step)
    checkpoint = Checkpoint(path)
    if problem := _damage(checkpoint, world, with_optimizer):
        raise UserError(problem)
    if step not in (None, checkpoint.record.progress.step):
        raise UserError(f"{path} is step {checkpoint.record.progress.step}, not {step}. Name the run's folder instead.")
    return checkpoint


def _is_checkpoint(path: Path) -> bool:
    return (path / RECORD).is_file() or (path / CHECKSUMS).is_file()


def _damage(checkpoint: Checkpoint, world: World, with_optimizer: bool) -> str | None:
    """The ranks share the reading."""
    problem = None
    try:
        checkpoint.verify(checkpoint.files(with_optimizer)[world.rank :: world.size])
    except DamageError as error:
        problem = str(error)
    return next(filter(None, world.exchange(problem)), None)
