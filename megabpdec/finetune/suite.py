"""GLUE's nine tasks in one job, each with a folder of its own."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant
from megabpdec.finetune.job import ALONE, evaluate, finetune_from, require_writable
from megabpdec.finetune.results import Result, read_record
from megabpdec.finetune.settings import load_settings
from megabpdec.finetune.splits import find_files, task_folder
from megabpdec.finetune.start import Start, open_start
from megabpdec.finetune.tasks import GLUE, Task
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)


def finetune_glue(
    model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> dict[str, Result]:
    """Tasks that the same command has finished are not trained again."""
    with open_start(model, world) as start:
        with world.together():
            tasks = _tasks_in(data)
            for task in tasks:
                find_files(task, data, ["train", "dev"])
            done = {
                task.name: _finished(task, start, data, output, overrides) for task in tasks if output and world.is_main
            }
        done = world.exchange(done)[0]
        return {
            task.name: done.get(task.name)
            or finetune_from(start, task.name, data, _within(output, task), overrides, world)
            for task in tasks
        }


def evaluate_glue(
    models: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> dict[str, dict[str, float]]:
    """`models` is the output of `finetune_glue`."""
    with world.together():
        tasks = _tasks_in(data)
        if missing := [task.name for task in tasks if not Path(models, task.name).is_dir()]:
            raise UserError(f"{models} has no model for {missing[0]}. Give --model the output of `finetune glue`.")
        require_writable(output, world)
    with atomic(output) if output and world.is_main else nullcontext(output) as draft:  # only the main rank writes
        return {
            task.name: evaluate(task.name, str(Path(models, task.name)), data, _within(draft, task), overrides, world)
            for task in tasks
        }


def _within(output: Path | None, task: Task) -> Path | None:
    return output / task.name if output else None


def _tasks_in(data: Path) -> list[Task]:
    tasks = [task for task in GLUE if data.is_dir() and task_folder(task, data)]
    if not tasks:
        raise UserError(f"{data} holds no GLUE task. Give --data the folder that holds CoLA, SST-2 and the others.")
    if missing := [task.name for task in GLUE if task not in tasks]:
        log.warning("%s has no folder for %s, so the average is over the other tasks.", data, ", ".join(missing))
    return tasks


def _finished(task: Task, start: Start, data: Path, output: Path, overrides: Sequence[str]) -> Result | None:
    folder = output / task.name
    if (record := read_record(folder)) is None:
        require_vacant(folder)
        return None
    asked = {"model": start.name, **start.identity, "data": str(data.resolve())}
    asked |= load_settings(overrides, task.usual).flat()
    for key, had in (record | record["settings"]).items():
        if asked.get(key, had) != had:
            raise UserError(f"{folder} was trained with {key}={had}. Choose another --output, or remove it.")
    log.info("%s is finished already.", folder)
    return Result.from_record(record)
