"""The table of downstream tasks (`TASKS`), and how a task's files are found, read and checked.

To add a task, add a `FinetuneTask` to the table. It names a head (see `base.py`) and a reader of the task's files.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from megabpdec.config.loading import did_you_mean
from megabpdec.errors import UserError
from megabpdec.finetune.readers import TableDialect, parse_classes, parse_label_sets, parse_numbers
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import Splits, TaskExample, TaskHead
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead, TableReader
from megabpdec.finetune.tasks.ner import NERHead, read_tagged
from megabpdec.finetune.tasks.qa import Squad2Head, SquadHead, read_squad
from megabpdec.finetune.tasks.skipping import usable
from megabpdec.preprocess.sources import COMPRESSED_SUFFIXES

log = logging.getLogger(__name__)

T = TypeVar("T")
FilePatterns = Mapping[str, Sequence[str]]  # for each split, globs for its file's name without the suffix, best first
LabelNames = Mapping[str, Sequence[str]]  # each label as the files write it, and the names that models use for it

DEFAULT_FILES: FilePatterns = {"train": ["train"], "dev": ["dev", "valid", "validation", "val"], "test": ["test"]}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".txt", *JSON_SUFFIXES)
MAX_LABELS = 10_000


@dataclass(frozen=True)
class FinetuneTask:
    name: str
    head: type[TaskHead]
    read: Callable[[Path, DataSettings, bool], Iterable[TaskExample]]  # the flag says whether the file has labels
    metrics: Sequence[str] = ()  # the metrics to report; by default all of the head's
    ranked_by: Sequence[str] = ()  # the metrics whose mean is the task's `score`; by default all that are reported
    label_names: LabelNames = field(default_factory=dict)  # empty if the labels are taken from the training file
    files: FilePatterns = field(default_factory=lambda: DEFAULT_FILES)
    suffixes: Sequence[str] = TABLE_SUFFIXES
    seq_len: int | None = None  # an upper limit on the default of data.seq_len
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings whose defaults differ for this task


def _glue(name: str, columns: str, metrics: str, label_names: LabelNames, **dialect: Any) -> FinetuneTask:
    text, *pair, label = columns.split(", ")
    head, parse = (ClassificationHead, parse_classes) if label_names else (RegressionHead, parse_numbers)
    read = TableReader(parse, [text], pair, [label], bool(pair), TableDialect(literal_quotes=True, **dialect))
    return FinetuneTask(name, head, read, metrics.split(), label_names=label_names, seq_len=128)


def _binary(names_of_0: str, names_of_1: str) -> LabelNames:
    return {"0": names_of_0.split(), "1": names_of_1.split()}


def _squad(name: str, version: str, head: type[TaskHead]) -> FinetuneTask:
    files = {split: [f"{split}-{version}", f"{split}-{version}*", *names] for split, names in DEFAULT_FILES.items()}
    read = partial(read_squad, allows_no_answer=head is Squad2Head)
    task = FinetuneTask(name, head, read, ranked_by=["f1"], files=files, suffixes=JSON_SUFFIXES, seq_len=384)
    return replace(task, defaults={"train.epochs": 2, "train.global_batch": 12})


ENTAILMENT = {label: [label] for label in ("entailment", "not_entailment")}
MNLI_LABELS = {label: [label] for label in ("contradiction", "entailment", "neutral")}
DUPLICATE = _binary("not_duplicate", "duplicate")
PAIR = "sentence1, sentence2"
COLA_HEADER = ["source", "label", "mark", "sentence"]
NER_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob1", ".iob2", ".bioes", ".bmes", ".ner", *TABLE_SUFFIXES)
MNLI_FILES = {"train": ["train"], "dev": ["dev_matched"], "test": ["test_matched"]}
MNLI_FILES |= {split: [split] for split in ("dev_mismatched", "test_mismatched")}
GLUE = [
    _glue("cola", "sentence, label", "matthews", _binary("unacceptable", "acceptable"), header=COLA_HEADER),
    _glue("sst2", "sentence, label", "accuracy", _binary("negative neg", "positive pos")),
    _glue("mrpc", "#1 String, #2 String, Quality", "f1 accuracy", _binary("not_equivalent", "equivalent")),
    _glue("stsb", f"{PAIR}, score", "pearson spearman", {}),
    _glue("qqp", "question1, question2, is_duplicate", "f1 accuracy", DUPLICATE, skips_ragged=True),
    replace(_glue("mnli", f"{PAIR}, gold_label", "accuracy", MNLI_LABELS), files=MNLI_FILES),
    _glue("qnli", "question, sentence, label", "accuracy", ENTAILMENT),
    _glue("rte", f"{PAIR}, label", "accuracy", ENTAILMENT),
    _glue("wnli", f"{PAIR}, label", "accuracy", _binary("not_entailment", "entailment")),
]
OTHER_TASKS = [
    _squad("squad", "v1.1", SquadHead),
    _squad("squad2", "v2.0", Squad2Head),
    FinetuneTask("ner", NERHead, read_tagged, ranked_by=["f1"], suffixes=NER_SUFFIXES, seq_len=256),
    FinetuneTask("classify", ClassificationHead, TableReader(parse_classes), ranked_by=["accuracy"]),
    FinetuneTask("multilabel", MultiLabelHead, TableReader(parse_label_sets), ranked_by=["f1"]),
    FinetuneTask("regress", RegressionHead, TableReader(parse_numbers)),
]
TASKS = {task.name: task for task in (*GLUE, *OTHER_TASKS)}


def canonical(name: str) -> str:
    """Drops case and punctuation, so that SST-2 matches sst2, and "Not entailment" matches not_entailment."""
    return "".join(filter(str.isalnum, name.casefold()))


def find_task(name: str) -> FinetuneTask:
    if canonical(name) not in TASKS:
        guess = did_you_mean(canonical(name), TASKS)
        raise UserError(f"There is no task {name}.{guess} The tasks are {', '.join(TASKS)}, and glue for all of GLUE.")
    return TASKS[canonical(name)]


def task_folder(task: FinetuneTask, parent: Path) -> Path | None:
    """The subfolder that is named after the task, such as SST-2 in GLUE's folder."""
    folders = (path for path in sorted(parent.iterdir()) if path.is_dir())
    return next((path for path in folders if canonical(path.name) == task.name), None)


def find_files(task: FinetuneTask, data: Path, prefixes: Sequence[str]) -> dict[str, Path]:
    """The file of each split whose name starts with one of `prefixes`. Only test files may be missing."""
    if not data.is_dir():
        if data.exists() and "train" not in prefixes:
            return {"dev": data}
        raise UserError(f"{data} is not a folder. Give --data the folder that holds the task's train and dev files.")
    folder, found = task_folder(task, data) or data, {}
    stems = {path: stem for path in sorted(folder.iterdir()) if (stem := _stem(path, task.suffixes))}
    for split, patterns in task.files.items():
        if not split.startswith(tuple(prefixes)):
            continue
        matches = ([path for path, stem in stems.items() if fnmatchcase(stem, pattern)] for pattern in patterns)
        paths = next(filter(None, matches), [])
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} could both be the {split} file. Move one away.")
        if paths:
            found[split] = paths[0]
        elif not split.startswith("test"):
            expected = f"{patterns[0]}, ending in {' or '.join(task.suffixes)}"
            raise UserError(f"{folder} has no {split} file for {task.name}. Save one there as {expected}.")
    return found


def _stem(path: Path, suffixes: Sequence[str]) -> str | None:
    name = Path(path.name.lower())
    name = Path(name.stem) if name.suffix in COMPRESSED_SUFFIXES else name
    return name.stem if name.suffix in suffixes and path.is_file() else None


def read_splits(task: FinetuneTask, files: dict[str, Path], data: DataSettings) -> Splits:
    """Every example of each file, including the bad ones."""
    splits = {}
    for split, path in files.items():
        splits[split] = list(task.read(path, data, not split.startswith("test")))
        if not splits[split]:
            raise UserError(f"{path} holds no examples.")
        log.info(f"Read {len(splits[split]):,} examples from {path}.")
    if isinstance(task.read, TableReader):
        locations = {len(each.texts): each.location for examples in splits.values() for each in usable(examples)}
        if len(locations) > 1:
            raise UserError(f"{locations[2]} has a pair of texts, and {locations[1]} only one. Use the same columns.")
    return splits


def fixed_subset(items: list[T], max_size: int | None) -> list[T]:
    """A random subset that is the same for every model and seed, and that contains every smaller such subset."""
    if max_size is None or max_size >= len(items):
        return items
    return [items[index] for index in sorted(np.random.default_rng(0).permutation(len(items))[:max_size])]


def training_labels(task: FinetuneTask, examples: Sequence[TaskExample]) -> list[str]:
    """The output labels of a new head for these training examples. Labels that look mistyped are refused."""
    if task.label_names or task.head.num_outputs:
        return list(task.label_names)
    labels = task.head.labels_in(examples)
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UserError(
            f"From {examples[0].location} on, the labels are {list_labels(labels) or 'all empty'}: {len(labels):,} of "
            f"them, where 2 to {MAX_LABELS:,} are needed. Check data.label, or for numbers use the task regress."
        )
    locations = defaultdict(list)
    for example in examples:
        for label in task.head.labels_in([example]):
            locations[label].append(example.location)
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.casefold().rstrip("."), label)
        if other != label:
            raise UserError(
                f"The labels {other!r} ({locations[other][0]}) and {label!r} ({locations[label][0]}) differ only in "
                "case or a full stop. If they are one label, spell them alike. If not, rename one."
            )
    log.info("The labels are %s.", list_labels(labels))
    rare = [label for label in labels if len(locations[label]) == 1]
    if rare:
        first = locations[rare[0]][0]
        log.warning(f"These labels occur only once, and may be mistyped: {list_labels(rare)} (the first at {first}).")
    return labels


def mark_unknown_labels(head: TaskHead, splits: Splits, advice: str) -> Splits:
    """An example is bad if the model has no output for its label."""
    known = list_labels(head.output_labels)

    def marked(example: TaskExample) -> TaskExample:
        unknown = head.unknown_labels(example) if example.is_usable and example.label is not None else []
        if not unknown:
            return example
        return example._replace(problem=f"the label {unknown[0][:40]!r} is not among {known}. {advice}")

    return {split: list(map(marked, examples)) for split, examples in splits.items()}


def list_labels(labels: Sequence[str]) -> str:
    """The first few labels, for a message."""
    return ", ".join(repr(label[:40]) for label in labels[:20]) + (", ..." if len(labels) > 20 else "")
