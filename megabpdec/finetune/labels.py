"""Decides a head's output labels, from the training file or from a model, and fits every file's labels to them."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.finetune import placeholders
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.settings import DataSettings, FinetuneSettings
from megabpdec.finetune.spelling import by_value, match_spellings, plain, saved_spellings
from megabpdec.finetune.tasks import FinetuneTask, canonical, list_labels, read_splits
from megabpdec.finetune.tasks.base import Splits, TaskExample, TaskHead
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead, SequenceHead
from megabpdec.finetune.tasks.ner import TAG, NERHead
from megabpdec.finetune.tasks.skipping import check_bad_examples, labelled, warn_of
from megabpdec.readers import named_format
from megabpdec.readers.records import find_key

log = logging.getLogger(__name__)

MAX_LABELS = 10_000
CLASS_HEADS = (ClassificationHead, MultiLabelHead)


class TaskData(NamedTuple):
    head: TaskHead
    splits: Splits  # with their labels spelt as the head's, and None for a placeholder
    skipped: dict[str, int]  # the number of bad examples, by split


def read_for_training(task: FinetuneTask, files: Mapping[str, Path], settings: FinetuneSettings) -> TaskData:
    splits = read_splits(task, files, settings.data)
    if settings.data.placeholders and issubclass(task.head, SequenceHead):
        labels = _uses(example for examples in splits.values() for example in examples)
        if not placeholders.as_given(labels, settings.data.placeholders):
            log.warning("data.placeholders has no effect: no example has such a label.")
    try:
        if task.head in CLASS_HEADS and not task.label_names:
            is_typed = named_format(files["train"]) not in ("csv", "tsv", None)
            splits["train"] = _settle_training_labels(splits, is_typed, settings.data)
        head = task.head(training_labels(task, labelled(splits["train"])), settings)
    except UserError:
        check_bad_examples(splits, settings.data)  # they may be the cause, so they come first
        raise
    advice = "Correct it" if task.label_names else "Correct it, or train on it too"
    fitted = _fit_labels(task, head, splits, files, advice)
    return fitted._replace(head=head.for_training(labelled(fitted.splits["train"])))


def read_for_evaluation(
    task: FinetuneTask, backbone: Backbone, files: Mapping[str, Path], settings: FinetuneSettings
) -> TaskData:
    splits = read_splits(task, files, settings.data)
    head = task.head(match_output_labels(task, backbone, settings, labelled(splits["dev"])), settings)
    advice = "Correct it, or rename the model's outputs, in order, with model.labels=A,B"
    return _fit_labels(task, head, splits, files, advice)


def read_scored_pairs(task: FinetuneTask, files: Mapping[str, Path], settings: FinetuneSettings) -> TaskData:
    """For a task whose labels are numbers that no head predicts."""
    return _fit_labels(task, task.head([], settings), read_splits(task, files, settings.data), files, "Correct it")


def _uses(examples: Iterable[TaskExample]) -> dict[Any, list[str]]:
    """Each label of a table, and the locations of the examples that have it."""
    uses = defaultdict(list)
    for example in labelled(examples):
        for label in example.label if isinstance(example.label, set) else [example.label]:
            uses[label].append(example.location)
    return dict(uses)


def _relabel(examples: list[TaskExample], renamed: Mapping[Any, Any], unlabelled: Collection[Any]) -> list[TaskExample]:
    def relabelled(label: Any) -> Any:
        if isinstance(label, set):
            return {renamed.get(name, name) for name in label} if label.isdisjoint(unlabelled) else None
        return None if label in unlabelled else renamed.get(label, label)

    if not unlabelled and all(old == new for old, new in renamed.items()):
        return examples
    changed = [example._replace(label=relabelled(example.label)) for example in examples]
    pairs = zip(examples, changed, strict=True)
    left_out = [old.location for old, new in pairs if old.label is not None and new.label is None]
    names = list_labels(sorted(map(str, unlabelled)))
    warn_of(left_out, f"Examples with the placeholder {names} (see data.placeholders) are neither learnt nor scored")
    return changed


def _settle_training_labels(splits: Splits, is_typed: bool, data: DataSettings) -> list[TaskExample]:
    """Returns the training examples, with their labels spelt as the model will save them."""
    uses = _uses(splits["train"])
    missing = set() if data.placeholders == [] else placeholders.missing_values(uses) - set(data.placeholders or ())
    fix = "If it is a real label, set 'data.placeholders=[]'"
    problems = {at: f"the label {label!r} is a missing value. {fix}" for label in missing for at in uses[label]}
    examples = [each._replace(problem=problems.get(each.location, each.problem)) for each in splits["train"]]

    uses = _uses(examples)
    if data.placeholders is None:
        unlabelled = placeholders.in_training(uses, _uses(splits["dev"]))
    else:
        unlabelled = placeholders.as_given(uses, data.placeholders)
    classes = {label: locations for label, locations in uses.items() if label not in unlabelled}
    return _relabel(examples, saved_spellings(classes, is_typed, data), unlabelled)


def training_labels(task: FinetuneTask, examples: Sequence[TaskExample]) -> list[str]:
    """The output labels of a new head for these training examples."""
    if task.label_names or task.head.num_outputs or not examples:
        return list(task.label_names)
    labels = task.head.labels_in(examples)
    if not 2 <= len(labels) <= MAX_LABELS:
        advice = "Check data.label" + (", or for numbers use the task regress" if task.head in CLASS_HEADS else "")
        raise UserError(
            f"From {examples[0].location} on, the labels are {list_labels(labels) or 'all empty'}: {len(labels):,} of "
            f"them, where 2 to {MAX_LABELS:,} are needed. {advice}."
        )
    locations = defaultdict(list)
    for example in examples:
        for label in task.head.labels_in([example]):
            locations[label].append(example.location)
    log.info("The labels are %s.", list_labels(labels))
    rare = [label for label in labels if len(locations[label]) == 1]
    if rare:
        first = locations[rare[0]][0]
        log.warning(f"These labels occur only once, and may be mistyped: {list_labels(rare)} (the first at {first}).")
    return labels


def _fit_labels(task: FinetuneTask, head: TaskHead, splits: Splits, files: Mapping[str, Path], advice: str) -> TaskData:
    """Every example is then usable, unlabelled, or skipped as bad. Or else the job stops."""
    fitted = {}
    for split, examples in splits.items():
        if isinstance(head, CLASS_HEADS):
            examples = _fit_classes(task, head, examples, files[split])
        elif isinstance(head, RegressionHead):
            examples = _fit_numbers(examples, splits.get("train", []), head.settings.data)
        fitted[split] = _mark_unknown_labels(head, examples, advice)
    skipped = check_bad_examples(fitted, head.settings.data)
    for split, examples in fitted.items():
        if not split.startswith("test") and not labelled(examples):
            raise UserError(
                f"{files[split]} has no labelled example, only placeholders. To get predictions for such a file, "
                "name it test, and give --data a folder that also holds a labelled dev file."
            )
    if isinstance(head, SequenceHead) and head.settings.data.placeholders is None:
        _check_labels_vary(labelled(fitted["dev"]), files["dev"])
    return TaskData(head, fitted, skipped)


def _fit_classes(task: FinetuneTask, head: TaskHead, examples: list[TaskExample], path: Path) -> list[TaskExample]:
    uses, data = _uses(examples), head.settings.data
    renamed = match_spellings(uses, head.output_labels, data)
    for label, names in task.label_names.items():
        renamed |= {name: label for name in names if name in uses and name != label}
    if renamed:
        changes = ", ".join(f"{label[:40]!r} as {known[:40]!r}" for label, known in list(renamed.items())[:5])
        log.info(f"{path} spells {len(renamed):,} of the labels in another way. Reading {changes}.")
    if data.placeholders is None:
        unlabelled = placeholders.among_classes(uses) - renamed.keys() - set(head.output_labels)
    else:
        unlabelled = placeholders.as_given(uses, data.placeholders)
    return _relabel(examples, renamed, unlabelled)


def _fit_numbers(examples: list[TaskExample], train: list[TaskExample], data: DataSettings) -> list[TaskExample]:
    """A label is still text only if it is a placeholder, such as a question mark."""
    uses = _uses(examples)
    numbers = {label: locations for label, locations in uses.items() if not isinstance(label, str)}
    if data.placeholders is None:
        in_training = [label for label in _uses(train) if not isinstance(label, str)]
        unlabelled = placeholders.among_numbers(numbers, in_training)
    else:
        unlabelled = placeholders.as_given(numbers, data.placeholders)
    return _relabel(examples, {}, unlabelled | (uses.keys() - numbers.keys()))


def _mark_unknown_labels(head: TaskHead, examples: list[TaskExample], advice: str) -> list[TaskExample]:
    """An example is bad if the model has no output for its label."""
    known = list_labels(head.output_labels)

    def marked(example: TaskExample) -> TaskExample:
        unknown = head.unknown_labels(example) if example.is_usable and example.label is not None else []
        if not unknown:
            return example
        return example._replace(problem=f"the label {unknown[0][:40]!r} is not among {known}. {advice}")

    return list(map(marked, examples))


def _check_labels_vary(examples: Sequence[TaskExample], path: Path) -> None:
    """Test files often have one dummy label throughout, and a score against it would mean nothing."""
    first = examples[0].label
    if len(examples) > 1 and all(example.label == first for example in examples):
        shown = "empty" if first == set() else repr(first)[:40]
        finding = f"Every label in {path} is {shown}, as in a test file with a dummy label."
        if path.name.lower().startswith("test"):
            raise UserError(f"{finding} If the labels are real, set 'data.placeholders=[]' to score them.")
        log.warning(f"{finding} If so, the scores mean nothing.")


def match_output_labels(
    task: FinetuneTask, backbone: Backbone, settings: FinetuneSettings, examples: Sequence[TaskExample]
) -> list[str]:
    """For `evaluate`: the label, as the task's files write it, that each of the model's outputs stands for.

    `model.labels` replaces the names in the model's config. A wrong guess would still give a score, so names that
    match no label are refused.
    """
    head, names, model = task.head, settings.model.labels or backbone.output_names, backbone.name
    problem_type = backbone.config.problem_type
    if not backbone.config.architectures:
        hf_class = type(backbone.config).__name__.removesuffix("Config") + head.hf_class
        fix = f'If it has a head for {task.name}, add "architectures": ["{hf_class}"] to its config.'
        raise UserError(f"{model} doesn't name its class. {fix}")
    if not backbone.has_head(head) or (problem_type and head.problem_type and problem_type != head.problem_type):
        kind = ", ".join(filter(None, [*backbone.config.architectures, problem_type]))
        raise UserError(f"{model} ({kind}) has no head for {task.name}. Train one with `megabpdec finetune`.")
    if len(names) != len(backbone.output_names):
        raise UserError(f"model.labels has {len(names)} names, and {model} has {len(backbone.output_names)} outputs.")
    required = head.num_outputs or len(task.label_names)
    if (required and len(names) != required) or (not required and len(names) < 2):
        sizes = f"{len(names)} outputs ({list_labels(names)}), and {task.name} needs {required or 'at least 2'}"
        raise UserError(f"{model} has {sizes}. Choose a model that was trained for this task.")
    if head.num_outputs:
        return []

    in_files = list(task.label_names) or head.labels_in(examples)
    numbers = [str(index) for index in range(len(names))]
    classes = set(in_files) - placeholders.among_classes(in_files) - placeholders.missing_values(in_files)
    classes -= placeholders.as_given(in_files, settings.data.placeholders or ())
    if names == [f"LABEL_{number}" for number in numbers] and set(map(by_value, classes)) <= set(range(len(names))):
        log.warning("%s doesn't name its labels, so output N is taken for label N. model.labels changes that.", model)
        return numbers
    if task.label_names:
        by_name = {canonical(name): label for label, aliases in task.label_names.items() for name in (label, *aliases)}
        labels = [by_name.get(name if name.startswith("-") else canonical(name), name) for name in names]  # -1 isn't 1
        is_match = sorted(labels) == sorted(in_files)
    else:
        in_other_case = [label for label in in_files if label not in names and plain(label) not in names]
        labels = [name if name in in_files else find_key(in_other_case, name) or name for name in names]
        is_match = len(set(labels)) == len(labels) and (head is not NERHead or all(map(TAG.fullmatch, labels)))
    if not is_match:
        raise UserError(
            f"The outputs of {model} are named {list_labels(names)}, and the labels of {task.name} are "
            f"{list_labels(in_files)}. Give the label of each output, in order, as model.labels=A,B."
        )
    return labels
