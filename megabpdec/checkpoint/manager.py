"""A run's checkpoints: finding a whole one, and removing old ones."""

import fcntl
import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from megabpdec.checkpoint.format import CHECKSUMS, RECORD, TOKENIZER, Checkpoint, DamageError
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

DAMAGE_NOTE = "DAMAGED"
DRAFT = re.compile(r"\.(step|removed)-\d+(\.[0-9a-f]+)?\.partial")


class CheckpointManager:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def whole(self, dist_ctx: DistContext) -> Iterator[Checkpoint]:
        """The checkpoints that a run can resume from, newest first. Raises if there are only damaged ones."""
        problems, found = [], False
        for step in dist_ctx.all_gather_object(self.steps())[0]:
            checkpoint = Checkpoint(self.path(step))
            problem = _damage(checkpoint, dist_ctx, with_optimizer=True)
            if dist_ctx.is_main:  # the note keeps `prune` from removing the evidence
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
        for step in [step for step in older if self._is_ordinary(step)][keep - 1 :] if keep else []:
            try:
                self._retire(step)
            except BlockingIOError:
                log.info("%s is being read, so it stays until a later save.", self.path(step))
            except OSError as error:
                log.warning("Can't remove %s yet (%s). The next save tries again.", self.path(step), error)
        self.remove_drafts()

    def remove_drafts(self) -> None:
        """A failure costs only space, so it never ends a run. NFS can't remove a file that is open, for one."""
        for draft in self.folder.glob(".*.partial"):
            try:
                if DRAFT.fullmatch(draft.name):
                    shutil.rmtree(draft)
            except OSError as error:
                log.warning("Can't remove %s yet (%s). The next save tries again.", draft, error)

    def _retire(self, step: int) -> None:
        """Renames it to a draft, so that a half-removed checkpoint is never taken for a damaged one."""
        path = self.path(step)
        if foreign := _foreign_files(path):
            log.warning("%s is kept, because this run didn't write %s.", path, foreign[0])
            return
        with (path / CHECKSUMS).open("r+b") as file:  # NFS locks only what is open for writing
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # this disk has no locks
                pass
            path.rename(self.folder / f".removed-{step}.{uuid.uuid4().hex[:8]}.partial")

    def _is_ordinary(self, step: int) -> bool:
        """Neither damaged or unreadable, nor a milestone by the config that it was saved with."""
        if (self.path(step) / DAMAGE_NOTE).exists():
            return False
        try:
            return step not in Checkpoint(self.path(step)).record.config.checkpoint.milestones
        except UserError:
            return False


def _foreign_files(path: Path) -> list[Path]:
    """What the user put in a checkpoint's folder, or a link that stands in for it."""
    ours = {path / name for name in (CHECKSUMS, TOKENIZER, *Checkpoint(path).checksums())}
    return [path] if path.is_symlink() else sorted(set(path.rglob("*")) - ours)


def is_ours(path: Path) -> bool:
    """Whether this is a run's folder or a checkpoint."""
    history = CheckpointManager(path)
    is_stock = (path / "config.json").is_file() and not history.steps()  # other trainers have `checkpoints` too
    return is_checkpoint(path) or (history.folder.is_dir() and not is_stock)


def open_checkpoint(path: Path, step: int | None, dist_ctx: DistContext, with_optimizer: bool = False) -> Checkpoint:
    """A checkpoint by its own folder, by its run and step, or a run's newest. The run may be training."""
    if not is_ours(path):
        raise UserError(f"{path} is neither a run's folder nor a checkpoint.")
    others: list[int] = []
    if is_checkpoint(path):
        checkpoint = Checkpoint(path)
        problem = _damage(checkpoint, dist_ctx, with_optimizer, hold=True)
    else:
        checkpoint, problem, others = _open_in_run(path, step, dist_ctx, with_optimizer)
    if problem:
        advice = f" To use another, name its step: the run has {_listed(others)}." if others else ""
        raise UserError(problem + advice)
    if step not in (None, checkpoint.record.progress.step):
        raise UserError(f"{path} is step {checkpoint.record.progress.step}, not {step}. Name the run's folder instead.")
    return checkpoint


def _open_in_run(
    run: Path, step: int | None, dist_ctx: DistContext, with_optimizer: bool
) -> tuple[Checkpoint, str | None, list[int]]:
    """The checkpoint, any damage to it, and the run's other steps."""
    history = CheckpointManager(run)
    steps = dist_ctx.all_gather_object(history.steps())[0]
    while True:
        if not steps:
            raise UserError(f"The run {run} has no checkpoint yet.")
        if (chosen := step or steps[0]) not in steps:
            raise UserError(f"The run {run} hasn't kept step {step}. It has {_listed(steps)}.")
        checkpoint = Checkpoint(history.path(chosen))
        problem = _damage(checkpoint, dist_ctx, with_optimizer, hold=True)
        if not problem or chosen in (
            steps := dist_ctx.all_gather_object(history.steps())[0]
        ):  # or else it was pruned just now
            return checkpoint, problem, [other for other in steps if other != chosen]


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, sorted(steps)))


def is_checkpoint(path: Path) -> bool:
    return (path / RECORD).is_file() or (path / CHECKSUMS).is_file()


def _damage(checkpoint: Checkpoint, dist_ctx: DistContext, with_optimizer: bool, hold: bool = False) -> str | None:
    """The ranks share the reading."""
    problem = None
    try:
        if hold:
            checkpoint.hold(with_optimizer)
        checkpoint.verify(checkpoint.files(with_optimizer)[dist_ctx.rank :: dist_ctx.world_size])
    except DamageError as error:
        problem = str(error)
    return next(filter(None, dist_ctx.all_gather_object(problem)), None)
