"""A task's files in a folder, and their examples."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import numpy as np

from megabpdec.errors import UserError
from megabpdec.finetune.head import Example
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import Task, plain
from megabpdec.text.sources import COMPRESSED_SUFFIXES

log = logging.getLogger(__name__)

T = TypeVar("T")
Splits = dict[str, list[Example]]  # by name: train, then those that start with dev or test


def task_folder(task: Task, parent: Path) -> Path | None:
    """Such as SST-2 in GLUE's folder."""
    return next((path for path in sorted(parent.iterdir()) if path.is_dir() and plain(path.name) == task.name), None)


def find_files(task: Task, data: Path, kinds: Sequence[str]) -> dict[str, Path]:
    """The files of the splits whose names start with these. Only test files may be missing."""
    if not data.is_dir():
        if data.exists() and "train" not in kinds:
            return {"dev": data}
        raise UserError(f"{data} is not a folder. Give --data the folder that holds the task's train and dev files.")
    folder, found = task_folder(task, data) or data, {}
    stems = {path: stem for path in sorted(folder.iterdir()) if (stem := _stem(path, task.suffixes))}
    for split, patterns in task.files.items():
        if not split.startswith(tuple(kinds)):
            continue
        matches = ([path for path, stem in stems.items() if fnmatchcase(stem, pattern)] for pattern in patterns)
        paths = next(filter(None, matches), [])
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} could both be the {split} file. Move one away.")
        if paths:
            found[split] = paths[0]
        elif not split.startswith("test"):
            raise UserError(
                f"{folder} has no {split} file for {task.name}. "
                f"Save one there as {patterns[0]}, ending in {' or '.join(task.suffixes)}."
            )
    return found


def _stem(path: Path, suffixes: Sequence[str]) -> str | None:
    name = Path(path.name.lower())
    name = Path(name.stem) if name.suffix in COMPRESSED_SUFFIXES else name
    return name.stem if name.suffix in suffixes and path.is_file() else None


def read_splits(task: Task, files: dict[str, Path], data: DataSettings) -> Splits:
    splits = {}
    for split, path in files.items():
        splits[split] = list(task.read(path, data, not split.startswith("test")))
        if not splits[split]:
            raise UserError(f"{path} holds no examples.")
        log.info(f"Read {len(splits[split]):,} examples from {path}.")
    if task.head.stock_class == "ForSequenceClassification":
        places = {len(example.texts): example.place for examples in splits.values() for example in examples}
        if len(places) > 1:
            raise UserError(f"{places[2]} has a pair of texts, and {places[1]} only one. Give all the same columns.")
    return splits


def capped(examples: list[T], most: int | None) -> list[T]:
    """A random subset that is the same for every model and seed, and holds every smaller one."""
    if most is None or most >= len(examples):
        return examples
    return [examples[index] for index in sorted(np.random.default_rng(0).permutation(len(examples))[:most])]
