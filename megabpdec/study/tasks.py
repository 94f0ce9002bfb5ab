"""A study's downstream tasks: their settings, and their files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.files import checksum
from megabpdec.finetune.settings import Settings, load_settings
from megabpdec.finetune.splits import capped, find_files, read_splits, task_folder
from megabpdec.finetune.tasks import Task, find_task, plain
from megabpdec.finetune.texts import TextHead
from megabpdec.study.record import TaskPlan
from megabpdec.study.spec import Study, about

KINDS = ("train", "dev")


def task_settings(study: Study) -> dict[str, Settings]:
    settings = {}
    for name in study.tasks:
        if plain(name) == "glue":
            raise UserError("A study takes GLUE's tasks one by one. List those that you want, such as sst2 and mrpc.")
        with about(f"the task {name}"):
            settings[name] = load_settings([*study.finetune, *study.tasks[name]], find_task(name).usual)
    if len(set(map(plain, settings))) < len(settings):
        raise UserError("The study lists a task twice. Remove one.")
    return settings


def plan_tasks(study: Study, folders: Sequence[Path]) -> dict[str, tuple[TaskPlan, dict[str, Any]]]:
    """Each task, and all that its scores depend on. Its files are read now, rather than after hours of training."""
    planned = {}
    for name, settings in task_settings(study).items():
        task, overrides = find_task(name), [*study.finetune, *study.tasks[name]]
        folder = _folder_of(task, folders)
        files = find_files(task, folder, KINDS)
        examples = read_splits(task, files, settings.data)["train"]
        if settings.train.steps or issubclass(task.head, TextHead):  # else the windows decide how many steps there are
            settings.require_warmup_ends(len(capped(examples, settings.data.train_rows)), task.name)
        chosen = {key: settings.flat()[key] for key, _, _ in (override.partition("=") for override in overrides)}
        chosen.pop("train.micro_batch", None)  # lowering it must not cost the finished scores
        if (warmup := chosen.get("optimizer.warmup")) is not None:  # stored recipes have floats for steps
            chosen["optimizer.warmup"] = "all" if warmup == 1 and isinstance(warmup, float) else float(warmup)
        recipe = chosen | {split: checksum(path) for split, path in files.items()}
        planned[task.name] = TaskPlan(data=str(folder.resolve()), overrides=overrides), recipe
    return planned


def _folder_of(task: Task, folders: Sequence[Path]) -> Path:
    """One that is named after the task or holds one that is. Otherwise, the first with files that suit it."""
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UserError(f"--data {missing[0]} is not a folder. Give the one that holds the tasks' folders.")
    for folder in folders:
        if plain(folder.resolve().name) == task.name or task_folder(task, folder):
            return folder
    for folder in folders:
        with suppress(UserError):
            find_files(task, folder, KINDS)
            return folder
    raise UserError(
        f"No --data folder holds the task {task.name}. Add --data with its folder or the one above, "
        "or choose other tasks with tasks=A,B."
    )
