"""Which of a task's labels each of a model's outputs stands for. A wrong guess would still give a score.

A task's examples, encoded for one model: what a job trains on, predicts and scores.

The two jobs. Every rank of `world` calls them, and gets the same result.

GLUE's nine tasks in one job, each with a folder of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from megabpdec.convert.pretrained import write_card
from megabpdec.distributed.context import DistContext, SharedError
from megabpdec.errors import UserError
from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.models import Backbone, Start, is_stock, open_start
from megabpdec.finetune.results import (
    Outputs,
    Result,
    Trial,
    card_for,
    claim,
    data_checksums,
    drafted,
    predictions_beside,
    read_record,
    write_record,
)
from megabpdec.finetune.settings import Settings, load_settings
from megabpdec.finetune.tasks.base import Example, Row, Scores, TaskHead
from megabpdec.finetune.tasks.classification import Numbers
from megabpdec.finetune.tasks.ner import TAG, Entities
from megabpdec.finetune.tasks.registry import (
    GLUE,
    Splits,
    Task,
    capped,
    find_files,
    find_task,
    plain,
    read_splits,
    task_folder,
)
from megabpdec.finetune.trainer import FinetuneTrainer, output_layer
from megabpdec.preprocess.readers import find_key
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)


MOST_LABELS = 10_000


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:20]) + (", ..." if len(labels) > 20 else "")


def new_labels(task: Task, examples: Sequence[Example]) -> list[str]:
    """For a head that will be trained on these examples."""
    if task.labels or task.head.outputs:
        return list(task.labels)
    labels, where = task.head.labels_in(examples), examples[0].place
    if not 2 <= len(labels) <= MOST_LABELS:
        raise UserError(
            f"From {where} on, the labels are {_listed(labels) or 'all empty'}: {len(labels):,} of them, where "
            f"2 to {MOST_LABELS:,} are needed. Check data.label, or for numbers use the task regress."
        )
    places = defaultdict(list)
    for example in examples:
        for label in task.head.labels_in([example]):
            places[label].append(example.place)
    spelled: dict[str, str] = {}
    for label in labels:
        if (other := spelled.setdefault(label.casefold().rstrip("."), label)) != label:
            raise UserError(
                f"The labels {other!r} ({places[other][0]}) and {label!r} ({places[label][0]}) differ only in case "
                "or a full stop. Spell them alike, or further apart."
            )
    log.info("The labels are %s.", _listed(labels))
    if lone := [label for label in labels if len(places[label]) == 1]:
        log.warning("Used only once, so perhaps mistyped: %s (the first at %s).", _listed(lone), places[lone[0]][0])
    return labels


def trained_labels(task: Task, source: Backbone, given: list[str] | None, examples: Sequence[Example]) -> list[str]:
    """For the head that the model has, as the task's files write them. `given` replaces the model's own names."""
    head, names = task.head, given or source.labels
    problem = source.config.problem_type
    if not source.has_head(head) or (problem and head.problem_type and problem != head.problem_type):
        kind = ", ".join(filter(None, [*(source.config.architectures or ["no class named"]), problem]))
        raise UserError(f"{source.name} ({kind}) has no head for {task.name}. Train one with `megabpdec finetune`.")
    if len(names) != len(source.labels):
        raise UserError(f"model.labels has {len(names)} names, and {source.name} has {len(source.labels)} outputs.")
    wanted = head.outputs or len(task.labels)
    if len(names) != wanted if wanted else len(names) < 2:
        sizes = f"{len(names)} outputs ({_listed(names)}), and {task.name} needs {wanted or 'at least 2'}"
        raise UserError(f"{source.name} has {sizes}. Choose a model that was trained for this task.")
    if head.outputs:
        return []

    written = list(task.labels) or head.labels_in(examples)
    numbers = [str(index) for index in range(len(names))]
    if names == [f"LABEL_{number}" for number in numbers] and set(written) <= set(numbers):
        log.warning("%s doesn't name its labels, so output N is taken for label N. See model.labels.", source.name)
        return numbers
    if task.labels:
        meanings = {plain(name): label for label, others in task.labels.items() for name in (label, *others)}
        labels = [meanings.get(name if name.startswith("-") else plain(name), name) for name in names]
        fits = sorted(labels) == sorted(written)
    else:
        labels = [find_key(written, name) or name for name in names]
        fits = len(set(labels)) == len(labels) and (head is not Entities or all(map(TAG.fullmatch, labels)))
    if not fits:
        raise UserError(
            f"The outputs of {source.name} are named {_listed(names)}, and the labels of {task.name} are "
            f"{_listed(written)}. Give the label of each output, in order, as model.labels=A,B."
        )
    return labels


def require_known(head: TaskHead, examples: Sequence[Example], fix: str) -> None:
    for example in examples:
        if example.gold is not None and (unknown := head.unknown_labels(example)):
            raise UserError(
                f"{example.place}: the label {unknown[0][:40]!r} is not among {_listed(head.labels)}. {fix}"
            )


Predictions = Mapping[str, list[Any]]  # by split


class EncodedTask:
    def __init__(self, task: Task, head: TaskHead, splits: Splits, encoder: Encoder) -> None:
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

    def predict(self, learner: FinetuneTrainer, kinds: tuple[str, ...]) -> Predictions:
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


ALONE = DistContext()
ROWS_TO_REFIT = 256

# A model is scored as it was when it was trained, unless the user says otherwise.
INHERITED = (
    "data.seq_len",
    "data.stride",
    "data.text",
    "data.pair",
    "data.label",
    "data.decimal",
    "data.quotes",
    "data.label_separator",
    "answer.",
)


def finetune(
    task_name: str,
    model: str,
    data: Path,
    output: Path | None,
    overrides: Sequence[str] = (),
    dist_ctx: DistContext = ALONE,
) -> Result:
    """Train at every rate and seed. `output`, if given, gets the best rate's best model."""
    with dist_ctx.sync_errors():
        task = find_task(task_name)
        settings = training_settings(task, overrides)
    outputs = Outputs(output, predictions_beside(output)) if output else None
    with claim(dist_ctx, *outputs or ()), open_start(model, dist_ctx) as start:
        return finetune_from(start, task, data, outputs, settings, dist_ctx)


def training_settings(task: Task, overrides: Sequence[str]) -> Settings:
    settings = load_settings(overrides, task.usual)
    if settings.model.labels:
        raise UserError("model.labels is for `evaluate`. Training takes the labels from the task's files.")
    return settings


def finetune_from(
    start: Start, task: Task, data: Path, outputs: Outputs | None, settings: Settings, dist_ctx: DistContext
) -> Result:
    """The caller has claimed the outputs."""
    with dist_ctx.sync_errors():
        files = find_files(task, data, ["train", "dev", "test"] if outputs else ["train", "dev"])
        splits = read_splits(task, files, settings.data)
        head = task.head(new_labels(task, splits["train"]), settings).for_training(splits["train"])
        for examples in splits.values():
            require_known(head, examples, "Correct it." if task.labels else "Correct it, or train on it too.")
        source = Backbone(start.name, start.folder)
        problem = EncodedTask(task, head, splits, source.encoder(settings.data, task.seq_len))
        settings.require_warmup_ends(len(problem.rows["train"]), task.name)
        origin = start.identity | {"data_checksums": data_checksums(files)} if outputs and dist_ctx.is_main else {}

    trials: list[Trial] = []
    for lr in settings.optimizer.lr:
        at_this_rate, its_best = _try_seeds(source, problem, lr, dist_ctx)
        trials += at_this_rate
        result = Result(task.name, start.name, trials)
        if result.lr == lr:
            best = its_best

    if outputs:
        predictions = problem.predict(best, ("dev", "test"))
        with drafted(outputs.model, dist_ctx) as draft:
            if draft:
                source.save(best, draft, problem.seq_len)
                write_card(draft, card_for(result, problem.seq_len), source.provenance)
                write_record(draft, result, settings, problem.seq_len, origin)
        with drafted(outputs.predictions, dist_ctx) as draft:
            if draft:
                problem.write(draft, predictions)
        log.info(f"The model is in {outputs.model}, and its predictions are in {outputs.predictions}.")
    return result


def _try_seeds(
    source: Backbone, problem: EncodedTask, lr: float, dist_ctx: DistContext
) -> tuple[list[Trial], FinetuneTrainer]:
    """Each seed's trial, and the model of the best."""
    trials: list[Trial] = []
    for seed in problem.head.settings.run.seed:
        log.info(f"Training {problem.task.name} at a rate of {lr:g}, with seed {seed}.")
        with dist_ctx.sync_errors():
            learner = source.untrained(problem.head, problem.output_names, seed, dist_ctx)
        log.info(learner.describe(trains=True))
        if isinstance(problem.head, Numbers) and source.keeps_head(problem.head, []):
            rows = capped(problem.rows["train"], ROWS_TO_REFIT)
            problem.head.refit(output_layer(learner.model), rows, learner.predict(rows))
        for step, loss in learner.train(problem.rows["train"], lr, seed):
            scores = problem.scores(problem.predict(learner, ("dev",)))
            log.info(f"Step {step:,}: loss {loss:.4f}, " + ", ".join(f"{name} {scores[name]:.2f}" for name in scores))
        learner.model.cpu()  # makes room for the next
        if all(problem.overall(scores) > trial.score for trial in trials):
            best = learner
        trials.append(Trial(lr, seed, problem.overall(scores), scores))
    return trials, best


def evaluate(
    task_name: str,
    model: str,
    data: Path,
    output: Path | None,
    overrides: Sequence[str] = (),
    dist_ctx: DistContext = ALONE,
) -> Scores:
    """Score a fine-tuned model on the dev files. `output`, if given, gets predictions for the test files too."""
    with claim(dist_ctx, output):
        return _evaluate(task_name, model, data, output, overrides, dist_ctx)


def _evaluate(
    task_name: str, model: str, data: Path, output: Path | None, overrides: Sequence[str], dist_ctx: DistContext
) -> Scores:
    with dist_ctx.sync_errors():
        task = find_task(task_name)
        record = read_record(Path(model))
        trained_with = record["settings"] if record and record["task"] == task.name else {}
        settings = load_settings(overrides, {k: v for k, v in trained_with.items() if k.startswith(INHERITED)})
        splits = read_splits(task, find_files(task, data, ["dev", "test"] if output else ["dev"]), settings.data)
        if not is_stock(model):
            raise UserError(f"{model} is not a fine-tuned model's folder. Make one with `megabpdec finetune`.")
        source = Backbone(model, model)
        head = task.head(trained_labels(task, source, settings.model.labels, splits["dev"]), settings)
        for examples in splits.values():
            require_known(head, examples, "Correct it, or rename the model's outputs, in order, with model.labels=A,B.")
        usual_len = min(source.tuned_length, task.seq_len or source.tuned_length)
        problem = EncodedTask(task, head, splits, source.encoder(settings.data, usual_len))
        learner = source.trained(head, dist_ctx)

    log.info(learner.describe(trains=False))
    predictions = problem.predict(learner, ("dev", "test"))
    if output:
        with drafted(output, dist_ctx) as draft:
            if draft:
                problem.write(draft, predictions)
    scores = problem.scores(predictions)
    return scores | {"score": problem.overall(scores), "examples": len(problem.examples["dev"])}


CHECKSUMS = {"model_checksum": "from another model", "data_checksums": "on other train or dev files"}


def finetune_glue(
    model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), dist_ctx: DistContext = ALONE
) -> dict[str, Result]:
    """Tasks that the same command has finished are not trained again."""
    with dist_ctx.sync_errors():
        tasks = _tasks_in(data)
        settings = {task.name: training_settings(task, overrides) for task in tasks}
        for task in tasks:
            _check(task, data, settings[task.name])
    parents = Outputs(output, predictions_beside(output)) if output else ()
    outputs = {task.name: Outputs(*(parent / task.name for parent in parents)) for task in tasks if parents}
    with claim(dist_ctx, *parents, may_exist=True), open_start(model, dist_ctx) as start:
        with dist_ctx.sync_errors():
            done = {
                task.name: _finished(task, start, data, outputs[task.name], settings[task.name])
                for task in tasks
                if outputs and dist_ctx.is_main
            }
        done = dist_ctx.all_gather_object(done)[0]
        results = {}
        for task in tasks:
            if (result := done.get(task.name)) is None:
                with claim(dist_ctx, *outputs.get(task.name, ())):
                    result = finetune_from(start, task, data, outputs.get(task.name), settings[task.name], dist_ctx)
            results[task.name] = result
        return results


def evaluate_glue(
    models: str, data: Path, output: Path | None, overrides: Sequence[str] = (), dist_ctx: DistContext = ALONE
) -> dict[str, dict[str, float]]:
    """`models` is the output of `finetune_glue`."""
    with dist_ctx.sync_errors():
        tasks = _tasks_in(data)
        if missing := [task.name for task in tasks if not Path(models, task.name).is_dir()]:
            raise UserError(f"{models} has no model for {missing[0]}. Give --model the output of `finetune glue`.")
    with claim(dist_ctx, output), atomic(output) if output and dist_ctx.is_main else nullcontext(output) as draft:
        return {
            task.name: evaluate(
                task.name, str(Path(models, task.name)), data, _within(draft, task), overrides, dist_ctx
            )
            for task in tasks
        }


def _within(output: Path | None, task: Task) -> Path | None:
    return output / task.name if output else None


def _tasks_in(data: Path) -> list[Task]:
    tasks = [task for task in GLUE if data.is_dir() and task_folder(task, data)]
    if not tasks:
        raise UserError(f"{data} holds no GLUE task. Give --data the folder that holds CoLA, SST-2 and the others.")
    if missing := [task.name for task in GLUE if task not in tasks]:
        log.warning("%s has no folder for %s, so the average is over the other tasks.", data, ", ".join(missing))
    return tasks


def _check(task: Task, data: Path, settings: Settings) -> None:
    """Before the tasks ahead of it have trained for hours."""
    files = find_files(task, data, ["train", "dev"])
    if settings.optimizer.warmup > 1:
        examples = read_splits(task, {"train": files["train"]}, settings.data)["train"]
        settings.require_warmup_ends(len(capped(examples, settings.data.train_rows)), task.name)


def _finished(task: Task, start: Start, data: Path, outputs: Outputs, settings: Settings) -> Result | None:
    folder = outputs.model
    if (record := read_record(folder)) is None:
        require_vacant(folder)
        require_vacant(outputs.predictions)
        return None
    asked = {"step": start.step, "model_checksum": start.identity["model_checksum"], **settings.flat()}
    asked["data_checksums"] = data_checksums(find_files(task, data, ["train", "dev"]))
    # Version 1 has these in place of the checksums.
    asked |= {"model_path": start.name, "checkpoint": start.checkpoint and str(start.checkpoint)}
    asked["data"] = str(data.resolve())
    for key, had in (record | record["settings"]).items():
        now = asked.get(key, had)
        if now != had or (key == "optimizer.warmup" and type(now) is not type(had)):  # 1 is a step, and 1.0 is all
            difference = CHECKSUMS.get(key, f"with {key}={had}")
            raise UserError(f"{folder} was trained {difference}. Choose another --output, or remove it.")
    log.info("%s is finished already.", folder)
    return replace(Result.from_record(record), model=start.name)
