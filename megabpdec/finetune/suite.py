"""GLUE's nine tasks in one job, each with a folder of its own."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant
from megabpdec.finetune.job import ALONE, evaluate, finetune_from, training_settings
from megabpdec.finetune.outputs import Outputs, claim, predictions_beside
from megabpdec.finetune.results import Result, data_checksums, read_record
from megabpdec.finetune.settings import Settings
from megabpdec.finetune.splits import capped, find_files, read_splits, task_folder
from megabpdec.finetune.start import Start, open_start
from megabpdec.finetune.tasks import GLUE, Task
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

CHECKSUMS = {"model_checksum": "from another model", "data_checksums": "on other train or dev files"}


def finetune_glue(
    model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> dict[str, Result]:
    """Tasks that the same command has finished are not trained again."""
    with world.together():
        tasks = _tasks_in(data)
        settings = {task.name: training_settings(task, overrides) for task in tasks}
        for task in tasks:
            _check(task, data, settings[task.name])
    parents = Outputs(output, predictions_beside(output)) if output else ()
    outputs = {task.name: Outputs(*(parent / task.name for parent in parents)) for task in tasks if parents}
    with claim(world, *parents, may_exist=True), open_start(model, world) as start:
        with world.together():
            done = {
                task.name: _finished(task, start, data, outputs[task.name], settings[task.name])
                for task in tasks
                if outputs and world.is_main
            }
        done = world.exchange(done)[0]
        results = {}
        for task in tasks:
            if (result := done.get(task.name)) is None:
                with claim(world, *outputs.get(task.name, ())):
                    result = finetune_from(start, task, data, outputs.get(task.name), settings[task.name], world)
            results[task.name] = result
        return results


def evaluate_glue(
    models: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> dict[str, dict[str, float]]:
    """`models` is the output of `finetune_glue`."""
    with world.together():
        tasks = _tasks_in(data)
        if missing := [task.name for task in tasks if not Path(models, task.name).is_dir()]:
            raise UserError(f"{models} has no model for {missing[0]}. Give --model the output of `finetune glue`.")
    with claim(world, output), atomic(output) if output and world.is_main else nullcontext(output) as draft:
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


def _check(task: Task, data: Path, settings: Settings) -> None:
    """Before the tasks ahead of it have trained for hours."""
    files = find_files(task, data, ["train", "dev"])
    if settings.optimizer.warmup > 1:
        examples = read_splits(task, {"train": files["train"]}, settings.data)["train"]
        settings.require_warmup_ends(len(capped(examples, settings.data.train_rows)), task.name)


def _finished(task: Task, start: Start, data: Path, outputs: Outputs, settings: Settings) -> Result | None:
    folder = outputs.model
    if (record := read_record(folder)) is None:
        require_vacant(folder)
        require_vacant(outputs.predictions)
        return None
    asked = {"step": start.step, "model_checksum": start.identity["model_checksum"], **settings.flat()}
    asked["data_checksums"] = data_checksums(find_files(task, data, ["train", "dev"]))
    # Version 1 has these in place of the checksums.
    asked |= {"model_path": start.name, "checkpoint": start.checkpoint and str(start.checkpoint)}
    asked["data"] = str(data.resolve())
    for key, had in (record | record["settings"]).items():
        now = asked.get(key, had)
        if now != had or (key == "optimizer.warmup" and type(now) is not type(had)):  # 1 is a step, and 1.0 is all
            difference = CHECKSUMS.get(key, f"with {key}={had}")
            raise UserError(f"{folder} was trained {difference}. Choose another --output, or remove it.")
    log.info("%s is finished already.", folder)
    return replace(Result.from_record(record), model=start.name)
