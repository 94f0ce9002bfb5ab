"""Which of a task's labels each of a model's outputs stands for. A wrong guess would still give a score."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from megabpdec.errors import UserError
from megabpdec.finetune.entities import TAG, Entities
from megabpdec.finetune.head import Example, Head
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.tasks import Task, plain
from megabpdec.text.records import find_key

log = logging.getLogger(__name__)

MOST_LABELS = 10_000


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:20]) + (", ..." if len(labels) > 20 else "")


def new_labels(task: Task, examples: Sequence[Example]) -> list[str]:
    """For a head that will be trained on these examples."""
    if task.labels or task.head.outputs:
        return list(task.labels)
    labels, where = task.head.labels_in(examples), examples[0].place
    if not 2 <= len(labels) <= MOST_LABELS:
        raise UserError(
            f"From {where} on, the labels are {_listed(labels) or 'all empty'}: {len(labels):,} of them, where "
            f"2 to {MOST_LABELS:,} are needed. Check data.label, or for numbers use the task regress."
        )
    places = defaultdict(list)
    for example in examples:
        for label in task.head.labels_in([example]):
            places[label].append(example.place)
    spelled: dict[str, str] = {}
    for label in labels:
        if (other := spelled.setdefault(label.casefold().rstrip("."), label)) != label:
            raise UserError(
                f"The labels {other!r} ({places[other][0]}) and {label!r} ({places[label][0]}) differ only in case "
                "or a full stop. Spell them alike, or further apart."
            )
    log.info("The labels are %s.", _listed(labels))
    if lone := [label for label in labels if len(places[label]) == 1]:
        log.warning("Used only once, so perhaps mistyped: %s (the first at %s).", _listed(lone), places[lone[0]][0])
    return labels


def trained_labels(task: Task, source: Backbone, given: list[str] | None, examples: Sequence[Example]) -> list[str]:
    """For the head that the model has, as the task's files write them. `given` replaces the model's own names."""
    head, names = task.head, given or source.labels
    problem = source.config.problem_type
    if not source.has_head(head) or (problem and head.problem_type and problem != head.problem_type):
        kind = ", ".join(filter(None, [*(source.config.architectures or ["no class named"]), problem]))
        raise UserError(f"{source.name} ({kind}) has no head for {task.name}. Train one with `megabpdec finetune`.")
    if len(names) != len(source.labels):
        raise UserError(f"model.labels has {len(names)} names, and {source.name} has {len(source.labels)} outputs.")
    wanted = head.outputs or len(task.labels)
    if len(names) != wanted if wanted else len(names) < 2:
        sizes = f"{len(names)} outputs ({_listed(names)}), and {task.name} needs {wanted or 'at least 2'}"
        raise UserError(f"{source.name} has {sizes}. Choose a model that was trained for this task.")
    if head.outputs:
        return []

    written = list(task.labels) or head.labels_in(examples)
    numbers = [str(index) for index in range(len(names))]
    if names == [f"LABEL_{number}" for number in numbers] and set(written) <= set(numbers):
        log.warning("%s doesn't name its labels, so output N is taken for label N. See model.labels.", source.name)
        return numbers
    if task.labels:
        meanings = {plain(name): label for label, others in task.labels.items() for name in (label, *others)}
        labels = [meanings.get(name if name.startswith("-") else plain(name), name) for name in names]
        fits = sorted(labels) == sorted(written)
    else:
        labels = [find_key(written, name) or name for name in names]
        fits = len(set(labels)) == len(labels) and (head is not Entities or all(map(TAG.fullmatch, labels)))
    if not fits:
        raise UserError(
            f"The outputs of {source.name} are named {_listed(names)}, and the labels of {task.name} are "
            f"{_listed(written)}. Give the label of each output, in order, as model.labels=A,B."
        )
    return labels


def require_known(head: Head, examples: Sequence[Example], fix: str) -> None:
    for example in examples:
        if example.gold is not None and (unknown := head.unknown_labels(example)):
            raise UserError(
                f"{example.place}: the label {unknown[0][:40]!r} is not among {_listed(head.labels)}. {fix}"
            )
