"""What a table's cells mean: texts, labels, sets of labels and numbers. Where that is unclear, it is refused."""

import math
import re
import unicodedata
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tables import Table

LABEL_SEPARATORS = "|;,\n"
PRINTED_LIST = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}|set\(\)")  # as pandas saves a list, tuple, set or array
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!)")


def as_text(cell: Any, place: str, what: str) -> str:
    if isinstance(cell, list | dict):
        hint = "For several labels, use the task multilabel" if what == "label" else "Correct it"
        raise UserError(f"{place}: the {what} {repr(cell)[:60]} should be one value. {hint}.")
    text = "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()
    if SPREADSHEET_ERROR.fullmatch(text):
        raise UserError(f"{place}: the {what} is {text}, a spreadsheet's error. Put the value back.")
    return text


def _label(cell: Any, place: str) -> str:
    """Spreadsheets and pandas turn 1 into 1.0, and true into TRUE."""
    label = unicodedata.normalize("NFKC", " ".join(as_text(cell, place, "label").split()))
    if label in ("", "nan", "NaN"):
        raise UserError(f"{place} has no label. Give it one, or remove the row.")
    return (
        label.lower()
        if label.lower() in ("true", "false")
        else re.sub(r"^(-?\d+)(?:[.,]00?|(?:[.,]0+)?E\+00)$", r"\1", label)
    )


def classes(table: Table, data: DataSettings) -> list[str]:
    return [_label(cells["label"], place) for place, cells in table.rows]


def label_sets(table: Table, data: DataSettings) -> list[set[str]]:
    written = [(place, cells["label"]) for place, cells in table.rows]
    separator = data.label_separator or _label_separator(written)
    sets = []
    for place, cell in written:
        if not isinstance(cell, list):
            text = as_text(cell, place, "label")
            cell = _items(text.removeprefix("set")[1:-1]) if PRINTED_LIST.fullmatch(text) else text.split(separator)
        labels = [_label(part, place) for part in cell if str(part).strip()]
        if len(set(labels)) < len(labels):
            raise UserError(f"{place} repeats a label. List the names of those that apply, not a 0 or 1 for each.")
        sets.append(set(labels))
    return sets


def _items(printed: str) -> list[str]:
    return [text for _, text in re.findall(r"""(['"])(.*?)\1""", printed)] or re.split(r"[,\s]+", printed)


def _label_separator(written: list[tuple[str, Any]]) -> str:
    texts = [(place, cell.strip()) for place, cell in written if isinstance(cell, str)]
    texts = [(place, text) for place, text in texts if not PRINTED_LIST.fullmatch(text)]
    used = {mark: place for place, cell in reversed(texts) for mark in LABEL_SEPARATORS if mark in cell}
    if len(used) > 1:
        both = " and ".join(f"{mark!r} ({place})" for mark, place in used.items())
        raise UserError(f"The labels hold {both}. Say which one separates them, as in 'data.label_separator=|'.")
    return next(iter(used), LABEL_SEPARATORS[0])


def numbers(table: Table, data: DataSettings) -> list[float]:
    written = [(place, as_text(cells["label"], place, "label").replace("−", "-")) for place, cells in table.rows]
    has_comma = data.decimal == "comma" or (data.decimal == "auto" and _has_decimal_comma(written, table.separator))
    values = []
    for place, text in written:
        plain = text.translate(str.maketrans(",.", ".,")) if has_comma else text
        if data.decimal != "auto":
            plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain)
        if not NUMBER.fullmatch(plain) or abs(float(plain)) > 1e30:
            raise UserError(
                f"{place}: the label {text[:40]!r} is not a plain number. Correct it, "
                "or if it groups thousands, name the decimal mark: data.decimal=point or data.decimal=comma."
            )
        values.append(float(plain))
    return values


def _has_decimal_comma(written: list[tuple[str, str]], separator: str) -> bool:
    marked = [(place, text) for place, text in written if "," in text or "." in text]
    has_comma = bool(marked) and all("." not in text for _, text in marked)
    # Semicolons separate columns where the comma is the decimal mark, and there 1.234 is over a thousand.
    if marked and (has_comma or separator == ";") and all(THOUSANDS.fullmatch(text) for _, text in marked):
        place, text = marked[0]
        raise UserError(f"{place}: {text} may be decimals or thousands. Set data.decimal=point or data.decimal=comma.")
    return has_comma
