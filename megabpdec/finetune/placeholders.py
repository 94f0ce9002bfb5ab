"""Tells a placeholder, which marks an example as unlabelled, from a real label that is spelt the same."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.spelling import LabelUses, are_class_numbers, by_value, numeric_value

log = logging.getLogger(__name__)

NUMBERS = (-1, -100, -99, -999, -9999)  # as in Hugging Face's test splits, PyTorch's losses and surveys
MARK = re.compile(r"[-–—]+|\?+|unlabell?ed", re.IGNORECASE)  # SNLI has a dash, and Weka a question mark
MISSING = ("NaN", "<NA>", r"\N", "#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!")
MISSING_OR_REAL = ("nan", "na", "n/a", "null", "none")  # Min Nan, North America, a severity of "none"
RARE = 1 / 3  # as a share of the rarest other class


def as_given(labels: Collection[Any], given: Sequence[str]) -> set[Any]:
    """The labels that data.placeholders names."""
    wanted = set(map(by_value, given))
    return {label for label in labels if by_value(str(label)) in wanted}


def among_classes(labels: Collection[str]) -> set[str]:
    """The labels that look like placeholders beside the others. In -1 and 1, or - and +, both are classes."""
    values = {label: numeric_value(label) for label in labels}
    marks = set(filter(MARK.fullmatch, labels))
    others = [label for label in labels if label not in marks and values[label] not in NUMBERS]
    numbers = {value for label in others if (value := values[label]) is not None}
    found = marks if all(any(map(str.isalnum, label)) for label in others) else set()
    for label, value in values.items():
        if value in NUMBERS and min(numbers, default=0) > value / 10:
            is_symmetric = max(numbers, default=0) == -value
            if not is_symmetric or numbers == {0, 1}:  # -1 often marks the unlabelled examples of a binary task
                found.add(label)
    return found


def missing_values(labels: Collection[str]) -> set[str]:
    """The labels that programs write for a missing value. NA and None are such only beside class numbers."""
    words = {label for label in labels if label.lower() in MISSING_OR_REAL}
    classes = set(labels) - set(MISSING) - words - among_classes(labels)
    return (set(labels) & set(MISSING)) | (words if len(classes) > 1 and are_class_numbers(classes) else set())


def in_training(uses: LabelUses, dev_labels: Collection[str]) -> set[str]:
    """The placeholders among a training file's labels. -1 may be a class if it is used as a class would be."""
    placeholders = among_classes(uses)
    classes = uses.keys() - placeholders
    if len(classes) < 2:
        return set()
    doubtful = {label for label in classes if label.lower() in MISSING_OR_REAL}
    for label in as_given(placeholders, ["-1"]):
        is_rare = len(uses[label]) < RARE * min(len(uses[other]) for other in classes)
        is_in_dev = bool(as_given(dev_labels, [label]))
        if set(map(numeric_value, classes)) == {0, 1}:  # -1, 0 and 1 are a usual scale
            if is_rare or not is_in_dev:
                raise _unclear(label, uses[label], "is rare" if is_in_dev else "never occurs in the dev file")
            placeholders.remove(label)
            doubtful.add(label)
        elif is_in_dev and not is_rare:
            raise _unclear(label, uses[label], "is as common as a class")
    for label in sorted(doubtful):
        _warn_of_real_label(label, uses[label])
    return placeholders


def among_numbers(uses: Mapping[float, Sequence[str]], training_labels: Collection[float]) -> set[float]:
    """A regression label of -1 is a placeholder if its file has no other. If it only lies apart, the job asks."""
    if len(uses) == 1 and min(uses) in NUMBERS:
        return set(uses)
    values = sorted({*uses, *training_labels})
    if len(values) < 3 or values[0] not in NUMBERS or values[0] not in uses or values[1] < values[0] / 10:
        return set()
    label, locations = f"{values[0]:g}", uses[values[0]]
    gaps = [higher - lower for lower, higher in pairwise(values)]
    if gaps[0] > max(gaps[1:]):
        raise _unclear(label, locations, "lies apart from the others")
    if values[-1] != -values[0]:
        _warn_of_real_label(label, locations)
    return set()


def _warn_of_real_label(label: str, locations: Sequence[str]) -> None:
    advice = "If it marks unlabelled examples, name it in data.placeholders."
    log.warning(f"The label {label!r} ({locations[0]}) is taken for a real one. {advice}")


def _unclear(label: str, locations: Sequence[str], reason: str) -> UserError:
    return UserError(
        f"{locations[0]}: the label {label!r}, on {len(locations):,} of the examples, {reason}. If it marks unlabelled "
        f"examples, set data.placeholders={label}. If it is a real label, set 'data.placeholders=[]'."
    )
