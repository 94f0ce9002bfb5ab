"""Writes a table's predictions: as TSV, and also as a workbook if a spreadsheet would misread that.

A spreadsheet that opens TSV reads 007 as 7 and 1-2 as a date. It also misreads UTF-8 that has no byte-order mark, and
such a mark would break the programs that read the TSV.
"""

import csv
import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import xlsxwriter

from megabpdec.finetune.spelling import numeric_value
from megabpdec.finetune.tasks.base import TaskExample

log = logging.getLogger(__name__)

Cell = str | float | None

FORMULA_SIGNS = ("=", "+", "-", "@")
PLAIN_CELL = re.compile(r"[A-Za-z_ ]*|0|-?[1-9][0-9]{0,10}")  # words, or a number that is shown in full
MAX_SHEET_ROWS = 1_048_576  # these two are Excel's limits
MAX_CELL_LENGTH = 32_767
MAX_TEXT_SHOWN = 200  # enough to recognise a row by


def write_tsv(path: Path, examples: Sequence[TaskExample], predictions: Sequence[Cell]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        table.writerows([_not_a_formula(cell) for cell in row] for row in _rows(examples, predictions))


def _rows(examples: Sequence[TaskExample], predictions: Sequence[Cell]) -> list[list[Cell]]:
    rows: list[list[Cell]] = [["index", "prediction", "id"]]
    rows += [[int(each.id), cell, each.given_id] for each, cell in zip(examples, predictions, strict=True)]
    has_ids = any(example.given_id is not None for example in examples)
    return rows if has_ids else [row[:2] for row in rows]


def _not_a_formula(cell: Cell) -> Cell:
    """A spreadsheet runs no cell that starts with an apostrophe. It runs no number either, such as -1."""
    if not isinstance(cell, str):
        return cell
    is_formula = len(cell) > 1 and cell.startswith(FORMULA_SIGNS) and numeric_value(cell) is None
    # `csv` wouldn't quote a carriage return.
    return ("'" + cell if is_formula else cell).replace("\r", "\n")


def needs_workbook(labels: Sequence[str], examples: Sequence[TaskExample]) -> bool:
    """Whether a spreadsheet that opens the TSV may change one of these labels, or an example's id."""
    return not all(map(PLAIN_CELL.fullmatch, [*labels, *(example.given_id or "" for example in examples)]))


def write_workbook(path: Path, examples: Sequence[TaskExample], predictions: Sequence[Cell]) -> None:
    rows = _rows(examples, predictions)
    longest = max(len(str(cell)) for row in rows for cell in row)
    if len(rows) > MAX_SHEET_ROWS or longest > MAX_CELL_LENGTH:
        log.warning(f"{path.name} is not written, since a spreadsheet can't hold it. Use the TSV file.")
        return
    texts = ["text", *(_beginning(" | ".join(example.texts)) for example in examples)]
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("predictions")
        for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
            for column, cell in enumerate([*row, text]):
                if cell is not None and cell != "":
                    write = sheet.write_string if isinstance(cell, str) else sheet.write_number
                    write(number, column, cell)
    path.write_bytes(content.getvalue())


def _beginning(text: str) -> str:
    return text if len(text) <= MAX_TEXT_SHOWN else f"{text[:MAX_TEXT_SHOWN]}…"
