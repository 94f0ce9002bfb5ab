"""The two jobs. Every rank of `world` calls them, and gets the same result."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megabpdec.convert.provenance import write_card
from megabpdec.errors import UserError
from megabpdec.finetune.labels import new_labels, require_known, trained_labels
from megabpdec.finetune.loop import Learner, output_layer
from megabpdec.finetune.metrics import Scores
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.outputs import Outputs, claim, drafted, predictions_beside
from megabpdec.finetune.problem import Problem
from megabpdec.finetune.results import Result, Trial, card_for, data_checksums, read_record, write_record
from megabpdec.finetune.settings import Settings, load_settings
from megabpdec.finetune.splits import capped, find_files, read_splits
from megabpdec.finetune.start import Start, is_stock, open_start
from megabpdec.finetune.tasks import Task, find_task
from megabpdec.finetune.texts import Numbers
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

ALONE = World()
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
    task_name: str, model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> Result:
    """Train at every rate and seed. `output`, if given, gets the best rate's best model."""
    with world.together():
        task = find_task(task_name)
        settings = training_settings(task, overrides)
    outputs = Outputs(output, predictions_beside(output)) if output else None
    with claim(world, *outputs or ()), open_start(model, world) as start:
        return finetune_from(start, task, data, outputs, settings, world)


def training_settings(task: Task, overrides: Sequence[str]) -> Settings:
    settings = load_settings(overrides, task.usual)
    if settings.model.labels:
        raise UserError("model.labels is for `evaluate`. Training takes the labels from the task's files.")
    return settings


def finetune_from(
    start: Start, task: Task, data: Path, outputs: Outputs | None, settings: Settings, world: World
) -> Result:
    """The caller has claimed the outputs."""
    with world.together():
        files = find_files(task, data, ["train", "dev", "test"] if outputs else ["train", "dev"])
        splits = read_splits(task, files, settings.data)
        head = task.head(new_labels(task, splits["train"]), settings).for_training(splits["train"])
        for examples in splits.values():
            require_known(head, examples, "Correct it." if task.labels else "Correct it, or train on it too.")
        source = Backbone(start.name, start.folder)
        problem = Problem(task, head, splits, source.encoder(settings.data, task.seq_len))
        settings.require_warmup_ends(len(problem.rows["train"]), task.name)
        origin = start.identity | {"data_checksums": data_checksums(files)} if outputs and world.is_main else {}

    trials: list[Trial] = []
    for lr in settings.optimizer.lr:
        at_this_rate, its_best = _try_seeds(source, problem, lr, world)
        trials += at_this_rate
        result = Result(task.name, start.name, trials)
        if result.lr == lr:
            best = its_best

    if outputs:
        predictions = problem.predict(best, ("dev", "test"))
        with drafted(outputs.model, world) as draft:
            if draft:
                source.save(best, draft, problem.seq_len)
                write_card(draft, card_for(result, problem.seq_len), source.provenance)
                write_record(draft, result, settings, problem.seq_len, origin)
        with drafted(outputs.predictions, world) as draft:
            if draft:
                problem.write(draft, predictions)
        log.info(f"The model is in {outputs.model}, and its predictions are in {outputs.predictions}.")
    return result


def _try_seeds(source: Backbone, problem: Problem, lr: float, world: World) -> tuple[list[Trial], Learner]:
    """Each seed's trial, and the model of the best."""
    trials: list[Trial] = []
    for seed in problem.head.settings.run.seed:
        log.info(f"Training {problem.task.name} at a rate of {lr:g}, with seed {seed}.")
        with world.together():
            learner = source.untrained(problem.head, problem.output_names, seed, world)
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
    task_name: str, model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), world: World = ALONE
) -> Scores:
    """Score a fine-tuned model on the dev files. `output`, if given, gets predictions for the test files too."""
    with claim(world, output):
        return _evaluate(task_name, model, data, output, overrides, world)


def _evaluate(
    task_name: str, model: str, data: Path, output: Path | None, overrides: Sequence[str], world: World
) -> Scores:
    with world.together():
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
        problem = Problem(task, head, splits, source.encoder(settings.data, usual_len))
        learner = source.trained(head, world)

    log.info(learner.describe(trains=False))
    predictions = problem.predict(learner, ("dev", "test"))
    if output:
        with drafted(output, world) as draft:
            if draft:
                problem.write(draft, predictions)
    scores = problem.scores(predictions)
    return scores | {"score": problem.overall(scores), "examples": len(problem.examples["dev"])}
