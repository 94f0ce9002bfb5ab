"""Extractive question answering, as BERT does it on SQuAD.

Reading SQuAD's JSON layout.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from torch import Tensor

from megabpdec.errors import UserError
from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.readers import read_lines
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import Example, Row, Scores, TaskHead, answer_scores
from megabpdec.utils.files import write_json

log = logging.getLogger(__name__)


MAX_TRAINING_WINDOWS = 256  # of one question. The rest of a book would only teach that there is never an answer


class Answer(NamedTuple):
    text: str
    start: int


class Found(NamedTuple):
    text: str  # the best span, even if no answer is likelier
    null_odds: float  # the score of no answer, minus that span's


class Answers(TaskHead):
    """An example's texts are a question and a passage. Its gold is a list of `Answer`."""

    stock_class = "ForQuestionAnswering"
    outputs = 2  # a start and an end
    suffix = ".json"

    def rows(self, examples: Sequence[Example], encoder: Encoder) -> Iterator[Row]:
        tokens_of = lru_cache(maxsize=1)(encoder.tokens)  # a passage's questions come together
        longest = min(self.settings.answer.question_len, encoder.room(2) // 2)
        questions = encoder.ids([example.texts[0].strip() for example in examples])
        for index, (example, whole_question) in enumerate(zip(examples, questions, strict=True)):
            question, passage = whole_question[:longest], tokens_of(example.texts[1])
            text, start = example.gold[0] if example.gold else ("", 0)
            span = passage.covering(start, start + len(text))
            for window in encoder.windows(passage, encoder.room(2) - len(question)):
                inputs = encoder.join(question, passage.ids[window.start : window.stop])
                is_inside = len(span) and window.start <= span[0] and span[-1] < window.stop
                target = span[[0, -1]] - window.start + inputs.text_at if is_inside else np.zeros(2, int)
                yield Row(index, inputs, target, window)

    def training_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        cut = 0
        for _, group in groupby(rows, lambda row: row.example):
            windows = list(group)
            answer = next((index for index, row in enumerate(windows) if row.target.any()), 0)
            first = max(0, min(answer - MAX_TRAINING_WINDOWS // 2, len(windows) - MAX_TRAINING_WINDOWS))
            cut += len(windows) > MAX_TRAINING_WINDOWS
            yield from windows[first : first + MAX_TRAINING_WINDOWS]
        if cut:
            log.info(f"{cut:,} questions train on only the {MAX_TRAINING_WINDOWS} windows nearest to their answers.")

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=-1)

    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        # Padding would otherwise take a share of the softmax, and make the loss depend on the batching.
        return F.cross_entropy(logits.masked_fill(~is_token[..., None], -torch.inf), targets, reduction="sum") / 2

    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> Found:
        score, text = max((self._best_span(row, logits) for row, logits in outputs), key=lambda span: span[0])
        null_score = min(logits[0].sum() for _, logits in outputs)
        return Found(text, float(null_score - score) if text else 0.0)

    def _best_span(self, row: Row, logits: np.ndarray) -> tuple[float, str]:
        assert row.window is not None
        window, at = row.window, row.inputs.text_at
        is_written = window.tokens.is_written[window.start : window.stop]
        if not (is_written & window.owned).any():
            return -np.inf, ""
        starts, ends = np.where(is_written, logits[at : at + len(is_written)].T, -np.inf)
        longest = min(self.settings.answer.max_len, len(ends))
        following = sliding_window_view(np.pad(ends, (0, longest - 1), constant_values=-np.inf), longest)
        scores = np.where(window.owned, starts, -np.inf)[:, None] + following
        first, extra = divmod(int(scores.argmax()), longest)
        return scores.max(), window.tokens.between(window.start + first, window.start + first + extra)

    def answer(self, found: Found) -> str:
        return found.text

    def scores(self, golds: Sequence[list[Answer]], predictions: Sequence[Found]) -> Scores:
        return _means(_marks(golds, list(map(self.answer, predictions))))

    def write(self, path: Path, examples: Sequence[Example], predictions: Sequence[Found]) -> None:
        write_json(path, {example.id: self.answer(found) for example, found in zip(examples, predictions, strict=True)})


class AnswersOrNone(Answers):
    """SQuAD 2.0, where the passage may hold no answer."""

    def answer(self, found: Found) -> str:
        return "" if found.null_odds > self.settings.answer.null_threshold else found.text

    def scores(self, golds: Sequence[list[Answer]], predictions: Sequence[Found]) -> Scores:
        marks = _marks(golds, list(map(self.answer, predictions)))
        has_answer = np.array([bool(gold) for gold in golds])
        scores = _means(marks)
        for prefix, chosen in (("has_answer_", has_answer), ("no_answer_", ~has_answer)):
            scores |= _means(marks[chosen], prefix) if chosen.any() else {}
        return scores | _at_best_threshold(golds, predictions)

    def write(self, path: Path, examples: Sequence[Example], predictions: Sequence[Found]) -> None:
        super().write(path, examples, predictions)
        odds = {example.id: found.null_odds for example, found in zip(examples, predictions, strict=True)}
        write_json(path.with_suffix(".null_odds.json"), odds)


def _marks(golds: Sequence[list[Answer]], texts: Sequence[str]) -> np.ndarray:
    pairs = zip(golds, texts, strict=True)
    return np.array([answer_scores([answer.text for answer in gold], text) for gold, text in pairs])


def _means(marks: np.ndarray, prefix: str = "") -> Scores:
    exact_match, f1 = marks.mean(axis=0).tolist()
    return {f"{prefix}exact_match": exact_match, f"{prefix}f1": f1}


def _at_best_threshold(golds: Sequence[list[Answer]], predictions: Sequence[Found]) -> Scores:
    """Raising the threshold answers the questions one after another, in the order of their odds."""
    odds, group = np.unique([found.null_odds for found in predictions], return_inverse=True)
    silent = _marks(golds, [""] * len(golds))[:, 1]
    gains = _marks(golds, [found.text for found in predictions])[:, 1] - silent
    totals = silent.sum() + np.cumsum([0, *np.bincount(group, gains)])
    thresholds = [odds[0] - 1, *(odds[:-1] + odds[1:]) / 2, odds[-1] + 1]
    return {"best_f1": float(totals.max() / len(golds)), "best_null_threshold": float(thresholds[totals.argmax()])}


class _Answer(BaseModel):
    text: str
    answer_start: NonNegativeInt


class _Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    question: str
    answers: list[_Answer] | None = None


class _Paragraph(BaseModel):
    context: str
    qas: list[_Question]


class _Article(BaseModel):
    paragraphs: list[_Paragraph]


class _File(BaseModel):
    data: list[_Article]


def read_squad(path: Path, data: DataSettings, labelled: bool, allows_none: bool) -> Iterator[Example]:
    try:
        content = _File.model_validate_json("".join(read_lines(path, data.encoding)))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise UserError(f"{path} is not in SQuAD's layout ({where}: {problem['msg']}). Correct it.") from None

    seen = set()
    for paragraph in (paragraph for article in content.data for paragraph in article.paragraphs):
        for question in paragraph.qas:
            place = f"{path} question {question.id}"
            if question.id in seen:
                raise UserError(f"{place}: this id is used twice. Give each question its own.")
            seen.add(question.id)
            gold = [Answer(answer.text, answer.answer_start) for answer in question.answers or []]
            if labelled and not gold and not allows_none:
                raise UserError(f"{place} has no answer. For such questions, use the task squad2.")
            for text, start in gold:
                if not paragraph.context.startswith(text, start):
                    raise UserError(f"{place}: {text[:60]!r} is not at character {start}. Correct its answer_start.")
            yield Example(question.id, (question.question, paragraph.context), gold if labelled else None, place)
