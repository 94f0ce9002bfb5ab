"""When two spellings are one label, such as 1 and 1.0.

Labels that are written differently are different. But spreadsheets and pandas respell whole files, so a respelling is
undone wherever that merges no two labels of a file.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from decimal import Decimal

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings

log = logging.getLogger(__name__)

LabelUses = Mapping[str, Sequence[str]]  # each of a file's labels, and the locations of the examples that have it

BOOLEANS = ("true", "false")
MAX_RATING = 10
PADDED_INTEGER = re.compile(r"(-?\d+)(\.0*|,00?|(?:[.,]0+)?[eE]\+00)")
NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)([eE][-+]?\d{1,3})?")  # 1,000 is unclear


def plain(label: str) -> str:
    """Undoes what spreadsheets and pandas do to a column: 1 for 1.0 or 1,00, and true for TRUE."""
    if label.lower() in BOOLEANS:
        return label.lower()
    match = PADDED_INTEGER.fullmatch(label)
    return match[1] if match else label


def numeric_value(label: str) -> Decimal | None:
    return Decimal(label.replace(",", ".")) if NUMBER.fullmatch(label) else None


def by_value(label: str) -> Hashable:
    """Equal for all spellings of a number, such as 007 and 7, or 1.10 and 1,1."""
    value = numeric_value(label)
    return plain(label) if value is None else value


def _without_case(label: str) -> str:
    return label.lower().rstrip(".") or label


def _merged(label: str) -> str:
    """Equal for the spellings that data.similar_labels=merge makes one."""
    return _without_case(plain(unicodedata.normalize("NFKC", " ".join(label.split()))))


def are_class_numbers(labels: Collection[str]) -> bool:
    """Whether the labels are small whole numbers, such as 0 and 1, or 1 to 5, and not codes."""
    values = [numeric_value(label) for label in labels]
    return all(value is not None and abs(value) <= len(labels) + 1 and value == int(value) for value in values)


def saved_spellings(uses: LabelUses, is_typed: bool, data: DataSettings) -> dict[str, str]:
    """Maps each label of a training file to its name in the model. No spreadsheet saves a typed file, such as JSON."""
    spellings = {label: label for label in uses} if is_typed else _undo_respelling(uses)
    if data.similar_labels == "merge":
        for group in _similar(uses, _merged):
            spellings |= dict.fromkeys(group, plain(max(group, key=lambda label: len(uses[label]))))
    elif data.similar_labels == "ask":
        _ask_about_similar({spellings[label]: uses[label] for label in uses}, is_typed)
    return spellings


def _undo_respelling(labels: Collection[str]) -> dict[str, str]:
    """Ratings such as 2.0 and 2.5 lose their padding. Codes such as 428.0 and 401.9 keep it."""
    values = [value for label in labels if (value := numeric_value(label)) is not None]
    are_whole = len(values) == len(labels) and all(value == int(value) for value in values)
    is_padded = _in_one_format(labels) and (are_whole or all(abs(value) <= MAX_RATING for value in values))
    return {label: plain(label) if is_padded or label.lower() in BOOLEANS else label for label in labels}


def _in_one_format(labels: Collection[str]) -> bool:
    """Whether the numbers are written as a program writes a column: 2.00 and 2.50, 2.0 and 2.25, or 2 and 2.5."""
    decimals = {label.replace(",", ".").partition(".")[2] for label in labels if numeric_value(label) is not None}
    padded = {digits for digits in decimals if digits.endswith("0")}
    return len(set(map(len, decimals))) <= 1 or not padded or (padded == {"0"} and "" not in decimals)


def _similar(labels: Collection[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[key(label)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _ask_about_similar(uses: LabelUses, is_typed: bool) -> None:
    """Stops for spellings that are more often a slip than two labels, and warns of the other similar ones."""

    def named(group: Sequence[str]) -> str:
        return " and ".join(f"{label[:40]!r} ({uses[label][0]})" for label in group[:2])

    advice = "If they are one label, set data.similar_labels=merge. If not, set data.similar_labels=distinct."
    for group in _similar(uses, _without_case):
        raise UserError(f"The labels {named(group)} differ only in case or a full stop. {advice}")
    for group in _similar(uses, _merged)[:1]:
        if not is_typed and are_class_numbers(uses):
            raise UserError(f"The labels {named(group)} are the same number. {advice}")
        log.warning(f"The labels {named(group)} look alike, and stay distinct. data.similar_labels=merge joins them.")


def match_spellings(labels: Collection[str], known: Collection[str], data: DataSettings) -> dict[str, str]:
    """Maps those of a file's labels that aren't `known` to the known labels that they are respellings of."""
    is_respelt = _in_one_format(labels) or are_class_numbers(known)
    would_merge = _similar(labels, by_value) or _similar(known, by_value)
    keys: list[Callable[[str], Hashable]] = [by_value] if is_respelt and not would_merge else []
    if data.similar_labels == "merge":
        keys.append(_merged)
    matches: dict[str, str] = {}
    for key in keys:
        by_key = {key(label): label for label in known}
        matches |= {label: by_key[key(label)] for label in labels if label not in known and key(label) in by_key}
    return matches
