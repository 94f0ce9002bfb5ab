"""Every task: its files, its labels, its metrics and its usual settings."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune import cells
from megabpdec.finetune.answers import Answers, AnswersOrNone
from megabpdec.finetune.entities import Entities
from megabpdec.finetune.head import Example, Head
from megabpdec.finetune.labelled import Labelled
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.squad import read_squad
from megabpdec.finetune.tables import Dialect
from megabpdec.finetune.tagged import read_tagged
from megabpdec.finetune.texts import Classes, LabelSets, Numbers

Files = Mapping[str, Sequence[str]]  # for each split, patterns for its file's name without the suffix, best first

USUAL_FILES: Files = {"train": ["train"], "dev": ["dev", "valid", "validation", "val"], "test": ["test"]}
TABLES = (".tsv", ".csv", ".txt", ".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Task:
    name: str
    head: type[Head]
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


def _squad(name: str, version: str, head: type[Head]) -> Task:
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
