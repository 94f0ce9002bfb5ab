"""The tasks' official metrics, times 100. One that is undefined, such as a constant's correlation, is 0."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

Scores = dict[str, float]

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def percent(part: float, whole: float) -> float:
    return float(100 * part / whole) if whole else 0.0


def accuracy(golds: Sequence[object], predictions: Sequence[object]) -> float:
    return percent(sum(gold == predicted for gold, predicted in zip(golds, predictions, strict=True)), len(golds))


def overlap(golds: Sequence[Set[Hashable]], predictions: Sequence[Set[Hashable]]) -> dict[str, float]:
    """Micro-averaged over the items that each example has and is given: labels, or entities."""
    hits = sum(len(gold & predicted) for gold, predicted in zip(golds, predictions, strict=True))
    wanted, given = sum(map(len, golds)), sum(map(len, predictions))
    return {"f1": percent(2 * hits, wanted + given), "precision": percent(hits, given), "recall": percent(hits, wanted)}


def f1_by_label(golds: Sequence[Set[str]], predictions: Sequence[Set[str]]) -> dict[str, float]:
    """For each label that is gold or predicted somewhere."""
    hits = Counter(label for gold, predicted in zip(golds, predictions, strict=True) for label in gold & predicted)
    uses = Counter(label for labels in (*golds, *predictions) for label in labels)
    return {label: percent(2 * hits[label], uses[label]) for label in sorted(uses)}


def matthews(golds: Sequence[str], predictions: Sequence[str]) -> float:
    count, wanted, given = len(golds), Counter(golds), Counter(predictions)

    def beyond_chance(agreements: int, ours: Counter[str], theirs: Counter[str]) -> int:
        return count * agreements - sum(ours[label] * theirs[label] for label in ours)

    hits = sum(gold == predicted for gold, predicted in zip(golds, predictions, strict=True))
    spread = beyond_chance(count, wanted, wanted) * beyond_chance(count, given, given)
    return percent(beyond_chance(hits, wanted, given), spread**0.5)


def pearson(golds: ArrayLike, predictions: ArrayLike) -> float:
    both = np.array([golds, predictions], np.float64)
    return float(100 * np.corrcoef(both).flat[1]) if np.ptp(both, axis=1).all() else 0.0


def spearman(golds: ArrayLike, predictions: ArrayLike) -> float:
    return pearson(_ranks(golds), _ranks(predictions))


def _ranks(values: ArrayLike) -> np.ndarray:
    """Ties share their mean rank."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]


def answer_scores(golds: Sequence[str], predicted: str) -> tuple[float, float]:
    """SQuAD's exact match and F1 for one question, each against its best gold answer. No gold means no answer."""
    given = _answer_words(predicted)
    wanted = [words for words in map(_answer_words, golds) if words] or [[]]
    if not given or not wanted[0]:
        return (100.0, 100.0) if given in wanted else (0.0, 0.0)
    f1 = max(percent(2 * (Counter(words) & Counter(given)).total(), len(words) + len(given)) for words in wanted)
    return 100.0 * (given in wanted), f1


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()
