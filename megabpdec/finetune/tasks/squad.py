"""Reads questions, passages and answers, in SQuAD's nested layout or with one record for each question."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import BadExample, TaskExample
from megabpdec.readers import named_format
from megabpdec.readers.delimited import TableDialect
from megabpdec.readers.json_values import check_surrogates
from megabpdec.readers.labelled import read_json_records, read_table
from megabpdec.readers.records import Column, SkipRecord

log = logging.getLogger(__name__)

NESTING_KEYS = ("data", "paragraphs", "qas")  # each holds a list of the next level's records
QUESTION_KEYS = ("id", "context", "question", "answers", "answer", "answer_start", "is_impossible")
MAX_SHIFT = 16  # characters that may have been added or removed before an answer after its offset was taken
MIN_LEAD = 4  # how many times as far the next occurrence of the answer's text must be
OFFSET_UNITS = (("utf-16-le", 2), ("utf-8", 1))  # browsers and Java count in the first, and other tools in bytes
NOT_AN_OBJECT = SkipRecord("not an object", "it should be a JSON object")


class Answer(NamedTuple):
    text: str
    start: int  # in characters


def read_squad(path: Path, data: DataSettings, labelled: bool, allows_no_answer: bool) -> Iterator[TaskExample]:
    questions = [found for location, record in _records(path, data) for found in _questions(record, location, None)]
    ids = _unique_ids(path, [record.get("id") for _, record in questions])
    moved = []
    for id, (location, record) in zip(ids, questions, strict=True):
        location += f", question {id}"
        try:
            texts = _texts(record)
            given = _given_answers(record) if labelled else []
            answers = [_locate(text, start, record["context"]) for text, start in given]
            if labelled and not answers and not allows_no_answer:
                raise BadExample("it has no answer. For such questions, use the task squad2")
        except BadExample as error:
            yield TaskExample(id, (), None, location, str(error))
            continue
        moved += [id for answer, (_, start) in zip(answers, given, strict=True) if answer.start != start]
        yield TaskExample(id, texts, answers if labelled else None, location)
    if moved:
        log.warning(
            f"{path}: the answer_start of {len(moved):,} answers was wrong or missing, and was moved to the answer's "
            f"text (the first in question {moved[0]})."
        )
    _require_answers(path, [record for _, record in questions if labelled and "question" in record])


def _records(path: Path, data: DataSettings) -> Iterator[tuple[str, Any]]:
    if named_format(path) in ("parquet", "arrow"):
        columns = [Column(key, [key], "", is_required=False) for key in NESTING_KEYS + QUESTION_KEYS]
        table = read_table(path, columns, data.encoding, TableDialect())
        return ((f"{path} {table.unit} {row.line}", row.content) for row in table.rows)
    return ((f"{path} line {record.line}", record.content) for record in read_json_records(path, data.encoding))


def _questions(record: Any, location: str, context: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each question within the record, with its passage as "context". What can't be read has only a "problem"."""
    if not isinstance(record, dict):
        yield location, {"problem": record if isinstance(record, SkipRecord) else NOT_AN_OBJECT}
        return
    context = record.get("context", context)
    nested = next((record[key] for key in NESTING_KEYS if isinstance(record.get(key), list)), None)
    if nested is None or "question" in record:
        yield location, record if context is None else record | {"context": context}
    else:
        for inner in nested:
            yield from _questions(inner, location, context)


def _unique_ids(path: Path, given: Sequence[Any]) -> list[str]:
    """The predictions are stored by id. A question without one gets its index, and a repeated one gets #2, #3..."""
    wanted = [str(index if id in (None, "") else id) for index, id in enumerate(given)]
    taken, counts = set(wanted), Counter[str]()
    ids, renamed = [], []
    for id in wanted:
        counts[id] += 1
        if counts[id] > 1:
            while f"{id}#{counts[id]}" in taken:
                counts[id] += 1
            id = f"{id}#{counts[id]}"
            renamed.append(id)
        ids.append(id.encode(errors="backslashreplace").decode())
    if renamed:
        log.warning(f"{path}: {len(renamed):,} questions repeat an id, so they are given ids such as {renamed[0]!r}.")
    return ids


def _texts(record: dict[str, Any]) -> tuple[str, str]:
    if isinstance(record.get("problem"), SkipRecord):
        raise BadExample(record["problem"].problem)
    for key in ("question", "context"):
        if key not in record:
            raise BadExample(f"it has no {key!r}; found: {_list_keys(record) or 'nothing'}")
        if not isinstance(record[key], str):
            raise BadExample(f"its {key!r} should be a string")
        if skip := check_surrogates(record[key]):
            raise BadExample(skip.problem)
    return record["question"], record["context"]


def _given_answers(record: dict[str, Any]) -> list[tuple[str, int | None]]:
    """The text and offset of each answer, from a list of answers, a single one, or an object of parallel lists."""
    if record.get("is_impossible") is True:
        return []
    pairs: list[tuple[Any, Any]] = []
    answers = _as_list(record.get("answers", record.get("answer")))
    if not all(isinstance(answer, dict) for answer in answers):
        answers = [{"text": answers, "answer_start": record.get("answer_start")}]
    for answer in answers:
        if answer and "text" not in answer:
            raise BadExample(f"an answer has no 'text'; found: {_list_keys(answer)}")
        texts, starts = _as_list(answer.get("text")), _as_list(answer.get("answer_start"))
        if texts and starts and len(texts) != len(starts):
            raise BadExample(f"its answers have {len(texts)} texts and {len(starts)} values of answer_start")
        pairs += zip(texts, starts or [None] * len(texts), strict=False)
    if not all(isinstance(text, str) for text, _ in pairs):
        raise BadExample("an answer's text should be a string")
    return [(text, _offset(start)) for text, start in pairs if text.strip()]


def _list_keys(record: dict[str, Any]) -> str:
    return ", ".join(map(repr, list(record)[:30]))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _offset(value: Any) -> int | None:
    """Files also write an offset as "19" or 19.0, and an unknown one as -1 or null."""
    digits = re.fullmatch(r"([0-9]{1,12})(\.0)?", str(value))
    return int(digits[1]) if digits else None


def _locate(text: str, start: int | None, passage: str) -> Answer:
    """The answer at `start`, or else at the only occurrence of its text that `start` could have meant."""
    if start is not None and passage.startswith(text, start):
        return Answer(text, start)
    pattern = r"\s+".join(map(re.escape, text.split()))  # its spaces may have been cleaned apart from the passage's
    texts = {match.start(): match[1] for match in re.finditer(f"(?=({pattern}))", passage)}
    places = list(texts)
    if not places:
        raise BadExample(f"the answer {text[:60]!r} is not in the passage")
    likely = places if len(places) == 1 or start is None else _meant_by(start, places, passage)
    if len(likely) != 1:
        given = "it has no answer_start" if start is None else f"not at its answer_start, {start}"
        raise BadExample(f"the answer {text[:60]!r} is in the passage {len(places):,} times, but {given}")
    return Answer(texts[likely[0]], likely[0])


def _meant_by(start: int, places: list[int], passage: str) -> list[int]:
    """The places that `start` gives when counted in other units, or else the one that is clearly nearest to it."""
    meant = {len(passage.encode(codec)[: start * size].decode(codec, "ignore")) for codec, size in OFFSET_UNITS}
    meant.add(len(passage.replace("\n", "\0\n")[:start].replace("\0\n", "\n")))  # taken with CRLF, which is now LF
    meant.add(len(passage.replace("\r\n", "\0")[:start].replace("\0", "\r\n")))  # and the reverse
    if exact := meant.intersection(places):
        return list(exact)
    nearest, second = sorted(places, key=lambda place: abs(place - start))[:2]
    shift = abs(nearest - start)
    return [nearest] if shift <= MAX_SHIFT and abs(second - start) >= MIN_LEAD * shift else []


def _require_answers(path: Path, questions: Sequence[dict[str, Any]]) -> None:
    """Answers under another key must not make every question unanswerable."""
    if any(question.keys() & {"answers", "answer"} for question in questions):
        return
    if not all(question.get("is_impossible") for question in questions):
        found = _list_keys(questions[0])
        raise UserError(f"{path}: no question has 'answers'; found: {found}. Put each question's answers there.")
