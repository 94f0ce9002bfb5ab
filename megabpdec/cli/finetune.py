"""Commands that fine-tune an encoder and score it."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.cli.ranks import on_every_rank

commands = typer.Typer()

TaskName = Annotated[
    str,
    typer.Argument(
        metavar="TASK",
        help="cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, or glue for all nine; squad, squad2, ner; "
        "or classify, multilabel or regress for a table of your own.",
    ),
]
Data = Annotated[Path, typer.Option(metavar="DIR", help="The folder with the task's train, dev and test files.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, listed in docs/finetuning.md.")
]


@commands.command()
def finetune(
    task: TaskName,
    model: Annotated[str, typer.Option(metavar="M", help="A run, a checkpoint, or a Hugging Face name or folder.")],
    data: Data,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model and its predictions.")],
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an encoder on a labelled task, score it, and save it for stock transformers.

    \b
    Examples:
      megabpdec finetune mrpc --model runs/wiki --data glue/MRPC --output models/mrpc
      megabpdec finetune glue --model runs/wiki --data glue --output models/glue run.seed=1,2,3 optimizer.lr=2e-5,5e-5
    """
    with on_every_rank() as world:
        from megabpdec.finetune import job, suite

        if is_suite := task.lower() == "glue":
            results = suite.finetune_glue(model, data, output, overrides or [], world)
        else:
            results = {task: job.finetune(task, model, data, output, overrides or [], world)}
    if world.is_main:
        facts = {name: result.facts() for name, result in results.items()}
        rows = {
            name: _shown(result.scores, result.spread) | {"lr": f"{result.lr:g}"} for name, result in results.items()
        }
        _print_results(facts, rows, is_suite, as_json)


@commands.command(epilog="Example: megabpdec evaluate mrpc --model models/mrpc --data glue/MRPC")
def evaluate(
    task: TaskName,
    model: Annotated[str, typer.Option(metavar="M", help="A fine-tuned model's folder or Hugging Face name.")],
    data: Annotated[Path, typer.Option(metavar="DIR", help="The folder with the task's dev file, or a file to score.")],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for predictions on the dev and test files.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a fine-tuned model with the task's official metrics."""
    with on_every_rank() as world:
        from megabpdec.finetune import job, suite

        if is_suite := task.lower() == "glue":
            facts = suite.evaluate_glue(model, data, output, overrides or [], world)
        else:
            facts = {task: job.evaluate(task, model, data, output, overrides or [], world)}
    if world.is_main:
        _print_results(facts, {name: _shown(scores, {}) for name, scores in facts.items()}, is_suite, as_json)


def _shown(scores: dict[str, float], spread: dict[str, float]) -> dict[str, str]:
    return {
        name: f"{value:,}" if isinstance(value, int) else f"{value:.2f}" + (f" ± {spread[name]:.2f}" if spread else "")
        for name, value in scores.items()
        if name != "score"
    }


def _print_results(facts: dict[str, Any], rows: dict[str, dict[str, str]], is_suite: bool, as_json: bool) -> None:
    """Both are by task."""
    if not is_suite:
        print_facts(next(iter((facts if as_json else rows).values())), as_json)
        return
    average = fmean(task["score"] for task in facts.values())
    table = {
        name: f"{facts[name]['score']:6.2f}  " + ", ".join(f"{key} {cell}" for key, cell in row.items())
        for name, row in rows.items()
    }
    print_facts({"tasks": facts, "average": average} if as_json else table | {"average": f"{average:6.2f}"}, as_json)
