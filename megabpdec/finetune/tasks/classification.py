"""One prediction for a text or a pair: a class, a set of labels, or a number.

Labelled texts or pairs in a table: GLUE's files, or the user's own.
"""

import csv
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.errors import UserError
from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.readers import Column, Dialect, Table, as_text, read_table
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import base as metrics
from megabpdec.finetune.tasks.base import Example, Row, Scores, TaskHead

log = logging.getLogger(__name__)


MIN_SPREAD = 1e-5  # of labels, as a share of their mean: about 100 of fp32's steps
MAX_HEAD_NORM = 4.0  # fitted to a model that predicts nearly a constant, weights would grow until training diverges


class TextHead(TaskHead):
    stock_class = "ForSequenceClassification"
    suffix = ".tsv"

    @abstractmethod
    def target(self, gold: Any) -> np.ndarray: ...

    def rows(self, examples: Sequence[Example], encoder: Encoder) -> Iterator[Row]:
        columns = list(zip(*(example.texts for example in examples), strict=True))
        room, cut = encoder.room(len(columns)), 0
        for index, texts in enumerate(zip(*map(encoder.ids, columns), strict=True)):
            cut += sum(map(len, texts)) > room
            gold = examples[index].gold
            yield Row(index, encoder.join(*_fitted(texts, room)), np.empty(0) if gold is None else self.target(gold))
        if cut:
            log.info(f"{cut:,} of {len(examples):,} examples are cut to data.seq_len={encoder.seq_len}.")

    def write(self, path: Path, examples: Sequence[Example], predictions: Sequence[Any]) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file, delimiter="\t", lineterminator="\n")
            table.writerow(["index", "prediction"])
            for example, predicted in zip(examples, predictions, strict=True):
                separator = self.settings.data.label_separator or "|"
                cell = separator.join(sorted(predicted)) if isinstance(predicted, set) else predicted
                table.writerow([example.id, cell])


def _fitted(texts: tuple[np.ndarray, ...], room: int) -> tuple[np.ndarray, ...]:
    """As in stock tokenizers, the longer text of a pair loses its end first, and gets an odd room's last token."""
    second = sum(map(len, texts[1:]))
    first = texts[0][: max(room - second, (room + (len(texts[0]) > second)) // 2)]
    return first, *(text[: room - len(first)] for text in texts[1:])


class Classes(TextHead):
    problem_type = "single_label_classification"

    @classmethod
    def labels_in(cls, examples: Sequence[Example]) -> list[str]:
        return sorted({example.gold for example in examples})

    def target(self, gold: str) -> np.ndarray:
        return np.array([self.labels.index(gold)])

    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets[:, 0], reduction="sum")

    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> str:
        return self.labels[int(outputs[0][1].argmax())]

    def scores(self, golds: Sequence[str], predictions: Sequence[str]) -> Scores:
        by_label = metrics.f1_by_label([{gold} for gold in golds], [{label} for label in predictions])
        macro_f1 = fmean(by_label.values())
        return {
            "accuracy": metrics.accuracy(golds, predictions),
            "f1": by_label.get("1", 0.0) if set(self.labels) == {"0", "1"} else macro_f1,
            "macro_f1": macro_f1,
            "matthews": metrics.matthews(golds, predictions),
        }


class LabelSets(TextHead):
    problem_type = "multi_label_classification"

    @classmethod
    def labels_in(cls, examples: Sequence[Example]) -> list[str]:
        return sorted({label for example in examples for label in example.gold})

    def target(self, gold: set[str]) -> np.ndarray:
        return np.array([label in gold for label in self.labels], np.float32)

    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(self.labels)

    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> set[str]:
        return {label for label, logit in zip(self.labels, outputs[0][1], strict=True) if logit > 0}

    def scores(self, golds: Sequence[set[str]], predictions: Sequence[set[str]]) -> Scores:
        return metrics.overlap(golds, predictions) | {
            "macro_f1": fmean(metrics.f1_by_label(golds, predictions).values() or [0.0]),
            "accuracy": metrics.accuracy(golds, predictions),
        }


@dataclass(frozen=True)
class Numbers(TextHead):
    """It trains on standardised labels, since a fine-tuning's small steps would never reach a price or a year."""

    mean: float = 0.0
    std: float = 1.0

    outputs = 1
    problem_type = "regression"

    def for_training(self, examples: Sequence[Example]) -> Self:
        golds, where = np.array([example.gold for example in examples], np.float64), examples[0].place
        mean, std = float(golds.mean()), float(golds.std())
        if not np.ptp(golds):
            raise UserError(
                f"From {where} on, every label is {mean:g}, so there is nothing to learn. Check data.label."
            )
        if std < MIN_SPREAD * abs(mean):
            raise UserError(
                f"From {where} on, the labels differ by about {std:.2g} around {mean:.12g}, which is too little "
                "for a model's fp32 output to show. Subtract a constant from them."
            )
        return replace(self, mean=mean, std=std)

    def target(self, gold: float) -> np.ndarray:
        return np.array([(gold - self.mean) / self.std], np.float32)

    def prepare(self, layer: nn.Linear) -> None:
        if layer.bias is None:
            raise UserError("The model's regression head has no bias to hold the labels' mean. Choose a BERT-like one.")
        layer.register_forward_hook(_in_fp32)

    @torch.no_grad()
    def refit(self, layer: nn.Linear, rows: Sequence[Row], logits: Sequence[np.ndarray]) -> None:
        """Brings a layer that was trained before, in whatever units, to these targets by least squares."""
        found, wanted = np.concatenate(logits, dtype=np.float64), np.concatenate([row.target for row in rows])
        slope = np.cov(found, wanted, bias=True)[0, 1] / found.var() if np.ptp(found) else 0.0
        slope /= max(1.0, abs(slope) * float(layer.weight.double().norm()) / MAX_HEAD_NORM)
        layer.weight.mul_(slope)
        layer.bias.copy_((layer.bias.double() - found.mean()) * slope + float(wanted.mean()))

    @torch.no_grad()
    def finish(self, layer: nn.Linear) -> None:
        layer.weight.mul_(self.std)
        layer.bias.copy_(layer.bias.double() * self.std + self.mean)

    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.mse_loss(logits, targets, reduction="sum")

    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> float:
        return self.mean + self.std * float(outputs[0][1][0])

    def scores(self, golds: Sequence[float], predictions: Sequence[float]) -> Scores:
        return {"pearson": metrics.pearson(golds, predictions), "spearman": metrics.spearman(golds, predictions)}


def _in_fp32(layer: nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    """bf16 rounds a year to a multiple of 8, and fp16 ends at 65,504."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return F.linear(inputs[0].float(), layer.weight, layer.bias)


TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Labelled:
    """The names are those that each column usually has."""

    golds: Callable[[Table, DataSettings], Sequence[Any]]
    text: Sequence[str] = ("text", "sentence", "text1", "text_a", "sentence1")
    pair: Sequence[str] = ("text_pair", "text2", "text_b", "sentence2")
    label: Sequence[str] = ("label", "labels", "score")
    needs_pair: bool = False
    dialect: Dialect = field(default_factory=Dialect)

    def __call__(self, path: Path, data: DataSettings, labelled: bool) -> Iterator[Example]:
        columns = [Column.of(data, "text", self.text), Column.of(data, "pair", self.pair, self.needs_pair)]
        columns.append(Column.of(data, "label", self.label) if labelled else Column("label", [], is_needed=False))
        table = read_table(path, columns, data, self.dialect)
        golds = self.golds(table, data) if labelled else [None] * len(table.rows)
        for index, ((place, cells), gold) in enumerate(zip(table.rows, golds, strict=True)):
            texts = tuple(as_text(cells[key], place, "text") for key in ("text", "pair") if key in cells)
            if labelled and index == len(golds) - 1 and texts[0].casefold().rstrip(":") in TOTALS:
                raise UserError(f"{place} looks like a spreadsheet's row of totals. Remove it, or move it up.")
            if not (any(texts) if self.needs_pair else all(texts)):  # a few of GLUE's pairs lack one text
                raise UserError(f"{place} has no text. Fill it in, or remove the row.")
            yield Example(str(index), texts, gold, place)
