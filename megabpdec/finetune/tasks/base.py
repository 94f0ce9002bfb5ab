"""`TaskHead`: everything that differs between kinds of task, namely the samples, loss, predictions and metrics.

Every metric is the task's official one, times 100. An undefined metric, such as a constant's correlation, is 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from megabpdec.finetune.encoding import InputBuilder, ModelInputs, TextWindow
from megabpdec.finetune.settings import FinetuneSettings

Scores = dict[str, float]  # by the metric's name


class TaskExample(NamedTuple):
    """One item of a task's file. A reader yields the bad ones too, so that all of them can be listed at once."""

    id: str
    texts: tuple[str, ...]
    label: Any  # its type depends on the head; None if the example is unlabelled, as in a test file
    location: str = ""  # its file and line, for error messages
    problem: str = ""  # why the example is bad, in lower case and with no full stop: "the label is empty"
    given_id: str | None = None  # its cell in the table's id column

    @property
    def is_usable(self) -> bool:
        """False for a bad example, and for one with no texts, which only keeps the place of a blank row."""
        return bool(self.texts) and not self.problem


class BadExample(Exception):
    """Raised inside a reader, which catches it and yields an example with this message as its `problem`."""


# A split's name is "train", or starts with "dev" or "test", as MNLI's "dev_mismatched" does.
Splits = dict[str, list[TaskExample]]


class TaskSample(NamedTuple):
    """One input to the model. An example that is read in sliding windows gives one sample for each window."""

    example_index: int
    inputs: ModelInputs
    target: np.ndarray  # the example's label, as the loss takes it
    window: TextWindow | None = None


SampleLogits = Sequence[tuple[TaskSample, np.ndarray]]  # each of one example's samples, with the model's logits


@dataclass(frozen=True)
class TaskHead(ABC):
    """It holds no weights: those belong to the `transformers` model that `hf_class` names."""

    output_labels: Sequence[str]  # the label of each of the model's outputs, in order
    settings: FinetuneSettings

    hf_class: ClassVar[str]  # the model is `transformers.AutoModel<hf_class>`
    problem_type: ClassVar[str | None] = None  # as `transformers` writes it in config.json
    num_outputs: ClassVar[int | None] = None  # set only if the outputs don't stand for labels
    predictions_suffix: ClassVar[str]

    @classmethod
    def labels_in(cls, examples: Sequence[TaskExample]) -> list[str]:
        """The output labels that a model needs for these examples."""
        return []

    def unknown_labels(self, example: TaskExample) -> list[str]:
        return [label for label in self.labels_in([example]) if label not in self.output_labels]

    def for_training(self, examples: Sequence[TaskExample]) -> Self:
        """Returns this head with any statistics that it needs of the training examples."""
        return self

    @abstractmethod
    def samples(self, examples: Sequence[TaskExample], builder: InputBuilder) -> Iterator[TaskSample]: ...

    def training_samples(self, samples: Iterable[TaskSample]) -> Iterable[TaskSample]:
        """Selects the samples to train on."""
        return samples

    def after_load(self, output_layer: nn.Linear) -> None:  # noqa: B027 (most heads need nothing)
        """A hook on the model's last layer, called once the model is loaded."""

    def before_save(self, output_layer: nn.Linear) -> None:  # noqa: B027
        """A hook on the model's last layer, called before the model is saved."""

    def logits(self, model_output: Any) -> Tensor:
        return model_output.logits

    def loss_terms(self, sample: TaskSample) -> int:
        """How many terms the sample adds to `loss_sum`."""
        return 1

    @abstractmethod
    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        """A micro-batch's summed loss. The trainer divides it by the `loss_terms` of the whole global batch."""

    @abstractmethod
    def predict(self, example: TaskExample, outputs: SampleLogits) -> Any:
        """The prediction for one example, from the logits of its samples."""

    @abstractmethod
    def scores(self, labels: Sequence[Any], predictions: Sequence[Any]) -> Scores: ...

    def counts(self, labels: Sequence[Any]) -> dict[str, int]:
        """How much data the scores are from."""
        return {"examples": len(labels)}

    @abstractmethod
    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        """`examples` includes those that were skipped. Their prediction is None."""


def percent(part: float, whole: float) -> float:
    return float(100 * part / whole) if whole else 0.0
