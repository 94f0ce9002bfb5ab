"""A run's checkpoints: finding a valid one to resume from or to open, and pruning old ones."""

import fcntl
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from megabpdec.checkpoint.format import CHECKSUMS_FILE, METADATA_FILE, TOKENIZER, Checkpoint, DamageError
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

DAMAGE_NOTE = "DAMAGED"
TEMPORARY_FOLDER = re.compile(r"\.(step|removed)-\d+(\.[0-9a-f]+)?\.partial")  # being written, or being removed


class CheckpointManager:
    """The folder `checkpoints` of a run."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def valid_checkpoints(self, dist_ctx: DistContext) -> Iterator[Checkpoint]:
        """The checkpoints that the run can resume from, newest first. Raises if there are only damaged ones."""
        problems, found = [], False
        for step in dist_ctx.all_gather_object(self.steps())[0]:
            checkpoint = Checkpoint(self.path(step))
            problem = _find_damage(checkpoint, dist_ctx, with_optimizer=True)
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
            advice = "Restore one from a copy, or start a new run.dir."
            raise UserError(f"{problems[0]} The run has no valid checkpoint. {advice}")

    def set_aside(self, step: int, reason: str) -> None:
        """Rename a step's checkpoint to end in `reason`, which frees its name and deletes nothing."""
        path = self.path(step)
        candidates = (path.with_suffix(f".{reason}-{number}" if number else f".{reason}") for number in count())
        new_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        log.warning("Renamed %s to %s.", path, new_path.name)

    def go_back_to(self, step: int) -> None:
        """Before resuming from `step`: set later checkpoints aside, unless damaged, and clean up after a dead job."""
        self.remove_temporary()
        for later in self.steps():
            if later > step and not (self.path(later) / DAMAGE_NOTE).exists():
                self.set_aside(later, "superseded")

    def prune(
        self, newest: int, keep: int | None, protected: list[int], spare: Callable[[list[int]], list[int]] | None = None
    ) -> None:
        """Keep `keep` checkpoints, or all if None. Removes only ones older than `newest`, which was just written.

        `spare` is shown the steps that would be removed, and returns those that should stay until a later save.
        """
        older = [step for step in self.steps() if step < newest and step not in protected]
        surplus = [step for step in older if self._may_prune(step)][keep - 1 :] if keep else []
        spared = spare(surplus) if spare else []
        for step in (step for step in surplus if step not in spared):
            try:
                self._mark_for_removal(step)
            except BlockingIOError:
                log.info("%s is being read, so it stays until a later save.", self.path(step))
            except OSError as error:
                log.warning("Can't remove %s yet (%s). The next save tries again.", self.path(step), error)
        self.remove_temporary()

    def remove_temporary(self) -> None:
        """A failure costs only disk space, so it never ends a run. NFS, for one, can't remove a file that is open."""
        for folder in self.folder.glob(".*.partial"):
            try:
                if TEMPORARY_FOLDER.fullmatch(folder.name):
                    shutil.rmtree(folder)
            except OSError as error:
                log.warning("Can't remove %s yet (%s). The next save tries again.", folder, error)

    def _may_prune(self, step: int) -> bool:
        """Not if it is damaged or unreadable, or a milestone by the config that it was saved with."""
        if (self.path(step) / DAMAGE_NOTE).exists():
            return False
        try:
            return step not in Checkpoint(self.path(step)).metadata.config.checkpoint.milestones
        except UserError:
            return False

    def _mark_for_removal(self, step: int) -> None:
        """Give the checkpoint a temporary name, so that a half-removed one is never taken for a damaged one."""
        path = self.path(step)
        foreign = _foreign_files(path)
        if foreign:
            log.warning("%s is kept, because this run didn't write %s.", path, foreign[0])
            return
        with (path / CHECKSUMS_FILE).open("r+b") as file:  # NFS locks only what is open for writing
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # a reader holds it
                raise
            except OSError:  # this disk has no locks
                pass
            path.rename(self.folder / f".removed-{step}.{uuid.uuid4().hex[:8]}.partial")


def _foreign_files(path: Path) -> list[Path]:
    """The files that the user put in a checkpoint's folder, or the folder itself if it is a link."""
    written = {path / name for name in (CHECKSUMS_FILE, TOKENIZER, *Checkpoint(path).checksums())}
    return [path] if path.is_symlink() else sorted(set(path.rglob("*")) - written)


def is_checkpoint(path: Path) -> bool:
    return (path / METADATA_FILE).is_file() or (path / CHECKSUMS_FILE).is_file()


def is_run_or_checkpoint(path: Path) -> bool:
    manager = CheckpointManager(path)
    is_hf_model = (path / "config.json").is_file() and not manager.steps()  # other trainers have `checkpoints` too
    return is_checkpoint(path) or (manager.folder.is_dir() and not is_hf_model)


def open_checkpoint(path: Path, step: int | None, dist_ctx: DistContext, with_optimizer: bool = False) -> Checkpoint:
    """Verify and hold the checkpoint at `path`, or a run's checkpoint of `step` (by default the newest)."""
    if not is_run_or_checkpoint(path):
        raise UserError(f"{path} is neither a run's folder nor a checkpoint.")
    other_steps: list[int] = []
    if is_checkpoint(path):
        checkpoint = Checkpoint(path)
        problem = _find_damage(checkpoint, dist_ctx, with_optimizer, hold=True)
    else:
        checkpoint, problem, other_steps = _open_in_run(path, step, dist_ctx, with_optimizer)
    if problem:
        advice = f" To use another, name its step: the run has {_list_steps(other_steps)}." if other_steps else ""
        raise UserError(problem + advice)
    saved_step = checkpoint.metadata.progress.step
    if step not in (None, saved_step):
        raise UserError(f"{path} is step {saved_step}, not {step}. Name the run's folder instead.")
    return checkpoint


def _open_in_run(
    run: Path, step: int | None, dist_ctx: DistContext, with_optimizer: bool
) -> tuple[Checkpoint, str | None, list[int]]:
    """The checkpoint, any damage to it, and the run's other steps. The run may be training, and pruning, meanwhile."""
    manager = CheckpointManager(run)
    steps = dist_ctx.all_gather_object(manager.steps())[0]
    while True:
        if not steps:
            raise UserError(f"The run {run} has no checkpoint yet.")
        chosen = step or steps[0]
        if chosen not in steps:
            raise UserError(f"The run {run} hasn't kept step {step}. It has {_list_steps(steps)}.")
        checkpoint = Checkpoint(manager.path(chosen))
        problem = _find_damage(checkpoint, dist_ctx, with_optimizer, hold=True)
        if problem:
            steps = dist_ctx.all_gather_object(manager.steps())[0]
        if chosen in steps:  # otherwise it wasn't damaged but pruned just now, so choose again
            return checkpoint, problem, [other for other in steps if other != chosen]


def _list_steps(steps: list[int]) -> str:
    return ", ".join(map(str, sorted(steps)))


def _find_damage(checkpoint: Checkpoint, dist_ctx: DistContext, with_optimizer: bool, hold: bool = False) -> str | None:
    """What is wrong with the checkpoint, if anything. Each rank verifies a share of the files, and all get to know."""
    problem = None
    try:
        if hold:
            checkpoint.hold(with_optimizer)
        checkpoint.verify(checkpoint.files(with_optimizer)[dist_ctx.rank :: dist_ctx.world_size])
    except DamageError as error:
        problem = str(error)
    return next(filter(None, dist_ctx.all_gather_object(problem)), None)
