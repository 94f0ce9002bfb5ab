"""Reads the tables of `finetune embed`: each row has a query, a text that matches it, and perhaps some that don't."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megabpdec.embeddings.ranking import Document, RetrievalSet
from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import BadExample, TaskExample
from megabpdec.finetune.tasks.cells import as_text
from megabpdec.finetune.tasks.tables import data_rows, log_columns, refuse_doubtful_quotes
from megabpdec.readers.delimited import TableDialect
from megabpdec.readers.labelled import read_table
from megabpdec.readers.records import Column, SkipRecord, Table

log = logging.getLogger(__name__)

COLUMN_NAMES = {
    "text": ["anchor", "query", "question", "sentence1", "text1", "text_a", "text"],
    "pair": [
        "positive",
        "pos",
        "passage",
        "document",
        "context",
        "answer",
        "sentence2",
        "text2",
        "text_b",
        "text_pair",
    ],
    "negative": ["negative", "negatives", "neg"],
}
NUMBERED_NEGATIVE = re.compile(r"\s*negative_\d+\s*", re.IGNORECASE)  # as in sentence-transformers' datasets
LABEL = Column("label", ["label", "labels", "score", "gold_label", "is_duplicate"], "")


def read_pairs(path: Path, data: DataSettings, has_labels: bool) -> list[TaskExample]:
    """An example's `texts` are the query, its positives and its negatives. Its `label` is the number of positives."""
    columns = []
    for role, names in COLUMN_NAMES.items():
        chosen = getattr(data, role)
        columns.append(
            Column(role, [chosen] if chosen else names, f"data.{role}=NAME", role != "negative" or bool(chosen))
        )
    dialect = TableDialect(quotes=data.quotes)
    table = read_table(path, columns, data.encoding, dialect)
    if numbered := [name for name in table.header if NUMBERED_NEGATIVE.fullmatch(name) and not data.negative]:
        columns += [
            Column(f"negative {number}", [name], "data.negative=NAME", is_required=False)
            for number, name in enumerate(numbered, 1)
        ]
        table = read_table(path, columns, data.encoding, dialect)
    refuse_doubtful_quotes(path, table)
    log_columns(path, table, data)
    _refuse_labelled_pairs(path, table, data)
    return [
        _example(str(index), f"{path} {table.unit} {row.line}", row.content)
        for index, row in enumerate(data_rows(table))
    ]


def _refuse_labelled_pairs(path: Path, table: Table, data: DataSettings) -> None:
    """A table of scored pairs has rows that don't match, and training on those as matches would do harm in silence."""
    label, pair = LABEL.find_in(table.header), table.names.get("pair", "")
    if label and not data.pair and not pair.casefold().startswith("pos"):
        raise UserError(
            f"{path} has a column {label!r}, but `embed` takes every row for a pair that matches. Keep only such "
            f"rows, and then remove that column or set data.pair={pair}."
        )


def _example(id: str, location: str, cells: dict[str, Any] | SkipRecord) -> TaskExample:
    if isinstance(cells, SkipRecord):
        return TaskExample(id, (), None, location, cells.problem)
    try:
        query, positives = as_text(cells["text"], "text"), _texts(cells["pair"])
        negatives = [text for role, cell in cells.items() if role not in ("text", "pair") for text in _texts(cell)]
        if not query or not positives:
            raise BadExample(f"it has no {'positive' if query else 'query'}")
    except BadExample as error:
        return TaskExample(id, (), None, location, str(error))
    return TaskExample(id, (query, *positives, *negatives), len(positives), location)


def _texts(cell: Any) -> list[str]:
    return [text for item in (cell if isinstance(cell, list) else [cell]) if (text := as_text(item, "text"))]


def as_retrieval_set(examples: Sequence[TaskExample]) -> RetrievalSet:
    """Each distinct query searches all the distinct positives and negatives."""
    ids = {
        text: str(number) for number, text in enumerate(sorted({text for each in examples for text in each.texts[1:]}))
    }
    matches: dict[str, dict[str, int]] = {}
    for example in examples:
        query, *documents = example.texts
        matches.setdefault(query, {}).update({ids[text]: 1 for text in documents[: example.label]})
    # Among paraphrases, a query is often another row's positive too. It then has that document's id.
    queries = {ids.get(text, f"query {text}"): text for text in matches}
    grades = {id: matches[text] for id, text in queries.items()}
    own_entries = frozenset(id for id, text in queries.items() if text in ids and id not in grades[id])
    wanted = {id for of_query in grades.values() for id in of_query}
    relevant = {id: text for text, id in ids.items() if id in wanted}
    others = [Document(id, text) for text, id in ids.items() if id not in wanted]
    return RetrievalSet(queries, grades, relevant, lambda: others, len(ids), own_entries)
