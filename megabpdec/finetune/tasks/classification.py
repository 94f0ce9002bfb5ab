"""Sequence classification and regression: one class, set of labels or number for a text or a pair of texts.

These heads serve GLUE and the user's own tables. scikit-learn and SciPy are slow to import, so only `scores` does.
"""

import csv
import logging
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.errors import UserError
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.readers import ColumnSpec, LabelledTable, TableDialect, as_text, read_table
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import SampleLogits, Scores, TaskExample, TaskHead, TaskSample, percent

log = logging.getLogger(__name__)

MIN_RELATIVE_STD = 1e-5  # of regression labels, as a share of their mean: about 100 times fp32's resolution
MAX_HEAD_NORM = 4.0  # fitted to a model that predicts nearly a constant, weights would grow until training diverges
NAMES_OF_TOTALS = ("total", "totals", "grand total", "sum")


class SequenceHead(TaskHead):
    """What the three heads share: each example is one sample, truncated if it is too long."""

    hf_class = "ForSequenceClassification"
    predictions_suffix = ".tsv"

    @abstractmethod
    def target(self, label: Any) -> np.ndarray: ...

    def samples(self, examples: Sequence[TaskExample], builder: InputBuilder) -> Iterator[TaskSample]:
        columns = list(zip(*(example.texts for example in examples), strict=True))
        max_tokens, truncated = builder.max_text_tokens(len(columns)), 0
        for index, texts in enumerate(zip(*map(builder.leading_ids, columns), strict=True)):
            if sum(map(len, texts)) > max_tokens:
                truncated += 1
            label = examples[index].label
            target = np.empty(0) if label is None else self.target(label)
            yield TaskSample(index, builder.add_special_tokens(*_truncate(texts, max_tokens)), target)
        if truncated:
            log.info(f"{truncated:,} of {len(examples):,} examples are cut to data.seq_len={builder.seq_len}.")

    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        separator = self.settings.data.label_separator or "|"
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file, delimiter="\t", lineterminator="\n")
            table.writerow(["index", "prediction"])
            for example, predicted in zip(examples, predictions, strict=True):
                cell = separator.join(sorted(predicted)) if isinstance(predicted, set) else predicted
                table.writerow([example.id, cell])


def _truncate(texts: tuple[np.ndarray, ...], max_tokens: int) -> tuple[np.ndarray, ...]:
    """Hugging Face's `longest_first`: the longer text of a pair is cut first, and keeps the odd token if both are."""
    second_len = sum(map(len, texts[1:]))
    half = (max_tokens + 1) // 2 if len(texts[0]) > second_len else max_tokens // 2
    first = texts[0][: max(max_tokens - second_len, half)]
    return first, *(text[: max_tokens - len(first)] for text in texts[1:])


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
            is_binary = set(self.output_labels) == {"0", "1"}
            return {
                "accuracy": percent(accuracy_score(labels, predictions, normalize=False), len(labels)),
                "f1": 100 * float(f1_score(labels, predictions, pos_label="1")) if is_binary else macro_f1,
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


@dataclass(frozen=True)
class TableReader:
    """Reads a table's rows as examples. `text`, `pair` and `label` list the names that each column may have."""

    parse_labels: Callable[[LabelledTable, DataSettings], Sequence[Any]]
    text: Sequence[str] = ("text", "sentence", "text1", "text_a", "sentence1")
    pair: Sequence[str] = ("text_pair", "text2", "text_b", "sentence2")
    label: Sequence[str] = ("label", "labels", "score")
    needs_pair: bool = False
    dialect: TableDialect = field(default_factory=TableDialect)

    def __call__(self, path: Path, data: DataSettings, labelled: bool) -> Iterator[TaskExample]:
        columns = [ColumnSpec.of(data, "text", self.text), ColumnSpec.of(data, "pair", self.pair, self.needs_pair)]
        if labelled:
            columns.append(ColumnSpec.of(data, "label", self.label))
        table = read_table(path, columns, data, self.dialect)
        labels = self.parse_labels(table, data) if labelled else [None] * len(table.rows)
        for index, ((location, cells), label) in enumerate(zip(table.rows, labels, strict=True)):
            texts = tuple(as_text(cells[role], location, "text") for role in ("text", "pair") if role in cells)
            if labelled and index == len(labels) - 1 and texts[0].casefold().rstrip(":") in NAMES_OF_TOTALS:
                raise UserError(f"{location} looks like a spreadsheet's row of totals. Remove it, or move it up.")
            if not (any(texts) if self.needs_pair else all(texts)):  # a few of GLUE's pairs lack one text
                raise UserError(f"{location} has no text. Fill it in, or remove the row.")
            yield TaskExample(str(index), texts, label, location)
