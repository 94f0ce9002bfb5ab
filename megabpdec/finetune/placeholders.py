"""Tells a placeholder, which marks an example as unlabelled, from a real label that is spelt the same."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.spelling import LabelUses, are_class_numbers, by_value, numeric_value

log = logging.getLogger(__name__)

NUMBERS = (-1, -100)  # as in Hugging Face's test splits and in PyTorch's losses
SYMBOLS = ("-", "?")  # as in SNLI and in Weka
MISSING = ("NaN", "<NA>", r"\N", "#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!")
MISSING_OR_REAL = ("nan", "na", "n/a", "null", "none")  # Min Nan, North America, a severity of "none"
RARE = 1 / 5  # of the rarest other class


def as_given(labels: Collection[Any], given: Sequence[str]) -> set[Any]:
    """The labels that data.placeholders names."""
    wanted = set(map(by_value, given))
    return {label for label in labels if by_value(str(label)) in wanted}


def among_classes(labels: Collection[str]) -> set[str]:
    """The labels that look like placeholders beside the others. In -1 and 1, or - and +, both are classes."""
    values = {label: numeric_value(label) for label in labels}
    others = [label for label in labels if label not in SYMBOLS and values[label] not in NUMBERS]
    numbers = {value for label in others if (value := values[label]) is not None}
    found = set()
    if all(any(map(str.isalnum, label)) for label in others):
        found |= {label for label in labels if label in SYMBOLS}
    if numbers != {1} and all(number >= 0 for number in numbers):
        found |= {label for label in labels if values[label] in NUMBERS}
    return found


def missing_values(labels: Collection[str]) -> set[str]:
    """The labels that programs write for a missing value. NA and None are such only beside class numbers."""
    words = {label for label in labels if label.lower() in MISSING_OR_REAL}
    classes = set(labels) - set(MISSING) - words - among_classes(labels)
    return (set(labels) & set(MISSING)) | (words if len(classes) > 1 and are_class_numbers(classes) else set())


def in_training(uses: LabelUses, dev_labels: Collection[str]) -> set[str]:
    """The placeholders among a training file's labels. -1, 0 and 1 are a scale if -1 is used as a class would be."""
    placeholders = among_classes(uses)
    classes = uses.keys() - placeholders
    if len(classes) < 2:
        return set()
    doubtful = {label for label in classes if label.lower() in MISSING_OR_REAL}
    if set(map(numeric_value, classes)) == {0, 1}:
        for label in as_given(placeholders, ["-1"]):
            is_rare = len(uses[label]) < RARE * min(len(uses[other]) for other in classes)
            if is_rare or not as_given(dev_labels, [label]):
                raise _unclear(label, uses[label], "is rare" if is_rare else "never occurs in the dev file")
            placeholders.remove(label)
            doubtful.add(label)
    for label in sorted(doubtful):
        advice = "If it marks unlabelled examples, name it in data.placeholders."
        log.warning(f"The label {label!r} ({uses[label][0]}) is learnt as a class. {advice}")
    return placeholders


def among_numbers(uses: Mapping[float, Sequence[str]]) -> set[float]:
    """A regression label of -1 is a placeholder if the file has no other. If it only lies apart, the job asks."""
    values = sorted(uses)
    if not values or values[0] not in NUMBERS:
        return set()
    gaps = [higher - lower for lower, higher in pairwise(values)]
    if len(gaps) > 2 and values[1] >= 0 and gaps[0] > max(gaps[1:]):
        raise _unclear(f"{values[0]:g}", uses[values[0]], "is the only negative one, and lies apart from the others")
    return set() if gaps else set(values)


def _unclear(label: str, locations: Sequence[str], reason: str) -> UserError:
    return UserError(
        f"{locations[0]}: the label {label!r}, on {len(locations):,} of the examples, {reason}. If it marks unlabelled "
        f"examples, set data.placeholders={label}. If it is a real label, set 'data.placeholders=[]'."
    )
