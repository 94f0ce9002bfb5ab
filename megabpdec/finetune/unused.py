"""Warns of the settings that were given, but do nothing for the task or the command."""

import logging
from collections.abc import Sequence

from megabpdec.config.loading import parse_override
from megabpdec.finetune.settings import FINETUNE_SETTINGS
from megabpdec.finetune.tasks import FinetuneTask
from megabpdec.finetune.tasks.base import TaskHead
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead, SequenceHead
from megabpdec.finetune.tasks.ner import NERHead
from megabpdec.finetune.tasks.qa import Squad2Head, SquadHead

log = logging.getLogger(__name__)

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
}
FOR_TRAINING = (
    "optimizer.",
    "run.",
    "model.dropout",
    "data.train_rows",
    "train.epochs",
    "train.steps",
    "train.global_batch",
)


def warn_of_unused(task: FinetuneTask, overrides: Sequence[str], trains: bool) -> None:
    given = dict(parse_override(text, FINETUNE_SETTINGS) for text in overrides)
    for setting in given:
        if not issubclass(task.head, HEADS_THAT_USE.get(setting, TaskHead)):
            log.warning(f"{setting} has no effect on the task {task.name}.")
        elif not trains and setting.startswith(FOR_TRAINING):
            log.warning(f"{setting} has no effect on `evaluate`, which doesn't train.")
        elif setting == "train.epochs" and given.get("train.steps"):
            log.warning("train.epochs has no effect, since train.steps is set.")
