"""A task's examples, encoded for one model: what a job trains on, predicts and scores."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.head import Head, Row
from megabpdec.finetune.loop import Learner
from megabpdec.finetune.metrics import Scores
from megabpdec.finetune.splits import Splits, capped
from megabpdec.finetune.tasks import Task
from megabpdec.parallel.world import SharedError

Predictions = Mapping[str, list[Any]]  # by split


class Problem:
    def __init__(self, task: Task, head: Head, splits: Splits, encoder: Encoder) -> None:
        self.task, self.head, self.seq_len = task, head, encoder.seq_len
        caps = {"train": head.settings.data.train_rows, "dev": head.settings.data.dev_rows}
        self.examples = {split: capped(splits[split], caps.get(split.partition("_")[0])) for split in splits}
        self.rows: dict[str, list[Row]] = {}
        for split, examples in self.examples.items():
            rows = head.rows(examples, encoder)
            self.rows[split] = list(head.training_rows(rows) if split == "train" else rows)

    @property
    def output_names(self) -> list[str]:
        """For the saved model: "positive" says more than "1"."""
        return [self.task.labels.get(label, [label])[0] for label in self.head.labels]

    def predict(self, learner: Learner, kinds: tuple[str, ...]) -> Predictions:
        """For the splits whose names start with these."""
        return {
            split: self.decide(split, learner.predict(self.rows[split]))
            for split in self.rows
            if split.startswith(kinds)
        }

    def decide(self, split: str, logits: list[np.ndarray]) -> list[Any]:
        if not all(np.isfinite(values).all() for values in logits):
            raise SharedError("The model's outputs are not finite. Set train.precision=fp32, or lower optimizer.lr.")
        outputs: list[list[tuple[Row, np.ndarray]]] = [[] for _ in self.examples[split]]
        for row, values in zip(self.rows[split], logits, strict=True):
            outputs[row.example].append((row, values))
        return [self.head.decide(*pair) for pair in zip(self.examples[split], outputs, strict=True)]

    def scores(self, predictions: Predictions) -> Scores:
        """Those of `dev` have plain names. Those of `dev_mismatched` end in `_mismatched`."""
        scores: Scores = {}
        for split in (split for split in predictions if split.startswith("dev")):
            found = self.head.scores([example.gold for example in self.examples[split]], predictions[split])
            scores |= {name + split.removeprefix("dev"): found[name] for name in self.task.metrics or found}
        return scores

    def overall(self, scores: Scores) -> float:
        return fmean(scores[name] for name in self.task.judged_by or scores)

    def write(self, folder: Path, predictions: Predictions) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for split, predicted in predictions.items():
            self.head.write(folder / f"{split}{self.head.suffix}", self.examples[split], predicted)
