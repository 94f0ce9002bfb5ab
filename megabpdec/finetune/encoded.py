"""`EncodedTask` joins a task's examples to one model's tokenizer, and predicts, scores and writes them."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import tokenizers

from megabpdec.distributed.context import DistContext
from megabpdec.errors import SharedError
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.results import Assessment, writing_output
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import FinetuneTask, fixed_subset
from megabpdec.finetune.tasks.base import Scores, Splits, TaskExample, TaskHead, TaskSample
from megabpdec.finetune.tasks.skipping import labelled, usable
from megabpdec.finetune.trainer import FinetuneTrainer
from megabpdec.preprocess.coverage import check_lost_text
from megabpdec.utils.jackknife import folds_of, jackknife

log = logging.getLogger(__name__)

Predictions = Mapping[str, list[Any]]  # for each split, one prediction for each example


class EncodedTask:
    """A task's examples, and their samples for one model: what a job trains on, predicts and scores."""

    def __init__(self, task: FinetuneTask, head: TaskHead, splits: Splits, builder: InputBuilder) -> None:
        self.task, self.head, self.seq_len = task, head, builder.seq_len
        self.listed = {split: _chosen_examples(split, splits[split], head.settings.data) for split in splits}
        self.examples = {split: usable(examples) for split, examples in self.listed.items()}
        self.samples: dict[str, list[TaskSample]] = {}
        for split, examples in self.examples.items():
            samples = head.samples(examples, builder)
            self.samples[split] = list(head.training_samples(samples) if split == "train" else samples)

    @property
    def output_names(self) -> list[str]:
        """The labels' names in the saved model, where "positive" says more than "1"."""
        return [self.task.label_names.get(label, [label])[0] for label in self.head.output_labels]

    def predict(self, trainer: FinetuneTrainer, prefixes: tuple[str, ...]) -> Predictions:
        """Predicts each split whose name starts with one of `prefixes`."""
        return {split: self._predict_split(trainer, split) for split in self.samples if split.startswith(prefixes)}

    def _predict_split(self, trainer: FinetuneTrainer, split: str) -> list[Any]:
        by_example: list[list[tuple[TaskSample, np.ndarray]]] = [[] for _ in self.examples[split]]
        for sample, logits in zip(self.samples[split], trainer.predict(self.samples[split]), strict=True):
            if not np.isfinite(logits).all():
                raise SharedError("The model's logits are not finite. Set train.precision=fp32, or lower optimizer.lr.")
            by_example[sample.example_index].append((sample, logits))
        return [self.head.predict(*pair) for pair in zip(self.examples[split], by_example, strict=True)]

    def assess(self, predictions: Predictions) -> Assessment:
        """Scores the dev splits. Those of `dev_mismatched` get names such as `accuracy_mismatched`."""
        by_suffix = {}  # each split's labels with their predictions
        for split in (split for split in predictions if split.startswith("dev")):
            pairs = zip((example.label for example in self.examples[split]), predictions[split], strict=True)
            by_suffix[split.removeprefix("dev")] = [pair for pair in pairs if pair[0] is not None]

        def scores_without(left_out: int | None) -> Scores:
            scores: Scores = {}
            for suffix, pairs in by_suffix.items():
                kept = (pair for pair, fold in zip(pairs, folds_of(len(pairs)), strict=True) if fold != left_out)
                metrics = self.head.scores(*zip(*kept, strict=True))
                scores |= {name + suffix: metrics[name] for name in self.task.metrics or metrics}
            return scores

        def overall(scores: Scores) -> float:
            return fmean(scores[name] for name in self.task.ranked_by or scores)

        counts = {
            name + suffix: count
            for suffix, pairs in by_suffix.items()
            for name, count in self.head.counts([label for label, _ in pairs]).items()
        }
        scores, fewest = scores_without(None), min(map(len, by_suffix.values()))
        folds = partial(jackknife, fewest, lambda fold: overall(scores_without(fold)))
        return Assessment(overall(scores), scores, counts, folds)

    def write_predictions(self, output: Path, predictions: Predictions, dist_ctx: DistContext) -> None:
        with writing_output(output, dist_ctx) as folder:
            if folder:
                folder.mkdir()
                for split, predicted in predictions.items():
                    path, remaining = folder / f"{split}{self.head.predictions_suffix}", iter(predicted)
                    with_gaps = [next(remaining) if example.is_usable else None for example in self.listed[split]]
                    self.head.write_predictions(path, self.listed[split], with_gaps)


def _chosen_examples(split: str, examples: list[TaskExample], data: DataSettings) -> list[TaskExample]:
    """The examples to train on, or to list in the predictions. Skipped ones keep their place in a whole file's list."""
    if split.startswith("test"):
        return examples
    setting, max_size = ("train_rows", data.train_rows) if split == "train" else ("dev_rows", data.dev_rows)
    candidates = labelled(examples)
    if max_size and max_size < len(candidates):
        return fixed_subset(candidates, max_size)
    if max_size and max_size > len(candidates):
        log.info(f"data.{setting}={max_size} has no effect: {split} has only {len(candidates):,} examples.")
    return candidates if split == "train" else examples


def check_tokenizer(
    tokenizer: tokenizers.Tokenizer, splits: Splits, files: Mapping[str, Path], data: DataSettings
) -> None:
    """Stops the job if the tokenizer destroys the text of one of the files."""
    for split, path in files.items():
        texts: list[str] = []
        for example in usable(splits[split]):
            # More than two texts are a sentence's words. A pair isn't joined, since many questions share a passage.
            texts += [" ".join(example.texts)] if len(example.texts) > 2 else example.texts
        check_lost_text(tokenizer, texts, str(path), data.max_lost)
