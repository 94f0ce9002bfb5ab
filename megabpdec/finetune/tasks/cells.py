"""Reads a table's cell as a text, a class, a set of labels or a number. Cells of JSON and Arrow have types already."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.placeholders import SYMBOLS
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.spelling import BOOLEANS, numeric_value
from megabpdec.finetune.tasks.base import BadExample

LabelCells = Mapping[str, Any]  # a file's whole column of labels, by each cell's location
LabelParser = Callable[[Any], Any]  # raises `BadExample`

LABEL_SEPARATORS = "|;,\n"
QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
LIST_ITEM = re.compile(rf"(?:np\.\w+\()?({QUOTED}|[-+]?\d[\d.]*+)\)?(?:[,\s]++|$)")
BRACKETED = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}|set\(()\)", re.DOTALL)
HAS_MARK = re.compile(r"[-+]?\d*[.,][\d.,eE+-]+")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
MAX_NUMBER = 1e30


def as_text(cell: Any, what: str) -> str:
    if isinstance(cell, list | dict | bytes):
        hint = "For several labels, use the task multilabel" if what == "label" else "Correct it"
        raise BadExample(f"the {what} {repr(cell)[:60]} should be one value. {hint}")
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_missing else str(cell).strip()


def _as_label(cell: Any) -> str:
    """Only what can't be seen is changed: the kind and number of spaces, and how accents are encoded."""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, float) and cell.is_integer():  # as numbers, 1.0 and 1 are the same
        return str(int(cell))
    return unicodedata.normalize("NFC", re.sub(r"[^\S\t\n]+", " ", as_text(cell, "label")))


def class_parser(cells: LabelCells, data: DataSettings, separator: str) -> LabelParser:
    return _parse_class


def _parse_class(cell: Any) -> str:
    label = _as_label(cell)
    if not label:
        raise BadExample("it has no label")
    return label


def label_set_parser(cells: LabelCells, data: DataSettings, separator: str) -> LabelParser:
    texts = {location: cell.strip() for location, cell in cells.items() if isinstance(cell, str) and cell.strip()}
    # [a, b] is a list only if the whole column is written so. Otherwise the brackets belong to a label.
    all_bracketed = all(map(BRACKETED.fullmatch, texts.values()))
    plain = {location: text for location, text in texts.items() if _list_items(text, all_bracketed) is None}
    return partial(_parse_label_set, data.label_separator or _label_separator(plain), all_bracketed)


def _parse_label_set(separator: str, all_bracketed: bool, cell: Any) -> set[str]:
    items = cell if isinstance(cell, list) else [cell]
    if isinstance(cell, str):
        listed = _list_items(cell.strip(), all_bracketed)
        items = cell.split(separator) if listed is None else listed
    labels = [label for label in map(_as_label, items) if label]
    are_values = all(numeric_value(label) is not None or label.lower() in BOOLEANS for label in labels)
    if are_values and len(set(labels)) < len(labels):
        raise BadExample("it repeats a label. Name the labels that apply, not a 0 or 1 for each")
    return set(labels)


def _list_items(text: str, all_bracketed: bool) -> list[str] | None:
    """The items of a list, tuple, set or array as JSON, Python or NumPy prints it. None if the text isn't one."""
    match = BRACKETED.fullmatch(text)
    if not match:
        return None
    inside = match[match.lastindex or 0].strip()
    if not LIST_ITEM.sub("", inside):
        return [_unquoted(item) for item in LIST_ITEM.findall(inside)]
    if all_bracketed and not re.search(r"[\]})]\W*[\[{(]", inside):  # (a)|(b) is two labels
        return [_unquoted(item.strip()) for item in inside.split(",")]
    return None


def _unquoted(item: str) -> str:
    if re.fullmatch(QUOTED, item):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(item).encode().decode()  # half of a surrogate pair fails here
    return item


def _label_separator(texts: Mapping[str, str]) -> str:
    used: dict[str, str] = {}  # each separator, and where it first occurs
    for location, text in texts.items():
        used = {mark: location for mark in LABEL_SEPARATORS if mark in text} | used
    if len(used) > 1:
        both = " and ".join(f"{mark!r} ({location})" for mark, location in used.items())
        raise UserError(f"The labels hold {both}. Say which one separates them, as in 'data.label_separator=|'.")
    return next(iter(used), LABEL_SEPARATORS[0])


def number_parser(cells: LabelCells, data: DataSettings, separator: str) -> LabelParser:
    has_comma = data.decimal == "comma" or (data.decimal == "auto" and _has_decimal_comma(cells, separator))
    return partial(_parse_number, data, has_comma)


def _parse_number(data: DataSettings, has_comma: bool, cell: Any) -> float | str:
    """A placeholder that isn't a number stays text."""
    text = plain = _parse_class(cell)
    if text in (SYMBOLS if data.placeholders is None else data.placeholders) and numeric_value(text) is None:
        return text
    if isinstance(cell, str):
        plain = text.replace("−", "-").translate(str.maketrans(",.", ".,") if has_comma else {})
        if data.decimal != "auto":
            plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain)
    with suppress(ValueError):
        if abs(float(plain)) <= MAX_NUMBER and "_" not in plain:
            return float(plain)
    advice = ". If it groups thousands, set data.decimal=point or data.decimal=comma" if "," in text else ""
    raise BadExample(f"the label {text[:40]!r} is not a plain number{advice}")


def _has_decimal_comma(cells: LabelCells, separator: str) -> bool:
    texts = {location: cell.strip().replace("−", "-") for location, cell in cells.items() if isinstance(cell, str)}
    marked = {location: text for location, text in texts.items() if HAS_MARK.fullmatch(text)}
    has_comma = bool(marked) and all("." not in text for text in marked.values())
    # Semicolons separate columns where the comma is the decimal mark, and there 1.234 is over a thousand.
    if marked and (has_comma or separator == ";") and all(map(THOUSANDS.fullmatch, marked.values())):
        location, text = next(iter(marked.items()))
        advice = "Set data.decimal=point or data.decimal=comma."
        raise UserError(f"{location}: {text} may be decimals or thousands. {advice}")
    return has_comma
