"""Finds the file of each of a task's splits in the folder that --data names."""

import logging
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from megabpdec.errors import UserError
from megabpdec.finetune.tasks import FinetuneTask, canonical, shards_of
from megabpdec.readers import named_format, plain_name
from megabpdec.readers.hf_datasets import saved_splits

log = logging.getLogger(__name__)

SHARD = re.compile(r"(.+)-\d+(-of-(\d+)).*(\.\w+)")  # as in train-00000-of-00002.parquet


def task_folder(task: FinetuneTask, parent: Path) -> Path | None:
    """The subfolder that is named after the task, such as SST-2 in GLUE's folder."""
    folders = (path for path in sorted(parent.iterdir()) if path.is_dir())
    return next((path for path in folders if canonical(path.name) == task.name), None)


def find_files(task: FinetuneTask, data: Path, prefixes: Sequence[str]) -> dict[str, Path]:
    """The file of each split whose name starts with one of `prefixes`. Only test files may be missing.

    A split in several shards is given as a pattern that matches them: see `shards_of`.
    """
    if not data.is_dir():
        if data.exists() and "train" not in prefixes:
            return {"dev": data}
        raise UserError(f"{data} is not a folder. Give --data the folder that holds the task's train and dev files.")
    folder, found = task_folder(task, data) or data, {}
    for split, patterns in task.files.items():
        if not split.startswith(tuple(prefixes)):
            continue
        paths = _text_files(folder, patterns, task.suffixes) or _arrow_files(folder, patterns)
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} could both be the {split} file. Move one away.")
        if paths:
            found[split] = paths[0]
            continue
        expected = f"{patterns[0]}, ending in {', '.join(task.suffixes)}, .parquet or .arrow"
        unread = [path for path in sorted(folder.iterdir()) if path.is_file() and plain_name(path).stem in patterns]
        if not split.startswith("test"):
            cause = f" {unread[0].name} is in a format that is not read." if unread else ""
            raise UserError(f"{folder} has no {split} file for {task.name}.{cause} Save one there as {expected}.")
        if unread:
            log.warning(f"{unread[0]} gets no predictions, since its format is not read. Save it as {expected}.")
    return found


def _text_files(folder: Path, patterns: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    paths = [path for path in sorted(folder.iterdir()) if path.is_file()]
    stems = {path: name.stem if (name := plain_name(path)).suffix in suffixes else "" for path in paths}
    return _best_matches(stems, patterns)


def _arrow_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """As `datasets` saves them to disk, or as on the Hub: train.parquet, or data/train-00000-of-00001.parquet."""
    splits = {path: split for split, paths in saved_splits(folder).items() for path in paths}
    for path in sorted([*folder.glob("*"), *folder.glob("data/*")]):
        if named_format(path) in ("parquet", "arrow"):
            splits[path] = plain_name(path).stem.partition("-0")[0]
    return _join_shards(_best_matches(splits, patterns))


def _join_shards(paths: list[Path]) -> list[Path]:
    match = SHARD.fullmatch(paths[0].name) if paths else None
    if not match or int(match[3]) == 1:
        return paths
    pattern = paths[0].with_name(f"{match[1]}-*{match[2]}*{match[4]}")
    shards = shards_of(pattern)
    if len(shards) != int(match[3]):
        raise UserError(f"{pattern} should be {int(match[3])} shards, and is {len(shards)}. Copy the folder again.")
    return [pattern, *(path for path in paths if path not in shards)]


def _best_matches(names: dict[Path, str], patterns: Sequence[str]) -> list[Path]:
    matches = ([path for path, name in names.items() if fnmatchcase(name, pattern)] for pattern in patterns)
    return next(filter(None, matches), [])
