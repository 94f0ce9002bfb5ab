"""Every task: its files, its labels, its metrics and its usual settings.

A task's files in a folder, and their examples.
"""

import difflib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from megabpdec.errors import UserError
from megabpdec.finetune import readers as cells
from megabpdec.finetune.readers import Dialect
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import Example, TaskHead
from megabpdec.finetune.tasks.classification import Classes, Labelled, LabelSets, Numbers
from megabpdec.finetune.tasks.ner import Entities, read_tagged
from megabpdec.finetune.tasks.qa import Answers, AnswersOrNone, read_squad
from megabpdec.preprocess.sources import COMPRESSED_SUFFIXES

log = logging.getLogger(__name__)


Files = Mapping[str, Sequence[str]]  # for each split, patterns for its file's name without the suffix, best first

USUAL_FILES: Files = {"train": ["train"], "dev": ["dev", "valid", "validation", "val"], "test": ["test"]}
TABLES = (".tsv", ".csv", ".txt", ".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Task:
    name: str
    head: type[TaskHead]
    read: Callable[[Path, DataSettings, bool], Iterable[Example]]
    metrics: Sequence[str] = ()  # those reported, if not all of the head's
    judged_by: Sequence[str] = ()  # those whose mean ranks models, if not all reported
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as files write them, to the names models use
    files: Files = field(default_factory=lambda: USUAL_FILES)
    suffixes: Sequence[str] = TABLES
    seq_len: int | None = None  # the most that it usually needs, where that is known
    usual: Mapping[str, Any] = field(default_factory=dict)


def _glue(name: str, columns: str, metrics: str, labels: Mapping[str, Sequence[str]], **dialect: Any) -> Task:
    text, *pair, label = columns.split(", ")
    golds = cells.classes if labels else cells.numbers
    read = Labelled(golds, [text], pair, [label], bool(pair), Dialect(literal_quotes=True, **dialect))
    return Task(name, Classes if labels else Numbers, read, metrics.split(), labels=labels, seq_len=128)


def _no_yes(no: str, yes: str) -> dict[str, Sequence[str]]:
    return {"0": no.split(), "1": yes.split()}


def _named(*labels: str) -> dict[str, Sequence[str]]:
    return {label: [label] for label in labels}


def _squad(name: str, version: str, head: type[TaskHead]) -> Task:
    files = {split: [f"{split}-{version}", f"{split}-{version}*", *names] for split, names in USUAL_FILES.items()}
    read = partial(read_squad, allows_none=head is AnswersOrNone)
    usual = {"train.epochs": 2, "train.global_batch": 12}
    return Task(name, head, read, judged_by=["f1"], files=files, suffixes=[".json"], seq_len=384, usual=usual)


ENTAILMENT = _named("entailment", "not_entailment")
PAIR = "sentence1, sentence2"
GLUE = [
    _glue(
        "cola",
        "sentence, label",
        "matthews",
        _no_yes("unacceptable", "acceptable"),
        header=["source", "label", "mark", "sentence"],
    ),
    _glue("sst2", "sentence, label", "accuracy", _no_yes("negative neg", "positive pos")),
    _glue("mrpc", "#1 String, #2 String, Quality", "f1 accuracy", _no_yes("not_equivalent", "equivalent")),
    _glue("stsb", f"{PAIR}, score", "pearson spearman", {}),
    _glue(
        "qqp",
        "question1, question2, is_duplicate",
        "f1 accuracy",
        _no_yes("not_duplicate", "duplicate"),
        skips_ragged=True,
    ),
    replace(
        _glue("mnli", f"{PAIR}, gold_label", "accuracy", _named("contradiction", "entailment", "neutral")),
        files={"train": ["train"]}
        | {split: [f"{split}_matched"] for split in ("dev", "test")}
        | {f"{split}_mismatched": [f"{split}_mismatched"] for split in ("dev", "test")},
    ),
    _glue("qnli", "question, sentence, label", "accuracy", ENTAILMENT),
    _glue("rte", f"{PAIR}, label", "accuracy", ENTAILMENT),
    _glue("wnli", f"{PAIR}, label", "accuracy", _no_yes("not_entailment", "entailment")),
]
OTHERS = [
    _squad("squad", "v1.1", Answers),
    _squad("squad2", "v2.0", AnswersOrNone),
    Task("ner", Entities, read_tagged, judged_by=["f1"], suffixes=(".conll", ".bio", ".iob", *TABLES), seq_len=256),
    Task("classify", Classes, Labelled(cells.classes), judged_by=["accuracy"]),
    Task("multilabel", LabelSets, Labelled(cells.label_sets), judged_by=["f1"]),
    Task("regress", Numbers, Labelled(cells.numbers)),
]
TASKS = {task.name: task for task in (*GLUE, *OTHERS)}


def plain(name: str) -> str:
    """SST-2 is sst2, and "Not entailment" is not_entailment."""
    return "".join(filter(str.isalnum, name.casefold()))


def find_task(name: str) -> Task:
    if plain(name) not in TASKS:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(plain(name)[:40], TASKS, 1))
        raise UserError(f"There is no task {name}.{guess} The tasks are {', '.join(TASKS)}, and glue for its nine.")
    return TASKS[plain(name)]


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
