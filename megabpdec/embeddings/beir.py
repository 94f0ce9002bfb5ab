"""Reads a retrieval set in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megabpdec.embeddings.ranking import Document, RetrievalSet
from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import fixed_subset
from megabpdec.readers import plain_name
from megabpdec.readers.delimited import TableDialect
from megabpdec.readers.labelled import json_cells, read_json_records, read_table
from megabpdec.readers.records import Column, SkipRecord
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

RENAME = "that name in the file"
TEXT_COLUMNS = [
    Column("id", ["_id", "id"], RENAME),
    Column("text", ["text"], RENAME),
    Column("title", ["title"], RENAME, is_required=False),
]
QRELS_COLUMNS = [
    Column("query", ["query-id", "query_id", "qid"], RENAME),
    Column("document", ["corpus-id", "corpus_id", "doc_id", "docid"], RENAME),
    Column("grade", ["score", "relevance"], RENAME),
]


def find_beir_files(folder: Path, data: DataSettings) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder. Give --data the folder with corpus.jsonl, queries.jsonl and qrels/."
        )
    return {
        "corpus": _find(folder, "corpus", (".jsonl", ".json")),
        "queries": _find(folder, "queries", (".jsonl", ".json")),
        "qrels": _find(folder / "qrels", data.split, (".tsv", ".csv"), ", or choose another with data.split"),
    }


def _find(folder: Path, stem: str, suffixes: tuple[str, ...], advice: str = "") -> Path:
    paths = sorted(folder.glob("[!.]*"))
    found = [path for path in paths if plain_name(path).name in [stem.lower() + suffix for suffix in suffixes]]
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1].name} could both be the {stem} file. Move one away.")
    if not found:
        present = f" It has {list_some(path.name for path in paths)}." if paths else ""
        raise UserError(f"{folder} has no {stem}{suffixes[0]}.{present} Save the file there{advice}.")
    return found[0]


def read_beir(files: dict[str, Path], data: DataSettings) -> RetrievalSet:
    """Reads the whole corpus once, so that a bad line shows before any search. Only the relevant documents are kept."""
    grades = _read_qrels(files["qrels"], data)
    texts, total = dict[str, str](), 0
    for location, id, text, _ in _read_texts(files["queries"], data):
        total += 1
        if id in grades and texts.setdefault(id, text) != text:
            raise UserError(f"{location}: an earlier query has the id {id!r} too. Give each its own.")
    _check_found(set(grades), set(texts), "queries", files, "queries", "They are left out")
    if len(texts) < total:
        log.info(f"{total - len(texts):,} of the {total:,} queries have no judgement, and are left out.")
    queries = {id: texts[id] for id in fixed_subset(sorted(texts), data.dev_rows)}

    wanted = {document for query in queries for document, grade in grades[query].items() if grade > 0}
    if not wanted:
        raise UserError(f"{files['qrels']} marks no document as relevant. Give relevant ones a score of 1 or more.")
    relevant, own_entries, size = dict[str, str](), set(), 0
    for location, id, text, title in _read_texts(files["corpus"], data):
        size += 1
        if id in relevant:
            raise UserError(f"{location}: an earlier document has the id {id!r} too. Give each its own.")
        if id in wanted:
            relevant[id] = _titled(title, text)
        if queries.get(id) == text and id not in grades[id]:
            own_entries.add(id)
    _check_found(wanted, set(relevant), "relevant documents", files, "corpus", "They count as not retrieved")
    if own_entries:
        log.info(f"{len(own_entries):,} queries are in the corpus under their own id. None can retrieve itself.")

    def others() -> Iterator[Document]:
        in_corpus = _read_texts(files["corpus"], data)
        return (Document(id, _titled(title, text)) for _, id, text, title in in_corpus if id not in relevant)

    return RetrievalSet(queries, grades, relevant, others, size, frozenset(own_entries))


def _titled(title: str, text: str) -> str:
    return f"{title} {text}".strip()


def _check_found(judged: set[str], found: set[str], what: str, files: dict[str, Path], file: str, effect: str) -> None:
    missing = list_some(repr(id[:40]) for id in sorted(judged - found))
    if not found:
        raise UserError(f"{files[file]} has none of the {what} of {files['qrels']}: {missing}. Check their ids.")
    if missing:
        log.warning(f"{files[file]} lacks {len(judged - found):,} of the {len(judged):,} {what}: {missing}. {effect}.")


def _read_texts(path: Path, data: DataSettings) -> Iterator[tuple[str, str, str, str]]:
    """Each record's location, id, text and title. A text may be empty, as some of BEIR's are."""
    for line, _, content in read_json_records(path, data.encoding):
        location, cells = f"{path} line {line}", json_cells(content, TEXT_COLUMNS)
        if isinstance(cells, SkipRecord):
            raise UserError(f"{location}: {cells.problem}.")
        text, title = (cells.get(role) for role in ("text", "title"))
        if isinstance(text, list | dict) or isinstance(title, list | dict):
            raise UserError(f"{location}: the text and the title should each be one string. Correct it.")
        text, title = ("" if each is None else str(each).strip() for each in (text, title))
        yield location, _as_id(cells["id"], location), text, title


def _as_id(cell: Any, location: str) -> str:
    if type(cell) not in (str, int) or not str(cell).strip():
        raise UserError(f"{location}: the id {repr(cell)[:60]} should be a text or a whole number. Correct it.")
    return str(cell).strip()


def _as_grade(cell: str, location: str) -> int:
    with suppress(ValueError):
        if (number := float(cell.replace(",", "."))).is_integer():
            return int(number)
    raise UserError(f"{location}: the score {cell[:40]!r} is not a whole number. Correct it.")


def _read_qrels(path: Path, data: DataSettings) -> dict[str, dict[str, int]]:
    header = [column.names[0] for column in QRELS_COLUMNS]
    table = read_table(
        path, QRELS_COLUMNS, data.encoding, TableDialect(data.quotes, literal_quotes=True, header=header)
    )
    grades: dict[str, dict[str, int]] = {}
    for line, _, cells in table.rows:
        location = f"{path} line {line}"
        if isinstance(cells, SkipRecord):
            if cells.problem:
                raise UserError(f"{location}: {cells.problem}. The columns are {', '.join(header)}.")
            continue
        query, document = _as_id(cells["query"], location), _as_id(cells["document"], location)
        grade = _as_grade(cells["grade"], location)
        if grades.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UserError(f"{location}: an earlier line gives {document!r} another score for {query!r}. Remove one.")
    if not grades:
        raise UserError(f"{path} holds no judgements.")
    return grades
