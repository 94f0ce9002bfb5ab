"""Tells a placeholder, which marks an example as unlabelled, from a real label that is spelt the same."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from megabpdec.config.loading import NULLS
from megabpdec.errors import UserError
from megabpdec.finetune.spelling import LabelUses, are_class_numbers, by_value, numeric_value

log = logging.getLogger(__name__)

NUMBERS = (-1, -100)  # as in Hugging Face's test splits and in PyTorch's losses
SYMBOLS = ("-", "?")  # as in SNLI and in Weka
MISSING = ("NaN", "<NA>", r"\N", "#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!")
MISSING_OR_REAL = ("nan", "na", "n/a", "null", "none")  # Min Nan, North America, a severity of "none"
RARE = 1 / 5  # of the rarest other class
MIN_EXPECTED_IN_DEV = 3  # a class that is due this often is absent by chance 5% of the time
MIN_DISTINCT_NUMBERS = 5  # fewer regression labels show no scale


def among_classes(labels: Collection[str]) -> set[str]:
    """The labels that look like placeholders beside the others. In -1 and 1, or - and +, both are classes."""
    values = {label: numeric_value(label) for label in labels}
    others = [label for label in labels if label not in SYMBOLS and values[label] not in NUMBERS]
    numbers = [value for label in others if (value := values[label]) is not None]
    found = set()
    if all(any(map(str.isalnum, label)) for label in others):
        found |= {label for label in labels if label in SYMBOLS}
    if all(number >= 0 for number in numbers):
        for number in NUMBERS:
            is_end_of_scale = max(numbers, default=0) == -number and set(numbers) != {0, 1}
            found |= {label for label in labels if values[label] == number and not is_end_of_scale}
    return found


def missing_values(labels: Collection[str]) -> set[str]:
    """The labels that programs write for a missing value. NA and None are such only beside class numbers."""
    words = {label for label in labels if label.lower() in MISSING_OR_REAL}
    classes = set(labels) - set(MISSING) - words - among_classes(labels)
    return (set(labels) & set(MISSING)) | (words if len(classes) > 1 and are_class_numbers(classes) else set())


def in_training(uses: LabelUses, in_dev: LabelUses) -> set[str]:
    """The placeholders among a training file's labels. One that may be a class must be about as common as one."""
    placeholders = among_classes(uses)
    if len(uses) - len(placeholders) < 2:
        return set()
    doubtful = {label for label in uses if label.lower() in MISSING_OR_REAL}
    classes = uses.keys() - placeholders - doubtful
    if set(map(numeric_value, classes)) == {0, 1}:  # -1, 0 and 1 may be a scale
        doubtful |= {label for label in placeholders if numeric_value(label) == -1}

    rarest = min((len(uses[label]) for label in classes), default=0)
    dev_per_train = sum(map(len, in_dev.values())) / sum(map(len, uses.values()))
    for label in sorted(doubtful):
        if len(uses[label]) < RARE * rarest:
            raise _unclear(label, uses[label], "is far rarer than any other")
        if len(uses[label]) * dev_per_train >= MIN_EXPECTED_IN_DEV and not as_given(in_dev, [label]):
            raise _unclear(label, uses[label], "never occurs in the dev file")
        log.warning(f"The label {label!r} ({uses[label][0]}) is learnt as a class. {_advice(label)}")
    return placeholders - doubtful


def among_numbers(uses: Mapping[float, Sequence[str]]) -> set[float]:
    """The placeholders among a file's regression labels."""
    lowest, *others = sorted(uses)
    if lowest not in NUMBERS:
        return set()
    if not others:
        return {lowest}
    is_only_negative = len(others) >= MIN_DISTINCT_NUMBERS and others[0] >= 0
    if is_only_negative and others[0] - lowest > 1.5 * np.percentile(np.diff(others), 90):
        raise _unclear(f"{lowest:g}", uses[lowest], "is the only negative one, and lies apart from the others")
    return set()


def as_given(labels: Collection[str], given: Sequence[str]) -> set[str]:
    """The labels that data.placeholders names."""
    wanted = set(map(by_value, given))
    return {label for label in labels if by_value(label) in wanted}


def _unclear(label: str, locations: Sequence[str], reason: str) -> UserError:
    return UserError(
        f"{locations[0]}: the label {label!r}, on {len(locations):,} of the examples, {reason}. "
        f"{_advice(label)} If it is a real label, set 'data.placeholders=[]'."
    )


def _advice(label: str) -> str:
    setting = f"""'data.placeholders=["{label}"]'""" if label in NULLS else f"data.placeholders={label}"
    return f"If it marks unlabelled examples, set {setting}."
