"""The checks before a run's first step: its settings, its hardware, its folder, and that all ranks agree."""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megabpdec.checkpoint.format import METADATA_FILE
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.loading import with_stored
from megabpdec.config.migration import IMPLIED_IN_VERSION_1
from megabpdec.config.schema import in_steps
from megabpdec.data.blend import check_validation_overlap
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.distributed.placement import check_tensor_groups
from megabpdec.engine.hardware import AttentionKernel, choose_kernel, choose_precision
from megabpdec.errors import UserError
from megabpdec.training.ineffective_settings import warn_about_ineffective_settings
from megabpdec.training.metrics import check_trackers
from megabpdec.training.out_of_memory import check_model_can_fit
from megabpdec.training.resume import check_same_run, checkpoint_to_resume, with_family_of_arm, with_sticky_settings
from megabpdec.training.run_dir import CONFIG, LOG, STATUS, TILES_FILE, read_arm
from megabpdec.training.setup import Run, prepare, with_inherited_dropout
from megabpdec.utils.files import take_lock

log = logging.getLogger(__name__)

MANY_EPOCHS = 100  # BERT made 40
LOCK = ".lock"
HARMLESS_SUFFIXES = (".yaml", ".yml", ".sh", ".sbatch", ".slurm", ".log", ".out", ".err")
SECONDS_TO_APPEAR = 60  # network file systems show a new file late
SECONDS_FOR_A_LEASE = 180  # and they keep a crashed machine's lock until its lease runs out


def preflight(config: Config, dist_ctx: DistContext) -> tuple[Run, str, AttentionKernel]:
    """Every check, on the ranks that will train. Returns the run, its precision and its attention kernel."""
    with dist_ctx.sync_errors():
        check_trackers(config)
        run = checked_run(config, dist_ctx, dist_ctx.nodes)
        model, device = run.config.model, dist_ctx.device
        check_model_can_fit(run.config, run.architecture, dist_ctx)
        precision = choose_precision(run.config.train.precision, device)
        head_size, has_windows = run.architecture.head_size, bool(run.architecture.window)
        kernel = choose_kernel(model.kernels, device, head_size, precision, model.dropout, has_windows)
        _check_ranks_agree(run, precision, kernel.name, dist_ctx)
    return run, precision, kernel


def checked_run(config: Config, dist_ctx: DistContext, nodes: Sequence[str]) -> Run:
    """The checks that need no GPU, which `slurm` also makes on a login node. `nodes` names each rank's node."""
    folder = Path(config.run.dir)
    if not holds_a_run(folder):
        _require_unused(folder)
    arm = read_arm(folder.parent)
    config = with_family_of_arm(arm, config)
    if resumed := checkpoint_to_resume(config, dist_ctx):
        run = prepare(with_sticky_settings(resumed.metadata, config), dist_ctx, resumed)
        check_same_run(resumed, run)
        if not resumed.metadata.config.data.has_validation:  # validation data may have been added since
            check_validation_overlap(run.train_data, run.valid_data)
    elif arm.settings:  # the study has checked this run, perhaps under earlier defaults
        config = with_inherited_dropout(config, arm.settings["model.dropout"])
        run = prepare(with_stored(config, arm.settings, IMPLIED_IN_VERSION_1.keys() - config.given), dist_ctx)
    else:
        run = prepare(config, dist_ctx)
        check_new_run(run)
    check_parallel_dims(config.parallel, run.architecture, len(nodes))
    check_tensor_groups(config.parallel.tensor, nodes)
    warn_about_schedule(run)
    warn_about_ineffective_settings(run.config.with_given(config.given), run.architecture)
    return run


def check_new_run(run: Run) -> None:
    """The checks that a resumed run is spared: it continues as it began, even if it wouldn't be accepted today."""
    check_validation_overlap(run.train_data, run.valid_data)
    optimizer = run.config.optimizer
    if optimizer.schedule == "wsd" and isinstance(optimizer.cooldown, int) and optimizer.cooldown == 1:
        raise UserError("optimizer.cooldown=1 is one step of decay. Write 1.0 for the whole run, or 0 for no decay.")


def warn_about_schedule(run: Run) -> None:
    steps = run.config.train.steps
    if in_steps(run.config.optimizer.warmup, steps) > steps:
        log.warning("optimizer.warmup is longer than train.steps, so the learning rate never reaches optimizer.lr.")
    for name, share, dataset in run.train_data.entries():
        epochs = run.epochs(share, dataset.size)
        if epochs > MANY_EPOCHS:
            fact = f"train.steps={steps} would repeat {name} for {epochs:,.0f} epochs, and the model would memorize it"
            log.warning("%s. One epoch is %s steps. Lower train.steps, or add data.", fact, f"{steps / epochs:,.1f}")


def _check_ranks_agree(run: Run, precision: str, kernel: str, dist_ctx: DistContext) -> None:
    """A consistency check, since nodes can have different files or different hardware."""
    rules = Config.change_rules()
    facts = {name: value for name, value in run.config.flat().items() if not rules[name].between_ranks} | {
        "the training data": run.train_data.identity,
        "the validation data": run.valid_data and run.valid_data.identity,
        "the tokenizer": (run.tokenizer.fingerprint, run.tokenizer.rules, run.tokenizer.roles),
        "the teacher": run.teacher and run.teacher.fingerprint,
        "the precision": precision,
    }
    all_facts, kernels = zip(*dist_ctx.all_gather_object((facts, kernel)), strict=True)
    for rank, theirs in enumerate(all_facts):
        if different := [name for name, value in all_facts[0].items() if theirs.get(name) != value]:
            raise UserError(
                f"Ranks 0 and {rank} disagree on {', '.join(different)}. "
                "Give every node the same config and files, and set train.precision if their hardware differs."
            )
    if len(set(kernels)) > 1:
        log.warning("The ranks use different attention kernels: %s.", ", ".join(sorted(set(kernels))))


def holds_a_run(folder: Path) -> bool:
    """Looks for our format's stamp, since other trainers also write `checkpoints` and `status.json`."""
    manager = CheckpointManager(folder)
    for path in [folder / STATUS, *(manager.path(step) / METADATA_FILE for step in manager.steps())]:
        if path.is_file():
            with path.open("rb") as file:
                if b'"megabpdec-' in file.read(100):
                    return True
    return False


def _require_unused(folder: Path) -> None:
    """A new run's folder may hold the config, script and job log that started it, and tiles for it to use."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"run.dir={folder} is a file. Choose a new or empty folder.")
    for path in sorted(folder.glob("[!.]*")):
        is_never_written = path.suffix in HARMLESS_SUFFIXES and path.name not in (CONFIG, LOG)
        is_harmless = (is_never_written or path.name == TILES_FILE) and path.is_file()
        is_empty = path.name == "lost+found" or not (any(path.iterdir()) if path.is_dir() else path.lstat().st_size)
        if not is_harmless and not is_empty and not holds_a_run(folder):  # another job may just have started one
            raise UserError(f"run.dir={folder} holds {path.name}, and isn't a run's folder. Choose a new or empty one.")


@contextmanager
def claim_folder(folder: Path, dist_ctx: DistContext, is_new: bool = False) -> Iterator[None]:
    """Locks a run's folder against other jobs, and checks that every rank can see it."""
    busy = f"Another job is training in {folder}. Wait for it, or choose another run.dir."
    patience = SECONDS_FOR_A_LEASE if "SLURM_JOB_ID" in os.environ else 0  # nobody is there to rerun a batch job
    with ExitStack() as lock:
        with ExitStack() as cleanup:
            with dist_ctx.sync_errors():
                marker = folder / f".probe-{dist_ctx.all_gather_object(uuid.uuid4().hex)[0]}"
                if dist_ctx.is_main:
                    folder.mkdir(parents=True, exist_ok=True)
                    lock.enter_context(take_lock(folder / LOCK, busy, patience))
                    if is_new and CheckpointManager(folder).steps():
                        raise UserError(f"Another job trained in {folder} while this one started. Run again to resume.")
                    marker.touch()
                    cleanup.callback(marker.unlink)
            with dist_ctx.sync_errors():
                deadline = time.monotonic() + SECONDS_TO_APPEAR
                while not marker.exists():
                    if time.monotonic() > deadline:
                        raise UserError(f"Rank {dist_ctx.rank} can't see {folder}. Put run.dir on a shared disk.")
                    time.sleep(0.5)
        yield
