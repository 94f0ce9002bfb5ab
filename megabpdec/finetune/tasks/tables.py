"""Reads the rows of a labelled table as examples, for GLUE, `classify`, `multilabel` and `regress`."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.spelling import numeric_value
from megabpdec.finetune.tasks.base import BadExample, TaskExample
from megabpdec.finetune.tasks.cells import LabelCells, LabelParser, as_text
from megabpdec.finetune.tasks.skipping import usable, warn_of
from megabpdec.readers.delimited import TableDialect
from megabpdec.readers.labelled import read_table
from megabpdec.readers.records import Column, Record, SkipRecord, Table

log = logging.getLogger(__name__)

NAMES_OF_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class TableReader:
    """`text`, `pair`, `label` and `id` list the names that each column may have."""

    label_parser: Callable[[LabelCells, DataSettings, str], LabelParser]  # the string is the table's separator
    text: Sequence[str] = ("text", "sentence", "text1", "text_a", "sentence1")
    pair: Sequence[str] = ("text_pair", "text2", "text_b", "sentence2")
    label: Sequence[str] = ("label", "labels", "score")
    id: Sequence[str] = ("id", "idx", "index", "uid", "guid")
    needs_pair: bool = False
    dialect: TableDialect = TableDialect()  # noqa: RUF009 (it is immutable)
    skips_ragged: bool = False  # whether the task's official files have rows with the wrong number of cells

    def __call__(self, path: Path, data: DataSettings, labelled: bool) -> list[TaskExample]:
        """One example for each row, so that an example's position is its row's."""
        dialect = replace(self.dialect, quotes=data.quotes)
        table = read_table(path, self._columns(data, labelled), data.encoding, dialect)
        refuse_doubtful_quotes(path, table)
        log_columns(path, table, data)
        rows = [(f"{path} {table.unit} {row.line}", row.content) for row in data_rows(table)]
        parse_label = None
        if labelled:
            labels = {location: cells["label"] for location, cells in rows if isinstance(cells, dict)}
            parse_label = self.label_parser(labels, data, table.separator)

        examples = [self._example(index, *row, table, parse_label) for index, row in enumerate(rows)]

        left_out = [location for location, cells in rows if isinstance(cells, SkipRecord) and self._is_expected(cells)]
        warn_of(left_out, "Rows that repeat the header, or have the wrong number of fields, are left out")
        if labelled:
            unlabelled = [example.location for example in usable(examples) if example.label is None]
            warn_of(unlabelled, "Examples with the placeholder -1 are neither learnt nor scored")
        else:
            empty = [example.location for example in examples if not example.texts and not example.problem]
            warn_of(empty, "Rows with no text get an empty prediction")
        return _mark_totals(examples)

    def _columns(self, data: DataSettings, labelled: bool) -> list[Column]:
        is_required = {"text": True, "pair": self.needs_pair, "id": False} | ({"label": True} if labelled else {})
        columns = []
        for role in is_required:
            chosen = getattr(data, role)
            names = [chosen] if chosen else getattr(self, role)
            must_exist = is_required[role] or (bool(chosen) and role != "id")  # often only the test file has ids
            columns.append(Column(role, names, f"data.{role}=NAME", must_exist, may_repeat=role == "id"))
        return columns

    def _is_expected(self, skip: SkipRecord) -> bool:
        return skip.reason == "repeated header" or (self.skips_ragged and skip.reason == "wrong number of fields")

    def _example(
        self,
        index: int,
        location: str,
        cells: dict[str, Any] | SkipRecord,
        table: Table,
        parse_label: LabelParser | None,
    ) -> TaskExample:
        example = TaskExample(str(index), (), None, location)
        if isinstance(cells, SkipRecord):
            return example if self._is_expected(cells) else example._replace(problem=cells.problem)
        if "id" in cells:
            example = example._replace(given_id="" if cells["id"] is None else str(cells["id"]).strip())
        try:
            texts = tuple(as_text(cells[role], "text") for role in ("text", "pair") if role in cells)
            has_text = any(texts) if self.needs_pair else all(texts)  # a few of GLUE's pairs lack one text
            if not parse_label:
                return example._replace(texts=texts) if has_text else example
            if not has_text:
                raise BadExample("it has no text")
            example = example._replace(texts=texts)
            class_names = table.class_names.get("label", ())
            if class_names and cells["label"] == -1:  # Hugging Face's `ClassLabel` stores "no label" as -1
                return example
            return example._replace(label=parse_label(_named(cells["label"], class_names)))
        except BadExample as error:
            return example._replace(problem=str(error))


def refuse_doubtful_quotes(path: Path, table: Table) -> None:
    if table.doubtful_quotes:
        line, _, cell = table.doubtful_quotes
        raise UserError(
            f"{path} line {line}: the quotes in {cell[:60]!r} may be a spreadsheet's, or part of the text. "
            "Set data.quotes=csv to remove them, or data.quotes=literal to keep them."
        )


def log_columns(path: Path, table: Table, data: DataSettings) -> None:
    if table.names:
        ignored = [name for name in table.header[:30] if name.strip() and name not in table.names.values()]
        roles = ", ".join(f"data.{role} is {name!r}" for role, name in table.names.items())
        log.info("%s: %s. Ignored: %s.", path, roles, ", ".join(repr(name[:40]) for name in ignored) or "nothing")
    if data.quotes != "auto" and not table.separator:
        log.warning(f"data.quotes has no effect on {path}, which is not CSV or TSV.")


def data_rows(table: Table) -> list[Record]:
    """The rows as a spreadsheet and pandas both count them. A row of empty cells counts, unless no other follows."""

    def reason(row: Record) -> str:
        return row.content.reason if isinstance(row.content, SkipRecord) else ""

    rows = [row for row in table.rows if reason(row) not in ("above the header", "blank line")]
    while rows and reason(rows[-1]) == "empty":
        rows.pop()
    return rows


def _named(cell: Any, class_names: Sequence[str]) -> Any:
    """Hugging Face's `ClassLabel` stores the index of a label's name."""
    if isinstance(cell, list):
        return [_named(item, class_names) for item in cell]
    return class_names[cell] if isinstance(cell, int) and 0 <= cell < len(class_names) else cell


def _mark_totals(examples: list[TaskExample]) -> list[TaskExample]:
    """A last row is a spreadsheet's total only if its text says so and its label is the sum of the others."""
    last = examples[-1] if examples else None
    if not last or not last.is_usable or last.texts[0].casefold().rstrip(":") not in NAMES_OF_TOTALS:
        return examples
    *values, total = (float(numeric_value(str(example.label)) or 0) for example in usable(examples))
    if not total or total in values or not math.isclose(total, sum(values), rel_tol=1e-3):
        return examples
    return [*examples[:-1], last._replace(problem="it is a row of totals: its label is the sum of the others")]
