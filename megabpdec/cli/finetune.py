"""The `finetune` and `evaluate` commands."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, examples, on_every_rank, print_result
from megabpdec.errors import UserError
from megabpdec.utils.logging import fact_lines, table_lines

if TYPE_CHECKING:
    from megabpdec.finetune.results import FinetuneResult

commands = Typer()

GLUE = "glue"  # in place of a task: all of GLUE's
TASK_HELP = (
    "cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, or glue for all nine of those; squad, squad2 or ner. "
    "For your own CSV, TSV or JSON files: classify, multilabel or regress, or embed for pairs of texts that match."
)
UNTRAINED_HELP = " For any encoder, with no fine-tuning: similarity, retrieval or mlm."
Settings = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, listed in docs/finetuning.md.")]


@commands.command(
    epilog=examples(
        "megabpdec finetune mrpc --model runs/wiki --data glue/MRPC --output models/mrpc",
        "megabpdec finetune glue --model runs/wiki --data glue --output models/glue run.seed=1,2,3",
        "megabpdec finetune sst2 --model runs/wiki --data glue --output models/probe model.frozen=true",
        "megabpdec finetune embed --model runs/wiki --data pairs --output models/search",
    )
)
def finetune(
    task: Annotated[str, Argument(metavar="TASK", help=TASK_HELP)],
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A run, a checkpoint, or a Hugging Face name or folder.")],
    data: Annotated[Path, Option(metavar="DIR", help="The folder with the task's train, dev and test files.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder. Predictions go to DIR.predictions.")],
    overrides: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an encoder on a labelled task, and score it. Unless it is frozen, the result is a Hugging Face model."""
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job
        from megabpdec.scoring.stored import UNTRAINED_TASKS
        from megabpdec.scoring.tasks import FINETUNE_JOBS

        with dist_ctx.sync_errors():
            task = _known_task(task)
            if task in UNTRAINED_TASKS:
                raise UserError(f"{task} is a task for `evaluate`. To train an embedding model, use `finetune embed`.")
        if task == GLUE:
            results = job.finetune_glue(model, data, output, overrides or [], dist_ctx)
        else:
            results = {task: FINETUNE_JOBS[task](model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
        by_task = {name: result.as_json() for name, result in results.items()}
        shown = {name: _format(r.scores | dict(r.counts), r.spread) | _choices(r) for name, r in results.items()}
        _print_results(task, by_task, shown, as_json)


@commands.command(
    epilog=examples(
        "megabpdec evaluate mrpc --model models/mrpc --data glue/MRPC",
        "megabpdec evaluate retrieval --model runs/wiki --data beir/scifact",
        "megabpdec evaluate mlm --model runs/wiki --data valid.jsonl",
    )
)
def evaluate(
    task: Annotated[str, Argument(metavar="TASK", help=TASK_HELP + UNTRAINED_HELP)],
    model: Annotated[
        str, Option(metavar="NAME_OR_DIR", help="A Hugging Face name or folder. Also a run, if the task needs no head.")
    ],
    data: Annotated[Path, Option(metavar="DIR", help="The folder with the task's dev file, or a file to score.")],
    overrides: Settings = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the predictions.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model with the task's official metrics."""
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job
        from megabpdec.scoring.evaluations import EVALUATIONS, evaluate_encoder

        with dist_ctx.sync_errors():
            task = _known_task(task)
            if task in EVALUATIONS and output:
                raise UserError(f"The task {task} makes no predictions. Leave out --output.")
        if task == GLUE:
            by_task = job.evaluate_glue(model, data, output, overrides or [], dist_ctx)
        elif task in EVALUATIONS:
            by_task = {task: evaluate_encoder(task, model, data, overrides or [], dist_ctx).as_json()}
        else:
            by_task = {task: job.evaluate(task, model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
        _print_results(task, by_task, {name: _format(scores, {}) for name, scores in by_task.items()}, as_json)


def _known_task(name: str) -> str:
    from megabpdec.finetune.tasks import known_task
    from megabpdec.scoring.tasks import KINDS

    return known_task(name, [*KINDS, GLUE])


def _format(scores: dict[str, float], spread: dict[str, float]) -> dict[str, str]:
    digits = {"loss": 4, "bits_per_byte": 4}
    shown = {
        name: f"{value:,}" if isinstance(value, int) else f"{value:.{digits.get(name, 2)}f}"
        for name, value in scores.items()
    }
    shown.pop("score", None)  # it is only one of the other scores, or their mean
    return shown | {name: f"{shown[name]} ± {value:.2f}" for name, value in spread.items()}


def _choices(result: "FinetuneResult") -> dict[str, str]:
    trial = result.best_trial
    weights = " ".join(f"{weight:.2f}" for weight in trial.layer_weights)
    choices = {"lr": f"{result.best_lr:g}", "epoch": str(trial.epoch or ""), "layer_weights": weights}
    return {name: text for name, text in choices.items() if text}


def _lines_of_task(shown: dict[str, str]) -> Iterator[str]:
    """The scores with names such as f1/person make a table, with a row for each type of entity."""
    yield from fact_lines({name: text for name, text in shown.items() if "/" not in name})
    by_type: dict[str, dict[str, str]] = {}
    for name, text in shown.items():
        metric, _, kind = name.partition("/")
        if kind:
            by_type.setdefault(kind, {})[metric] = text
    if by_type:
        yield ""
        metrics = next(iter(by_type.values()))
        yield from table_lines(["type", *metrics], ([kind, *row.values()] for kind, row in by_type.items()))


def _print_results(asked: str, by_task: dict[str, Any], shown: dict[str, dict[str, str]], as_json: bool) -> None:
    """`by_task` has each task's result as JSON, and `shown` has each task's scores as text."""
    if asked != GLUE:
        print_result(by_task[asked], as_json, _lines_of_task(shown[asked]))
        return
    average = fmean(result["score"] for result in by_task.values())
    lines = {
        task: f"{by_task[task]['score']:6.2f}  " + ", ".join(f"{name} {text}" for name, text in scores.items())
        for task, scores in shown.items()
    }
    print_result({"tasks": by_task, "average": average}, as_json, fact_lines(lines | {"average": f"{average:6.2f}"}))
