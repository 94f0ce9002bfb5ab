"""What a kind of task decides: its inputs, its loss, its predictions and their scores. The rest is shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from megabpdec.finetune.encoding import Encoder, Inputs, Window
from megabpdec.finetune.metrics import Scores
from megabpdec.finetune.settings import Settings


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
class Head(ABC):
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
