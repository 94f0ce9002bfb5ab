"""The table of downstream tasks (`TASKS`), and how a task's files are read.

To add a task, add a `FinetuneTask` to the table. It names a head (see `base.py`) and a reader of the task's files.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from megabpdec.config.loading import did_you_mean, parse_override
from megabpdec.errors import UserError
from megabpdec.finetune.settings import FINETUNE_SETTINGS, DataSettings
from megabpdec.finetune.tasks.base import Splits, TaskExample, TaskHead
from megabpdec.finetune.tasks.cells import class_parser, label_set_parser, number_parser
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead, SequenceHead
from megabpdec.finetune.tasks.ner import NERHead
from megabpdec.finetune.tasks.qa import Squad2Head, SquadHead
from megabpdec.finetune.tasks.skipping import usable
from megabpdec.finetune.tasks.squad import read_squad
from megabpdec.finetune.tasks.tables import TableReader
from megabpdec.finetune.tasks.tagged import read_tagged
from megabpdec.readers.delimited import TableDialect
from megabpdec.utils.files import checksum

log = logging.getLogger(__name__)

T = TypeVar("T")
FilePatterns = Mapping[str, Sequence[str]]  # for each split, globs for its file's name without the suffix, best first
LabelNames = Mapping[str, Sequence[str]]  # each label as the files write it, and the names that models use for it

DEFAULT_FILES: FilePatterns = {
    "train": ["train"],
    "dev": ["dev", "valid", "validation", "val", "devel"],
    "test": ["test"],
}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".txt", *JSON_SUFFIXES)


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

    def uses(self, setting: str) -> bool:
        return issubclass(self.head, HEADS_THAT_USE.get(setting, TaskHead))


def _glue(
    name: str,
    columns: str,
    metrics: str,
    label_names: LabelNames,
    header: Sequence[str] = (),
    skips_ragged: bool = False,
) -> FinetuneTask:
    """`columns` has each column's name in the official files, then after a | its name on Hugging Face."""
    text, *pairs, label = (column.split("|") for column in columns.split(", "))
    head, parser = (ClassificationHead, class_parser) if label_names else (RegressionHead, number_parser)
    read = TableReader(
        parser,
        text,
        pair=pairs[0] if pairs else (),
        label=label,
        id=(),  # a submission has exactly two columns
        needs_pair=bool(pairs),
        dialect=TableDialect(literal_quotes=True, header=header),
        skips_ragged=skips_ragged,
    )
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
MNLI_FILES = {
    "train": ["train"],
    "dev": ["dev_matched", "validation_matched"],
    "test": ["test_matched"],
    "dev_mismatched": ["dev_mismatched", "validation_mismatched"],
    "test_mismatched": ["test_mismatched"],
}
GLUE = [
    _glue("cola", "sentence, label", "matthews", _binary("unacceptable", "acceptable"), header=COLA_HEADER),
    _glue("sst2", "sentence, label", "accuracy", _binary("negative neg", "positive pos")),
    _glue(
        "mrpc",
        "#1 String|sentence1, #2 String|sentence2, Quality|label",
        "f1 accuracy",
        _binary("not_equivalent", "equivalent"),
    ),
    _glue("stsb", f"{PAIR}, score|label", "pearson spearman", {}),
    _glue("qqp", "question1, question2, is_duplicate|label", "f1 accuracy", DUPLICATE, skips_ragged=True),
    replace(
        _glue("mnli", "sentence1|premise, sentence2|hypothesis, gold_label|label", "accuracy", MNLI_LABELS),
        files=MNLI_FILES,
    ),
    _glue("qnli", "question, sentence, label", "accuracy", ENTAILMENT),
    _glue("rte", f"{PAIR}, label", "accuracy", ENTAILMENT),
    _glue("wnli", f"{PAIR}, label", "accuracy", _binary("not_entailment", "entailment")),
]
OTHER_TASKS = [
    _squad("squad", "v1.1", SquadHead),
    _squad("squad2", "v2.0", Squad2Head),
    FinetuneTask("ner", NERHead, read_tagged, ranked_by=["f1"], suffixes=NER_SUFFIXES, seq_len=256),
    FinetuneTask("classify", ClassificationHead, TableReader(class_parser), ranked_by=["accuracy"]),
    FinetuneTask("multilabel", MultiLabelHead, TableReader(label_set_parser), ranked_by=["f1"]),
    FinetuneTask("regress", RegressionHead, TableReader(number_parser)),
]
TASKS = {task.name: task for task in (*GLUE, *OTHER_TASKS)}

HEADS_THAT_USE: dict[str, tuple[type[TaskHead], ...]] = {
    "data.stride": (NERHead, SquadHead),
    "data.text": (SequenceHead, NERHead),
    "data.label": (SequenceHead, NERHead),
    "data.quotes": (SequenceHead, NERHead),
    "data.pair": (SequenceHead,),
    "data.id": (SequenceHead,),
    "data.placeholders": (SequenceHead,),
    "data.similar_labels": (ClassificationHead, MultiLabelHead),
    "data.label_separator": (MultiLabelHead,),
    "data.decimal": (RegressionHead,),
    "data.tags": (NERHead,),
    "model.labels": (ClassificationHead, MultiLabelHead, NERHead),
    "answer.question_len": (SquadHead,),
    "answer.max_len": (SquadHead,),
    "answer.null_threshold": (Squad2Head,),
    **{
        setting: ()
        for setting in FINETUNE_SETTINGS
        if setting.startswith(("embedding.", "data.negative", "data.split"))
    },
}
FOR_TRAINING = (
    "optimizer.",
    "run.",
    "model.dropout",
    "model.frozen",
    "data.train_rows",
    "train.epochs",
    "train.steps",
    "train.keep_epoch",
    "embedding.temperature",
    "train.global_batch",
)


def canonical(name: str) -> str:
    """Drops case and punctuation, so that SST-2 matches sst2, and "Not entailment" matches not_entailment."""
    return "".join(filter(str.isalnum, name.casefold()))


def known_task(name: str, known: Collection[str]) -> str:
    """The name as it is spelt in `known`."""
    if canonical(name) not in known:
        guess = did_you_mean(canonical(name), known)
        raise UserError(f"There is no task {name[:100]}.{guess} The tasks are {', '.join(known)}.")
    return canonical(name)


def find_task(name: str) -> FinetuneTask:
    return TASKS[known_task(name, TASKS)]


def warn_of_unused_settings(name: str, uses: Callable[[str], bool], overrides: Sequence[str], trains: bool) -> None:
    given = dict(parse_override(text, FINETUNE_SETTINGS) for text in overrides)
    for setting in given:
        if not uses(setting):
            log.warning(f"{setting} has no effect on the task {name}.")
        elif not trains and setting.startswith(FOR_TRAINING):
            log.warning(f"{setting} has no effect on `evaluate`, which doesn't train.")
        elif setting == "train.epochs" and given.get("train.steps"):
            log.warning("train.epochs has no effect, since train.steps is set.")


def read_splits(task: FinetuneTask, files: Mapping[str, Path], data: DataSettings) -> Splits:
    """Every example of each file, including the bad ones."""
    splits = {}
    for split, path in files.items():
        splits[split] = _read_shards(task, shards_of(path), data, not split.startswith("test"))
        if not any(example.texts or example.problem for example in splits[split]):
            raise UserError(f"{path} holds no examples.")
        log.info(f"Read {len(splits[split]):,} examples from {path}.")
    if isinstance(task.read, TableReader):
        locations = {len(each.texts): each.location for examples in splits.values() for each in usable(examples)}
        if len(locations) > 1:
            raise UserError(f"{locations[2]} has a pair of texts, and {locations[1]} only one. Use the same columns.")
        if data.id and all(each.given_id is None for examples in splits.values() for each in examples):
            log.warning(f"data.id has no effect: no file has a column named {data.id!r}.")
    return splits


def _read_shards(task: FinetuneTask, shards: list[Path], data: DataSettings, has_labels: bool) -> list[TaskExample]:
    examples = [example for shard in shards for example in task.read(shard, data, has_labels)]
    if len(shards) == 1 or len({example.id for example in examples}) == len(examples):
        return examples
    return [example._replace(id=str(index)) for index, example in enumerate(examples)]  # each shard counted from 0


def shards_of(path: Path) -> list[Path]:
    """The files of a split, in order. Its path is either a file's, or a pattern such as train-*-of-00002*.parquet."""
    return [path] if path.exists() else sorted(path.parent.glob(path.name))


def split_checksum(path: Path) -> str:
    return "".join(map(checksum, shards_of(path)))


def fixed_subset(items: list[T], max_size: int | None) -> list[T]:
    """A random subset that is the same for every model and seed, and that contains every smaller such subset."""
    if max_size is None or max_size >= len(items):
        return items
    return [items[index] for index in sorted(np.random.default_rng(0).permutation(len(items))[:max_size])]


def list_labels(labels: Sequence[str]) -> str:
    """The first few labels, for a message."""
    return ", ".join(repr(label[:40]) for label in labels[:20]) + (", ..." if len(labels) > 20 else "")
