"""Extractive question answering on SQuAD 1.1 and 2.0, as BERT does it: the model marks a span of the passage.

Long passages are read in sliding windows. The official metrics follow the heads.
"""

import logging
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.tasks.base import SampleLogits, Scores, TaskExample, TaskHead, TaskSample, percent
from megabpdec.finetune.tasks.squad import Answer
from megabpdec.objectives.words import UNSPACED_SCRIPTS
from megabpdec.utils.files import write_json

log = logging.getLogger(__name__)

MAX_TRAINING_WINDOWS = 256  # for one question. The rest of a book would only teach that there is never an answer
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
UNICODE_PUNCTUATION = regex.compile(r"[\p{P}\p{Cf}]")  # with the invisible spaces that Khmer and Burmese use
# A character of a script that puts no space between words. Unicode gives the Japanese long-vowel marks no script.
UNSPACED = regex.compile("|".join([*(rf"\p{{{script}}}" for script in UNSPACED_SCRIPTS), "[\u30fc\uff70]"]))
SCRIPT_SAMPLE_CHARACTERS = 10_000  # a passage's script is judged from its beginning


class SpanPrediction(NamedTuple):
    text: str  # the best span, even if "no answer" is likelier
    null_odds: float  # the score of "no answer" minus the score of that span
    is_unspaced: bool = False  # whether its passage is in a script without spaces, and so is scored by character


class SquadHead(TaskHead):
    """An example's `texts` are a question and a passage, and its `label` is a list of acceptable `Answer`s."""

    hf_class = "ForQuestionAnswering"
    num_outputs = 2  # the start and the end
    predictions_suffix = ".json"

    def samples(self, examples: Sequence[TaskExample], builder: InputBuilder) -> Iterator[TaskSample]:
        """A target holds the indices of the answer's first and last token, or of [CLS] if the window has no answer."""
        tokenize = lru_cache(maxsize=1)(builder.tokenize)  # a passage's questions come together
        max_question_len = min(self.settings.answer.question_len, builder.max_text_tokens(2) // 2)
        questions = builder.leading_tokens([example.texts[0].strip() for example in examples])
        lost = []
        for index, (example, question) in enumerate(zip(examples, questions, strict=True)):
            question.truncate(max_question_len)
            passage = tokenize(example.texts[1])
            text, start = example.label[0] if example.label else ("", 0)
            span, is_found = passage.tokens_covering(start, start + len(text)), False
            for inputs, window in builder.windows(passage, question):
                is_inside = len(span) > 0 and window.start <= span[0] and span[-1] < window.stop
                is_found = is_found or is_inside
                target = span[[0, -1]] - window.start + inputs.text_start if is_inside else np.zeros(2, int)
                yield TaskSample(index, inputs, target, window)
            if example.label and not is_found:
                lost.append(example.location)
        if lost:
            log.warning(
                f"{len(lost):,} answers lie within no window, so the model can't learn or give them (the first: "
                f"{lost[0]}). Unless the tokenizer drops their text, raise data.seq_len or lower data.stride."
            )

    def training_samples(self, samples: Iterable[TaskSample]) -> Iterator[TaskSample]:
        cut = 0
        for _, group in groupby(samples, lambda sample: sample.example_index):
            windows = list(group)
            with_answer = next((index for index, sample in enumerate(windows) if sample.target.any()), 0)
            first = max(0, min(with_answer - MAX_TRAINING_WINDOWS // 2, len(windows) - MAX_TRAINING_WINDOWS))
            if len(windows) > MAX_TRAINING_WINDOWS:
                cut += 1
            yield from windows[first : first + MAX_TRAINING_WINDOWS]
        if cut:
            log.info(f"{cut:,} questions train on only the {MAX_TRAINING_WINDOWS} windows nearest to their answers.")

    def logits(self, model_output: Any) -> Tensor:
        if "logits" in model_output:  # a token classifier stands in for the class
            return model_output.logits
        return torch.stack([model_output.start_logits, model_output.end_logits], dim=-1)

    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        # Padding would otherwise take a share of the softmax, and make the loss depend on the batching.
        return F.cross_entropy(logits.masked_fill(~is_token[..., None], -torch.inf), targets, reduction="sum") / 2

    def predict(self, example: TaskExample, outputs: SampleLogits) -> SpanPrediction:
        score, text = max((self._best_span(sample, logits) for sample, logits in outputs), key=lambda span: span[0])
        null_score = min(logits[0].sum() for _, logits in outputs)
        return SpanPrediction(text, float(null_score - score) if text else 0.0, is_unspaced(example.texts[1]))

    def _best_span(self, sample: TaskSample, logits: np.ndarray) -> tuple[float, str]:
        """The score and text of the best span that starts at a token for which this window has the most context."""
        assert sample.window is not None
        window, offset = sample.window, sample.inputs.text_start
        has_text = window.tokens.has_text[window.start : window.stop]
        if not (has_text & window.is_max_context).any():
            return -np.inf, ""
        start_logits, end_logits = np.where(has_text, logits[offset : offset + len(has_text)].T, -np.inf)
        max_len = min(self.settings.answer.max_len, len(end_logits))
        ends_by_start = sliding_window_view(np.pad(end_logits, (0, max_len - 1), constant_values=-np.inf), max_len)
        scores = np.where(window.is_max_context, start_logits, -np.inf)[:, None] + ends_by_start  # [start, length - 1]
        first, extra = divmod(int(scores.argmax()), max_len)
        return scores.max(), window.tokens.text_of(window.start + first, window.start + first + extra)

    def answer(self, prediction: SpanPrediction) -> str:
        return prediction.text

    def scores(self, labels: Sequence[list[Answer]], predictions: Sequence[SpanPrediction]) -> Scores:
        return _mean_scores(_question_scores(labels, predictions, self.answer))

    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        """A skipped question gets an empty answer, since the official script needs every id."""
        pairs = zip(examples, predictions, strict=True)
        write_json(path, {example.id: self.answer(span) if span else "" for example, span in pairs})


class Squad2Head(SquadHead):
    """In SQuAD 2.0 the passage may hold no answer, which is written as the empty string."""

    def answer(self, prediction: SpanPrediction) -> str:
        return "" if prediction.null_odds > self.settings.answer.null_threshold else prediction.text

    def scores(self, labels: Sequence[list[Answer]], predictions: Sequence[SpanPrediction]) -> Scores:
        by_question = _question_scores(labels, predictions, self.answer)
        has_answer = np.array([bool(answers) for answers in labels])
        scores = _mean_scores(by_question)
        for prefix, chosen in (("has_answer_", has_answer), ("no_answer_", ~has_answer)):
            if chosen.any():
                scores |= _mean_scores(by_question[chosen], prefix)
        return scores | _best_null_threshold(labels, predictions)

    def counts(self, labels: Sequence[list[Answer]]) -> dict[str, int]:
        answered = sum(map(bool, labels))
        return {"examples": len(labels), "has_answer_examples": answered, "no_answer_examples": len(labels) - answered}

    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        super().write_predictions(path, examples, predictions)
        pairs = zip(examples, predictions, strict=True)
        odds = {example.id: span.null_odds if span else 0.0 for example, span in pairs}
        write_json(path.with_suffix(".null_odds.json"), odds)


def is_unspaced(passage: str) -> bool:
    """Whether characters of unspaced scripts outnumber the other words. English that quotes Chinese is still spaced."""
    others, count = UNSPACED.subn(" ", passage[:SCRIPT_SAMPLE_CHARACTERS])
    return count > 0 and count > len(regex.findall(r"[\p{L}\p{M}]+", others))


def answer_scores(answers: Sequence[str], prediction: str, by_character: bool = False) -> tuple[float, float]:
    """SQuAD's exact match and F1 for one question, each against the closest of its answers, if it has any."""
    split = _characters_and_words if by_character else _normalised_words
    predicted = split(prediction)
    accepted = [words for words in map(split, answers) if words] or [[]]
    exact_match = 100.0 if predicted in accepted else 0.0
    if not predicted or not accepted[0]:
        return exact_match, exact_match
    shared = [(Counter(words) & Counter(predicted)).total() for words in accepted]
    f1 = max(percent(2 * count, len(words) + len(predicted)) for count, words in zip(shared, accepted, strict=True))
    return exact_match, f1


def _normalised_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def _characters_and_words(text: str) -> list[str]:
    """MLQA's rule for Chinese: each unspaced character is a word, all punctuation goes, and English articles stay."""
    return UNSPACED.sub(r" \g<0> ", UNICODE_PUNCTUATION.sub("", text.lower().translate(NO_PUNCTUATION))).split()


def _question_scores(
    labels: Sequence[list[Answer]], predictions: Sequence[SpanPrediction], text_of: Callable[[SpanPrediction], str]
) -> np.ndarray:
    """[questions, 2]: exact match and F1."""
    scores = []
    for answers, span in zip(labels, predictions, strict=True):
        scores.append(answer_scores([answer.text for answer in answers], text_of(span), span.is_unspaced))
    return np.array(scores)


def _mean_scores(by_question: np.ndarray, prefix: str = "") -> Scores:
    exact_match, f1 = by_question.mean(axis=0).tolist()
    return {f"{prefix}exact_match": exact_match, f"{prefix}f1": f1}


def _best_null_threshold(labels: Sequence[list[Answer]], predictions: Sequence[SpanPrediction]) -> Scores:
    """Tries every threshold at once: as it rises, the questions get answers in the order of their null odds."""
    odds, group = np.unique([span.null_odds for span in predictions], return_inverse=True)
    f1_unanswered = _question_scores(labels, predictions, lambda span: "")[:, 1]
    gains = _question_scores(labels, predictions, lambda span: span.text)[:, 1] - f1_unanswered
    totals = f1_unanswered.sum() + np.cumsum([0, *np.bincount(group, gains)])
    thresholds = [odds[0] - 1, *(odds[:-1] + odds[1:]) / 2, odds[-1] + 1]
    return {"best_f1": float(totals.max() / len(labels)), "best_null_threshold": float(thresholds[totals.argmax()])}
