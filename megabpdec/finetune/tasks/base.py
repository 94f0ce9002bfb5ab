"""The tasks' official metrics, times 100. One that is undefined, such as a constant's correlation, is 0.

What a kind of task decides: its inputs, its loss, its predictions and their scores. The rest is shared.
"""

import re
import string
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from megabpdec.finetune.encoding import Encoder, Inputs, Window
from megabpdec.finetune.settings import Settings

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


class Example(NamedTuple):
    id: str
    texts: tuple[str, ...]
    gold: Any  # None in a test file
    place: str = ""  # its file and line, for messages


class Row(NamedTuple):
    """One input of the model. A long example gives several."""

    example: int
    inputs: Inputs
    target: np.ndarray
    window: Window | None = None


@dataclass(frozen=True)
class TaskHead(ABC):
    labels: Sequence[str]  # of the model's outputs, in order
    settings: Settings

    stock_class: ClassVar[str]  # follows "AutoModel"
    outputs: ClassVar[int | None] = None  # how many there are, if they have no labels
    problem_type: ClassVar[str | None] = None
    suffix: ClassVar[str]  # of a file of predictions

    @classmethod
    def labels_in(cls, examples: Sequence[Example]) -> list[str]:
        """The outputs that a model needs for these examples."""
        return []

    def unknown_labels(self, example: Example) -> list[str]:
        return [label for label in self.labels_in([example]) if label not in self.labels]

    def for_training(self, examples: Sequence[Example]) -> Self:
        """This head, with whatever it takes from the training examples."""
        return self

    @abstractmethod
    def rows(self, examples: Sequence[Example], encoder: Encoder) -> Iterator[Row]: ...

    def training_rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        return rows

    def prepare(self, layer: nn.Linear) -> None:  # noqa: B027 (most heads need nothing)
        """Called with the model's output layer, once that is loaded."""

    def finish(self, layer: nn.Linear) -> None:  # noqa: B027
        """Called with the model's output layer, before that is saved."""

    def logits(self, output: Any) -> Tensor:
        return output.logits

    def weight(self, row: Row) -> int:
        """How many terms the row adds to `loss`."""
        return 1

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        """A sum, which the caller divides by the weight of the whole step."""

    @abstractmethod
    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> Any:
        """The prediction for one example, from the logits of its rows."""

    @abstractmethod
    def scores(self, golds: Sequence[Any], predictions: Sequence[Any]) -> Scores: ...

    @abstractmethod
    def write(self, path: Path, examples: Sequence[Example], predictions: Sequence[Any]) -> None: ...
