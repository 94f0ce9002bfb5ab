"""Sequence classification and regression: one class, set of labels or number for a text or a pair of texts.

These heads serve GLUE and the user's own tables. scikit-learn and SciPy are slow to import, so only `scores` does.
"""

import json
import logging
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.errors import UserError
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.predictions import Cell, needs_workbook, write_tsv, write_workbook
from megabpdec.finetune.spelling import plain
from megabpdec.finetune.tasks.base import SampleLogits, Scores, TaskExample, TaskHead, TaskSample, percent

log = logging.getLogger(__name__)

MIN_RELATIVE_STD = 1e-5  # of regression labels, as a share of their mean: about 100 times fp32's resolution
MAX_HEAD_NORM = 4.0  # fitted to a model that predicts nearly a constant, weights would grow until training diverges
WARN_TRUNCATED = 0.5  # as a share of the examples. GLUE's usual length cuts over a tenth of RTE


class SequenceHead(TaskHead):
    """What the three heads share: each example is one sample, truncated if it is too long."""

    hf_class = "ForSequenceClassification"
    predictions_suffix = ".tsv"

    @abstractmethod
    def target(self, label: Any) -> np.ndarray: ...

    def samples(self, examples: Sequence[TaskExample], builder: InputBuilder) -> Iterator[TaskSample]:
        truncated = 0
        for index, (inputs, is_cut) in enumerate(builder.truncated([example.texts for example in examples])):
            truncated += is_cut
            label = examples[index].label
            yield TaskSample(index, inputs, np.empty(0) if label is None else self.target(label))
        finding = f"{truncated:,} of {len(examples):,} examples are cut to data.seq_len={builder.seq_len}."
        if truncated > WARN_TRUNCATED * len(examples):
            log.warning(f"{finding} A higher one helps only up to the length that the model was pretrained at.")
        elif truncated:
            log.info(finding)

    def as_cell(self, prediction: Any) -> Cell:
        return prediction

    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        cells = [None if prediction is None else self.as_cell(prediction) for prediction in predictions]
        write_tsv(path, examples, cells)
        if needs_workbook(self.output_labels, examples):
            write_workbook(path.with_suffix(".xlsx"), examples, cells)


class ClassificationHead(SequenceHead):
    problem_type = "single_label_classification"

    @classmethod
    def labels_in(cls, examples: Sequence[TaskExample]) -> list[str]:
        return sorted({example.label for example in examples})

    def target(self, label: str) -> np.ndarray:
        return np.array([self.output_labels.index(label)])

    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets[:, 0], reduction="sum")

    def predict(self, example: TaskExample, outputs: SampleLogits) -> str:
        [(_, logits)] = outputs
        return self.output_labels[int(logits.argmax())]

    def scores(self, labels: Sequence[str], predictions: Sequence[str]) -> Scores:
        from sklearn.metrics import accuracy_score, f1_score

        with warnings.catch_warnings(action="ignore"):  # an undefined metric is 0, and needs no warning
            macro_f1 = 100 * float(f1_score(labels, predictions, average="macro"))
            is_binary = sorted(map(plain, self.output_labels)) == ["0", "1"]
            positive = max(self.output_labels, key=plain)
            return {
                "accuracy": percent(accuracy_score(labels, predictions, normalize=False), len(labels)),
                "f1": 100 * float(f1_score(labels, predictions, pos_label=positive)) if is_binary else macro_f1,
                "macro_f1": macro_f1,
                "matthews": _matthews(labels, predictions),
            }


def _matthews(labels: Sequence[str], predictions: Sequence[str]) -> float:
    """Not scikit-learn's, whose dense confusion matrix takes gigabytes with 10,000 classes."""

    def covariance(first: Sequence[str], second: Sequence[str]) -> int:
        by_chance = Counter(second)
        return sum(len(labels) * (one == other) - by_chance[one] for one, other in zip(first, second, strict=True))

    variances = covariance(labels, labels) * covariance(predictions, predictions)
    return percent(covariance(labels, predictions), variances**0.5)


class MultiLabelHead(SequenceHead):
    problem_type = "multi_label_classification"

    @classmethod
    def labels_in(cls, examples: Sequence[TaskExample]) -> list[str]:
        return sorted({name for example in examples for name in example.label})

    def target(self, label: set[str]) -> np.ndarray:
        return np.array([name in label for name in self.output_labels], np.float32)

    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(self.output_labels)

    def predict(self, example: TaskExample, outputs: SampleLogits) -> set[str]:
        [(_, logits)] = outputs
        return {name for name, logit in zip(self.output_labels, logits, strict=True) if logit > 0}

    def as_cell(self, prediction: set[str]) -> str:
        separator = self.settings.data.label_separator or "|"
        if any(separator in label for label in prediction):
            return json.dumps(sorted(prediction), ensure_ascii=False)
        return separator.join(sorted(prediction))

    def scores(self, labels: Sequence[set[str]], predictions: Sequence[set[str]]) -> Scores:
        from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support
        from sklearn.preprocessing import MultiLabelBinarizer

        binarizer = MultiLabelBinarizer(sparse_output=True).fit([self.output_labels])
        true, predicted = binarizer.transform(labels), binarizer.transform(predictions)
        precision, recall, f1, _ = precision_recall_fscore_support(true, predicted, average="micro", zero_division=0)
        # NaN leaves a label out of the average if no example has it and none is given it.
        macro_f1 = f1_score(true, predicted, average="macro", zero_division=np.nan)
        shares = {"f1": f1, "precision": precision, "recall": recall, "macro_f1": np.nan_to_num(macro_f1)}
        accuracy = percent(accuracy_score(true, predicted, normalize=False), len(labels))
        return {name: 100 * float(share) for name, share in shares.items()} | {"accuracy": accuracy}


@dataclass(frozen=True)
class RegressionHead(SequenceHead):
    """Trains on standardised labels, since fine-tuning's small steps would never reach a price or a year."""

    mean: float = 0.0
    std: float = 1.0

    num_outputs = 1
    problem_type = "regression"

    def for_training(self, examples: Sequence[TaskExample]) -> Self:
        labels, location = np.array([example.label for example in examples], np.float64), examples[0].location
        mean, std = float(labels.mean()), float(labels.std())
        if not np.ptp(labels):
            raise UserError(f"From {location} on, every label is {mean:g}, with nothing to learn. Check data.label.")
        if std < MIN_RELATIVE_STD * abs(mean):
            raise UserError(
                f"From {location} on, the labels differ by about {std:.2g} around {mean:.12g}, which is too little "
                "for a model's fp32 output to show. Subtract a constant from them."
            )
        return replace(self, mean=mean, std=std)

    def target(self, label: float) -> np.ndarray:
        return np.array([(label - self.mean) / self.std], np.float32)

    def after_load(self, output_layer: nn.Linear) -> None:
        if output_layer.bias is None:
            raise UserError("The model's regression head has no bias to hold the labels' mean. Choose a BERT-like one.")
        output_layer.register_forward_hook(_redo_in_fp32)

    @torch.no_grad()
    def rescale(self, output_layer: nn.Linear, samples: Sequence[TaskSample], logits: Sequence[np.ndarray]) -> None:
        """Scales and shifts a layer that was trained in other units to fit these samples, by least squares."""
        outputs = np.concatenate(logits, dtype=np.float64)
        targets = np.concatenate([sample.target for sample in samples])
        slope = np.cov(outputs, targets, bias=True)[0, 1] / outputs.var() if np.ptp(outputs) else 0.0
        slope /= max(1.0, abs(slope) * float(output_layer.weight.double().norm()) / MAX_HEAD_NORM)
        output_layer.weight.mul_(slope)
        output_layer.bias.copy_((output_layer.bias.double() - outputs.mean()) * slope + float(targets.mean()))

    @torch.no_grad()
    def before_save(self, output_layer: nn.Linear) -> None:
        """Undoes the standardisation inside the layer, so that the saved model predicts in the user's units."""
        output_layer.weight.mul_(self.std)
        output_layer.bias.copy_(output_layer.bias.double() * self.std + self.mean)

    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.mse_loss(logits, targets, reduction="sum")

    def predict(self, example: TaskExample, outputs: SampleLogits) -> float:
        [(_, logits)] = outputs
        return self.mean + self.std * float(logits[0])

    def scores(self, labels: Sequence[float], predictions: Sequence[float]) -> Scores:
        from scipy.stats import pearsonr, spearmanr

        if len(set(labels)) == 1 or len(set(predictions)) == 1:
            return {"pearson": 0.0, "spearman": 0.0}
        with warnings.catch_warnings(action="ignore"):  # SciPy warns of nearly constant predictions too
            return {
                "pearson": 100 * float(pearsonr(labels, predictions).statistic),
                "spearman": 100 * float(spearmanr(labels, predictions).statistic),
            }


def _redo_in_fp32(layer: nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    """A forward hook that escapes autocast: bf16 rounds a year to a multiple of 8, and fp16 ends at 65,504."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return F.linear(inputs[0].float(), layer.weight, layer.bias)
