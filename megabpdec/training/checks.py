"""What can be refused without the hardware. `train` and `slurm` both ask."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megabpdec.config import Config
from megabpdec.config.overrides import with_stored
from megabpdec.config.schema.fields import in_steps
from megabpdec.config.upgrade import BEFORE_THE_KEY
from megabpdec.data.corpus import require_held_out
from megabpdec.errors import UserError
from megabpdec.parallel.layout import check_layout
from megabpdec.parallel.placement import check_tensor_groups
from megabpdec.parallel.world import World
from megabpdec.training.arm import arm_settings
from megabpdec.training.folder import holds_a_run, require_unused
from megabpdec.training.resume import check_same_run, checkpoint_to_resume, with_settings_of
from megabpdec.training.run import Run, prepare

log = logging.getLogger(__name__)

MANY_EPOCHS = 100  # BERT made 40


def checked_run(config: Config, world: World, nodes: Sequence[str]) -> Run:
    """`nodes` names the node of each rank that will train."""
    if not holds_a_run(folder := Path(config.run.dir)):
        require_unused(folder)
    if resumed := checkpoint_to_resume(config, world):
        run = prepare(with_settings_of(resumed.record, config), world, resumed)
        check_same_run(resumed, run)
        if not resumed.record.config.data.has_held_out:  # it may have been added since
            require_held_out(run.corpus, run.held_out)
    elif planned := arm_settings(folder.parent):  # its study has checked it, perhaps under earlier defaults
        run = prepare(with_stored(config, planned, BEFORE_THE_KEY.keys() - config.given), world)
    else:
        check_new_run(run := prepare(config, world))
    check_layout(config.parallel, run.architecture, len(nodes))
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
