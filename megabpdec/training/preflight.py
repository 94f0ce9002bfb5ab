"""Making a run's folder this job's alone, and checking that every rank sees it.

What can be refused without the hardware. `train` and `slurm` both ask.

Checking that every rank made the same run of its command: nodes can hold other files, or other hardware.
"""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megabpdec.checkpoint.format import RECORD
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.loading import BEFORE_THE_KEY, with_stored
from megabpdec.config.schema import in_steps
from megabpdec.data.blend import require_held_out
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.distributed.placement import check_tensor_groups
from megabpdec.errors import UserError
from megabpdec.training.resume import check_same_run, checkpoint_to_resume, with_settings_of
from megabpdec.training.run_dir import CONFIG, LOG, STATUS, arm_settings
from megabpdec.training.setup import Run, prepare
from megabpdec.utils.files import take_lock

log = logging.getLogger(__name__)


LOCK = ".lock"
BESIDE_A_RUN = (".yaml", ".yml", ".sh", ".sbatch", ".slurm", ".log", ".out", ".err")
SECONDS_TO_APPEAR = 60  # network disks show a new file late
SECONDS_FOR_A_LEASE = 180  # and keep a crashed machine's lock until its lease runs out


def holds_a_run(folder: Path) -> bool:
    """By what only we write. Other trainers have `checkpoints` and `status.json` too."""
    history = CheckpointManager(folder)
    stamped = [folder / STATUS, *(history.path(step) / RECORD for step in history.steps())]
    return any(path.is_file() and b'"megabpdec-' in _opening(path) for path in stamped)


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)


def require_unused(folder: Path) -> None:
    """For a new run. What a user or a scheduler puts there to start one may stay, since we never write to it."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"run.dir={folder} is a file. Choose a new or empty folder.")
    for path in sorted(folder.glob("[!.]*")):
        is_harmless = path.suffix in BESIDE_A_RUN and path.name not in (CONFIG, LOG) and path.is_file()
        is_empty = path.name == "lost+found" or not (any(path.iterdir()) if path.is_dir() else path.lstat().st_size)
        if not is_harmless and not is_empty and not holds_a_run(folder):  # which another job may just have begun
            raise UserError(f"run.dir={folder} holds {path.name}, and isn't a run's folder. Choose a new or empty one.")


@contextmanager
def claim_folder(folder: Path, dist_ctx: DistContext, is_new: bool = False) -> Iterator[None]:
    lock, busy = None, f"Another job is training in {folder}. Wait for it, or choose another run.dir."
    with dist_ctx.sync_errors():
        probe = folder / f".probe-{dist_ctx.all_gather_object(uuid.uuid4().hex)[0]}"
        if dist_ctx.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            # A batch job waits a while, since nobody is there to run it again.
            lock = take_lock(folder / LOCK, busy, SECONDS_FOR_A_LEASE * ("SLURM_JOB_ID" in os.environ))
            if is_new and CheckpointManager(folder).steps():
                raise UserError(
                    f"Another job trained in {folder} while this one started. Run this one again to resume."
                )
            probe.touch()
    try:
        with dist_ctx.sync_errors():
            _wait_for(probe, dist_ctx)
    finally:
        if dist_ctx.is_main:
            probe.unlink()
    try:
        yield
    finally:
        if lock:
            lock.close()


def _wait_for(probe: Path, dist_ctx: DistContext) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {dist_ctx.rank} can't see {probe.parent}. Put run.dir on a disk that all nodes share."
            )
        time.sleep(0.5)


MANY_EPOCHS = 100  # BERT made 40


def checked_run(config: Config, dist_ctx: DistContext, nodes: Sequence[str]) -> Run:
    """`nodes` names the node of each rank that will train."""
    if not holds_a_run(folder := Path(config.run.dir)):
        require_unused(folder)
    if resumed := checkpoint_to_resume(config, dist_ctx):
        run = prepare(with_settings_of(resumed.record, config), dist_ctx, resumed)
        check_same_run(resumed, run)
        if not resumed.record.config.data.has_held_out:  # it may have been added since
            require_held_out(run.corpus, run.held_out)
    elif planned := arm_settings(folder.parent):  # its study has checked it, perhaps under earlier defaults
        run = prepare(with_stored(config, planned, BEFORE_THE_KEY.keys() - config.given), dist_ctx)
    else:
        check_new_run(run := prepare(config, dist_ctx))
    check_parallel_dims(config.parallel, run.architecture, len(nodes))
    check_tensor_groups(config.parallel.tensor, nodes)
    warn_of_the_plan(run)
    return run


def check_new_run(run: Run) -> None:
    """A run that has begun goes on as it began, even if it wouldn't be accepted today."""
    require_held_out(run.corpus, run.held_out)
    optimizer = run.config.optimizer
    if optimizer.schedule == "wsd" and isinstance(optimizer.cooldown, int) and optimizer.cooldown == 1:
        raise UserError(
            "optimizer.cooldown=1 is one step, in which the rate doesn't fall. "
            "Write 1.0 for the whole run, or 0 for none."
        )


def warn_of_the_plan(run: Run) -> None:
    train = run.config.train
    if in_steps(run.config.optimizer.warmup, train.steps) > train.steps:
        log.warning("optimizer.warmup is longer than train.steps, so the rate never reaches optimizer.lr.")
    for name, share, source in run.corpus.entries():
        if (epochs := share * train.steps * train.global_batch / source.size) > MANY_EPOCHS:
            log.warning(
                "%s",
                f"train.steps={train.steps} would repeat {name} for {epochs:,.0f} epochs, and the model would "
                f"learn it by heart. One epoch is {train.steps / epochs:,.1f} steps. Lower train.steps, or add data.",
            )


def check_ranks_agree(run: Run, precision: str, kernel: str, dist_ctx: DistContext) -> None:
    facts = {key: value for key, value in run.config.flat().items() if not Config.change_rules()[key].between_ranks} | {
        "the training data": run.corpus.identity,
        "the validation data": run.held_out and run.held_out.identity,
        "the tokenizer": (run.tokenizer.fingerprint, run.tokenizer.roles),
        "the precision": precision,
    }
    everyone = dist_ctx.all_gather_object((facts, kernel))
    for rank, (theirs, _) in enumerate(everyone):
        if different := [name for name, value in everyone[0][0].items() if theirs.get(name) != value]:
            raise UserError(
                f"Ranks 0 and {rank} disagree on {', '.join(different)}. "
                "Give every node the same config and files, and set train.precision if their hardware differs."
            )
    if len(kernels := {name for _, name in everyone}) > 1:
        log.warning("The ranks use different attention kernels: %s.", ", ".join(sorted(kernels)))
