"""Labelled texts or pairs in a table: GLUE's files, or the user's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.cells import as_text
from megabpdec.finetune.head import Example
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tables import Column, Dialect, Table, read_table

TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Labelled:
    """The names are those that each column usually has."""

    golds: Callable[[Table, DataSettings], Sequence[Any]]
    text: Sequence[str] = ("text", "sentence", "text1", "text_a", "sentence1")
    pair: Sequence[str] = ("text_pair", "text2", "text_b", "sentence2")
    label: Sequence[str] = ("label", "labels", "score")
    needs_pair: bool = False
    dialect: Dialect = field(default_factory=Dialect)

    def __call__(self, path: Path, data: DataSettings, labelled: bool) -> Iterator[Example]:
        columns = [Column.of(data, "text", self.text), Column.of(data, "pair", self.pair, self.needs_pair)]
        columns.append(Column.of(data, "label", self.label) if labelled else Column("label", [], is_needed=False))
        table = read_table(path, columns, data, self.dialect)
        golds = self.golds(table, data) if labelled else [None] * len(table.rows)
        for index, ((place, cells), gold) in enumerate(zip(table.rows, golds, strict=True)):
            texts = tuple(as_text(cells[key], place, "text") for key in ("text", "pair") if key in cells)
            if labelled and index == len(golds) - 1 and texts[0].casefold().rstrip(":") in TOTALS:
                raise UserError(f"{place} looks like a spreadsheet's row of totals. Remove it, or move it up.")
            if not (any(texts) if self.needs_pair else all(texts)):  # a few of GLUE's pairs lack one text
                raise UserError(f"{place} has no text. Fill it in, or remove the row.")
            yield Example(str(index), texts, gold, place)
