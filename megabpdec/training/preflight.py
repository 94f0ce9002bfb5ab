"""The checks before a run's first step: its settings, its hardware, its folder, and that all ranks agree."""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from megabpdec.checkpoint.format import METADATA_FILE
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.fields import in_steps
from megabpdec.config.loading import with_stored
from megabpdec.config.migration import IMPLIED_IN_VERSION_1
from megabpdec.config.names import split_phase
from megabpdec.config.phases import in_phase
from megabpdec.data.blend import check_validation_overlap
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.distributed.placement import check_tensor_groups
from megabpdec.engine.hardware import AttentionKernel, choose_compilation, choose_kernel, choose_precision
from megabpdec.errors import UserError
from megabpdec.training.ineffective_settings import warn_about_ineffective_phases
from megabpdec.training.initial_state import hint_at_higher_theta
from megabpdec.training.metrics import check_trackers
from megabpdec.training.out_of_memory import (
    check_micro_batch_fits,
    check_model_can_fit,
    for_memory_estimate,
    micro_batch_setting,
)
from megabpdec.training.resume import check_same_run, checkpoint_to_resume, with_family_of_arm, with_sticky_settings
from megabpdec.training.run import Run
from megabpdec.training.run_dir import CONFIG, LOG, STATUS, TILES_FILE, read_arm
from megabpdec.training.setup import prepare, with_inherited_dropout
from megabpdec.utils.files import take_lock

log = logging.getLogger(__name__)

MANY_EPOCHS = 100  # BERT made 40
LOCK = ".lock"
HARMLESS_SUFFIXES = (".yaml", ".yml", ".sh", ".sbatch", ".slurm", ".log", ".out", ".err")
SECONDS_TO_APPEAR = 60  # network file systems show a new file late
SECONDS_FOR_A_LEASE = 180  # and they keep a crashed machine's lock until its lease runs out


def preflight(config: Config, dist_ctx: DistContext) -> tuple[Run, str]:
    """Every check of every phase that is still to come, on the ranks that will train. Also returns the precision."""
    with dist_ctx.sync_errors():
        check_trackers(config)
        run = checked_run(config, dist_ctx, dist_ctx.nodes)
        precision, kernels = choose_precision(run.config.train.precision, dist_ctx.device), []
        for phase in run.each_phase()[run.index :]:
            with in_phase(phase.name):
                check_model_can_fit(phase.config, phase.architecture, dist_ctx)
                kernels.append(kernel_of(phase, dist_ctx, precision))
        _check_ranks_agree(run, precision, kernels[0].name, dist_ctx)

    is_resumed = run.start.progress.step > 0
    for index, kernel in enumerate(kernels, run.index):
        phase = run.in_phase(index)
        for_memory = for_memory_estimate(phase.config, kernel.attend)
        setting = micro_batch_setting(for_memory, phase.architecture, dist_ctx, precision, is_resumed)
        if setting and not phase.config.train.micro_batch:
            run = run.with_micro_batch(setting)
        elif index > run.index:  # what the first step would show of the present phase
            with dist_ctx.sync_errors(), in_phase(phase.name):
                choose_compilation(for_memory.train.compile, for_memory.parallel.zero, dist_ctx.device, kernel)
                check_micro_batch_fits(for_memory, phase.architecture, dist_ctx, precision)
    return run, precision


def kernel_of(run: Run, dist_ctx: DistContext, precision: str) -> AttentionKernel:
    """The attention kernel of the run's present phase."""
    model, architecture = run.config.model, run.architecture
    features = bool(architecture.window), architecture.relative_terms
    return choose_kernel(model.kernels, dist_ctx.device, architecture.head_size, precision, model.dropout, *features)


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
        if run.recipe.phases or not resumed.metadata.config.data.has_validation:  # data may have been added since
            _check_held_out(run)
        if run.config.checkpoint.best_metric != resumed.metadata.config.checkpoint.best_metric:
            run.start.progress.best = []
    elif arm.settings:  # the study has checked this run, perhaps under earlier defaults
        config = with_inherited_dropout(config, arm.settings["model.dropout"])
        run = prepare(with_stored(config, arm.settings, IMPLIED_IN_VERSION_1.keys() - config.given), dist_ctx)
    else:
        run = prepare(config, dist_ctx)
        check_new_run(run)
    for phase in run.phases[run.index :]:
        with in_phase(phase.name):
            check_parallel_dims(phase.config.parallel, phase.architecture, len(nodes))
            check_tensor_groups(phase.config.parallel.tensor, nodes)
    _check_best_metric(run)
    warn_about_schedule(run)
    warn_about_ineffective_phases(run, config.given, resumed.metadata.recipe.flat() if resumed else {})
    return run


def check_new_run(run: Run) -> None:
    """The checks that a resumed run is spared: it continues as it began, even if it wouldn't be accepted today."""
    _check_held_out(run)
    for old, new in pairwise(run.phases):
        name = f"In the phase {old.name}, the model"
        hint_at_higher_theta(name, old.architecture, old.config.data.seq_len, new.config, new.architecture)
    for phase in run.timeline.phases:
        optimizer = phase.settings.config.optimizer
        if optimizer.schedule == "wsd" and isinstance(optimizer.cooldown, int) and optimizer.cooldown == 1:
            with in_phase(phase.settings.name):
                raise UserError(
                    "optimizer.cooldown=1 is one step of decay. Write 1.0 for the whole run, or 0 for no decay."
                )


def _check_held_out(run: Run) -> None:
    """What any phase validates on, no phase may train on."""
    for phase in run.phases:
        with in_phase(phase.name):
            check_validation_overlap(phase.train_data, phase.valid_data, [each.train_data for each in run.phases])


def _check_best_metric(run: Run) -> None:
    last = run.phases[-1]  # whose ranking is the one that stays
    config = last.config
    if config.checkpoint.keep_best and not (last.valid_data and config.train.validate_every):
        with in_phase(last.name):
            raise UserError(
                "checkpoint.keep_best needs validation: data.valid or data.split, and train.validate_every."
            )
    is_undefined = config.checkpoint.best_metric in ("valid_export_loss", "valid_encoder_loss")
    if config.checkpoint.keep_best and config.decoder.rules.is_seq2seq and is_undefined:
        raise UserError(
            f"An encoder-decoder has no {config.checkpoint.best_metric}. Set checkpoint.best_metric=valid_loss."
        )


def warn_about_schedule(run: Run) -> None:
    for phase in run.each_phase():
        steps, span = phase.plan.steps, run.timeline.lr_spans[phase.index]
        budget = phase.plan.settings.config.train.budget
        length = f"the phase {phase.name}" if phase.name else f"train.{budget.unit}"
        if steps.start == span.start and in_steps(phase.config.optimizer.warmup, len(span)) > len(span):
            log.warning("optimizer.warmup is longer than %s, so the learning rate never reaches optimizer.lr.", length)
        if steps.start == span.start > 1 and not phase.config.optimizer.warmup:
            before, after = run.in_phase(phase.index - 1).lr(steps.start - 1), phase.lr(steps.start)
            if after > 1.5 * before:
                jump = f"The learning rate jumps from {before:.3g} to {after:.3g} when {length} begins"
                log.warning("%s. Give the phase before optimizer.schedule=constant, or this one a warm-up.", jump)
        if phase.plan.batch.rampup_steps > len(steps):
            log.warning("train.batch_rampup is longer than %s, so the batch doesn't grow to its full size.", length)
        for name, share, dataset in phase.train_data.entries():
            epochs = phase.epochs(share, dataset.size)
            if epochs > MANY_EPOCHS:
                subject = f"The phase {phase.name}" if phase.name else f"{length}={budget.value}"
                fact = f"{subject} would repeat {name} for {epochs:,.0f} epochs, and the model would memorize it"
                one_epoch = f"One epoch is {len(steps) / epochs:,.1f} steps"
                log.warning("%s. %s. Lower train.%s, or add data.", fact, one_epoch, budget.unit)


def _check_ranks_agree(run: Run, precision: str, kernel: str, dist_ctx: DistContext) -> None:
    """A consistency check, since nodes can have different files or different hardware."""
    rules = Config.change_rules()
    facts = {
        name: value for name, value in run.recipe.flat().items() if not rules[split_phase(name)[1]].between_ranks
    } | {
        "the training data": [phase.train_data.identity for phase in run.phases],
        "the validation data": [phase.valid_data and phase.valid_data.identity for phase in run.phases],
        "the steps": [(phase.steps, phase.batch) for phase in run.timeline.phases],
        "the tokenizer": (run.tokenizer.fingerprint, run.tokenizer.rules, run.tokenizer.roles),
        "the teacher": [phase.teacher and phase.teacher.fingerprint for phase in run.phases],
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
                wait_until_visible(marker, folder, dist_ctx)
        yield


def wait_until_visible(path: Path, folder: Path, dist_ctx: DistContext) -> None:
    """`path` is what rank 0 has just written into the run's folder."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            raise UserError(f"Rank {dist_ctx.rank} can't see {folder}. Put run.dir on a shared disk.")
        time.sleep(0.5)
