"""The `score` job: scores a run's checkpoints, in a process of its own, while the run trains or afterwards.

Each score is written atomically as soon as it is known, and the job skips what is stored. So it can be killed at any
time. The newest checkpoint goes first, since its scores are the ones that the user is waiting for.
"""

import logging
import shutil
import time
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import DAMAGE_NOTE, CheckpointManager, open_checkpoint
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError, one_line
from megabpdec.finetune.models import open_base_model
from megabpdec.finetune.settings import inherited
from megabpdec.scoring.stored import SCORES_FORMAT, RunScores, ScoringPlan, TaskPlan, decimals, describe_score, is_loss
from megabpdec.scoring.tasks import DATA_PATH, check_run, plan_task, recipe_of, score_task
from megabpdec.scoring.trackers import send_scores
from megabpdec.training.run_dir import SCORES, scores_of_step, state_of
from megabpdec.utils.files import take_lock
from megabpdec.utils.logging import table_lines

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 5
FOR_EVER = -1


def with_tasks(
    plan: ScoringPlan,
    tasks: Mapping[str, Sequence[str]],
    folders: Sequence[Path],
    backends: Collection[tokenizers.Tokenizer],
) -> ScoringPlan:
    """Checks tasks that come from `with_plain_names`, and adds them to the plan. Each replaces any of its name."""
    planned = {task: plan_task(task, overrides, folders, backends) for task, overrides in tasks.items()}
    recipes = {task: recipe_of(task, each) for task, each in planned.items()}
    return plan.model_copy(update={"tasks": plan.tasks | planned, "recipes": plan.recipes | recipes})


def add_tasks(run: Path, tasks: Mapping[str, Sequence[str]], folders: Sequence[Path]) -> None:
    """A task that the run has already keeps its settings and its data, except for those that are given."""
    checkpoint, before = open_checkpoint(run, None, DistContext()), RunScores.read(run)
    check_run(checkpoint.metadata.config, checkpoint.metadata.architecture, tasks)
    plan = before.plan if before.plan.tasks else ScoringPlan(track=list(checkpoint.metadata.config.run.track))
    earlier = {
        task: [*([] if folders else [f"{DATA_PATH}={each.data}"]), *each.overrides] for task, each in plan.tasks.items()
    }
    tasks = {task: [*inherited(earlier.get(task, []), overrides), *overrides] for task, overrides in tasks.items()}
    plan = with_tasks(plan, tasks, folders, [checkpoint.tokenizer.backend])
    warn_of_replaced_scores(before, plan)
    RunScores(run, plan).write_plan()


def warn_of_replaced_scores(before: RunScores, plan: ScoringPlan) -> None:
    for task, scores in before.by_task().items():
        if scores and plan.recipes.get(task) != before.plan.recipes[task]:
            log.warning(
                f"The task {task} has changed or is gone, so its earlier scores are no longer shown. They stay in "
                f"{before.run / SCORES}, and count again if you restore the task."
            )


def unscored_steps(scores: RunScores) -> list[int]:
    """Those that have a checkpoint, newest first."""
    manager = CheckpointManager(scores.run)
    return [
        step for step in manager.steps() if scores.unscored(step) and not (manager.path(step) / DAMAGE_NOTE).exists()
    ]


def score_checkpoints(run: Path, follow: bool = False) -> list[str]:
    """Waits for any other scorer, then does what is left. Returns a message for each score that failed.

    With `follow`, it also waits for new checkpoints, until the run has finished.
    """
    if not RunScores.read(run).plan.tasks:
        raise UserError(f"{run} has no tasks to score. List some, as in tasks=similarity --data glue.")
    failures: dict[tuple[int, str], str] = {}
    scratch = run / SCORES / ".exports"
    with take_lock(run / SCORES / ".lock", f"A job on another machine is scoring {run}. Wait for it.", FOR_EVER):
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed scorer left
        scratch.mkdir(exist_ok=True)
        send_scores(RunScores.read(run))  # likewise
        while True:
            is_finished = state_of(run) == "finished"  # before looking for checkpoints, or it may miss the last
            scores = RunScores.read(run)
            left = {
                step: [task for task in scores.unscored(step) if (step, task) not in failures]
                for step in unscored_steps(scores)
            }
            step = next((step for step in left if left[step]), None)
            if step is not None:
                failures |= {
                    (step, task): text for task, text in _score_step(scores, step, left[step], scratch).items()
                }
                send_scores(scores)
            elif follow and not is_finished:
                time.sleep(SECONDS_BETWEEN_LOOKS)
            else:
                return list(failures.values())


def _score_step(scores: RunScores, step: int, tasks: list[str], scratch: Path) -> dict[str, str]:
    """Returns a message for each task that failed. The others go on without it."""
    path, folder, failures = CheckpointManager(scores.run).path(step), scores_of_step(scores.run, step), {}

    def fail(task: str, error: Exception) -> None:
        failures[task] = f"{task} at step {step:,} failed: {one_line(error)}"
        log.warning("%s", failures[task])
        if not isinstance(error, UserError | OSError):
            traceback.print_exception(error)

    # A run that goes back to an earlier step renames this folder, and with it the marker.
    folder.mkdir(exist_ok=True)
    marker = folder / ".scoring"
    marker.touch()
    try:
        tokens = Checkpoint(path).metadata.progress.tokens
        with open_base_model(str(path), DistContext(), scratch) as base:
            for task in tasks:
                log.info("Scoring %s at step %s.", task, f"{step:,}")
                try:
                    found = _score(task, base.hf_path, scores.plan.tasks[task], scores.plan.recipes[task])
                except Exception as error:  # such as a full GPU, which would stop every later scorer at this task too
                    fail(task, error)
                    continue
                if not marker.exists():
                    break
                facts = {"step": step, "trained_tokens": tokens, "model_checksum": base.checksum}
                SCORES_FORMAT.write(scores.file(step, task), found | facts)
                log.info("%s at step %s: %.3f (%s).", task, f"{step:,}", found["score"], describe_score(found))
    except (UserError, OSError) as error:
        for task in tasks if path.exists() else ():  # otherwise it was pruned just now, and the run has said so
            fail(task, error)
    marker.unlink(missing_ok=True)
    return failures


def _score(task: str, model: str, plan: TaskPlan, recipe: str) -> dict[str, Any]:
    if recipe_of(task, plan) != recipe:
        raise UserError(
            f"The files in {plan.data} have changed, so new scores wouldn't be comparable with the earlier ones. "
            f"Restore them, or begin anew with `megabpdec score RUN tasks={task}`."
        )
    return score_task(task, model, plan)


def score_lines(by_task: Mapping[str, list[dict[str, Any]]]) -> Iterator[str]:
    """A table with a row for each step."""
    by_step = {task: {each["step"]: each["score"] for each in scores} for task, scores in by_task.items()}
    steps = sorted({step for scores in by_step.values() for step in scores})

    def cell(task: str, step: int) -> str:
        return f"{by_step[task][step]:.{decimals(is_loss(task))}f}" if step in by_step[task] else "-"

    yield from table_lines(
        ["Step", *by_task], ([f"{step:,}", *(cell(task, step) for task in by_task)] for step in steps)
    )
    yield ""
    yield from (f"{task}: {describe_score(scores[-1])}." for task, scores in by_task.items() if scores)
