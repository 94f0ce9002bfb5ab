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
from megabpdec.finetune.placeholders import MARK
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.spelling import NUMBER, numeric_value
from megabpdec.finetune.tasks.base import BadExample

LabelCells = Mapping[str, Any]  # a file's whole column of labels, by each cell's location
LabelParser = Callable[[Any], Any]  # raises `BadExample`

LABEL_SEPARATORS = "|;,\n"
PRINTED_LIST = re.compile(r"""\[['"].*\]|\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}|set\(\)""", re.DOTALL)
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # NumPy 2 prints 1 as np.int64(1)
HAS_MARK = re.compile(r"[-+]?\d*[.,][\d.,eE+-]+")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
MAX_NUMBER = 1e30


def as_text(cell: Any, what: str) -> str:
    if isinstance(cell, list | dict | bytes):
        hint = "For several labels, use the task multilabel" if what == "label" else "Correct it"
        raise BadExample(f"the {what} {repr(cell)[:60]} should be one value. {hint}")
    if what == "text" and cell == "#NAME?":
        raise BadExample("a spreadsheet took the text for a formula, and saved #NAME? in its place. Put the text back")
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
    return partial(_parse_label_set, data.label_separator or _label_separator(cells))


def _parse_label_set(separator: str, cell: Any) -> set[str]:
    if not isinstance(cell, list):
        text = _as_label(cell)
        cell = _list_items(text) if PRINTED_LIST.fullmatch(text) else text.split(separator)
    labels = [label for label in map(_as_label, cell) if label]
    if len(set(labels)) < len(labels):
        raise BadExample("it repeats a label. Name the labels that apply, not a 0 or 1 for each")
    return set(labels)


def _list_items(printed: str) -> list[str]:
    """Read item by item, since NumPy prints no commas between them."""
    inside = printed.removeprefix("set")[1:-1]
    try:
        items = [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in QUOTED.findall(inside)]
        "".join(items).encode()  # fails for half of a surrogate pair
    except (SyntaxError, ValueError):
        raise BadExample(f"the labels {printed[:60]!r} are not a valid list") from None
    unquoted = NUMPY_SCALAR.sub(r"\1", inside)
    spaced = unquoted.replace(",", " ").split()
    return items or (spaced if all(map(NUMBER.fullmatch, spaced)) else unquoted.split(","))


def _label_separator(cells: LabelCells) -> str:
    used: dict[str, str] = {}  # each separator, and where it first occurs
    for location, cell in cells.items():
        if isinstance(cell, str) and not PRINTED_LIST.fullmatch(cell.strip()):
            used = {mark: location for mark in LABEL_SEPARATORS if mark in cell.strip()} | used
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
    is_placeholder = MARK.fullmatch(text) if data.placeholders is None else text in data.placeholders
    if is_placeholder and numeric_value(text) is None:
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
