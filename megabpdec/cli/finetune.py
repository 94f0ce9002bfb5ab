"""The `finetune` and `evaluate` commands."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, examples, on_every_rank, print_result
from megabpdec.utils.logging import fact_lines

commands = Typer()

TASK_HELP = (
    "cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, or glue for all nine of those; squad, squad2 or ner. "
    "For your own CSV, TSV or JSON files: classify, multilabel or regress."
)
TaskName = Annotated[str, Argument(metavar="TASK", help=TASK_HELP)]
Settings = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, listed in docs/finetuning.md.")]


@commands.command(
    epilog=examples(
        "megabpdec finetune mrpc --model runs/wiki --data glue/MRPC --output models/mrpc",
        "megabpdec finetune glue --model runs/wiki --data glue --output models/glue run.seed=1,2,3",
    )
)
def finetune(
    task: TaskName,
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A run, a checkpoint, or a Hugging Face name or folder.")],
    data: Annotated[Path, Option(metavar="DIR", help="The folder with the task's train, dev and test files.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder. Predictions go to DIR.predictions.")],
    overrides: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an encoder on a labelled task, and score it. The result is a plain Hugging Face model."""
    is_glue = task.lower() == "glue"
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job

        if is_glue:
            results = job.finetune_glue(model, data, output, overrides or [], dist_ctx)
        else:
            results = {task: job.finetune(task, model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
        by_task = {name: result.as_json() for name, result in results.items()}
        shown = {name: _format(r.scores, r.spread) | {"lr": f"{r.best_lr:g}"} for name, r in results.items()}
        _print_results(by_task, shown, is_glue, as_json)


@commands.command(epilog=examples("megabpdec evaluate mrpc --model models/mrpc --data glue/MRPC"))
def evaluate(
    task: TaskName,
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A fine-tuned model's folder or Hugging Face name.")],
    data: Annotated[Path, Option(metavar="DIR", help="The folder with the task's dev file, or a file to score.")],
    overrides: Settings = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the predictions.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a fine-tuned model with the task's official metrics."""
    is_glue = task.lower() == "glue"
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job

        if is_glue:
            by_task = job.evaluate_glue(model, data, output, overrides or [], dist_ctx)
        else:
            by_task = {task: job.evaluate(task, model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
        _print_results(by_task, {name: _format(scores, {}) for name, scores in by_task.items()}, is_glue, as_json)


def _format(scores: dict[str, float], spread: dict[str, float]) -> dict[str, str]:
    shown = {name: f"{value:,}" if isinstance(value, int) else f"{value:.2f}" for name, value in scores.items()}
    shown.pop("score", None)  # it is only the mean of other scores
    return shown | {name: f"{shown[name]} ± {value:.2f}" for name, value in spread.items()}


def _print_results(by_task: dict[str, Any], shown: dict[str, dict[str, str]], is_glue: bool, as_json: bool) -> None:
    """`by_task` has each task's result as JSON, and `shown` has each task's scores as text."""
    if not is_glue:
        (task,) = by_task
        print_result(by_task[task], as_json, fact_lines(shown[task]))
        return
    average = fmean(result["score"] for result in by_task.values())
    lines = {
        task: f"{by_task[task]['score']:6.2f}  " + ", ".join(f"{name} {text}" for name, text in scores.items())
        for task, scores in shown.items()
    }
    print_result({"tasks": by_task, "average": average}, as_json, fact_lines(lines | {"average": f"{average:6.2f}"}))
