"""Commands that fine-tune an encoder and score it."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, examples, on_every_rank, print_result
from megabpdec.utils.logging import fact_lines

commands = Typer()

TaskName = Annotated[
    str,
    Argument(
        metavar="TASK",
        help="cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, or glue for all nine; squad, squad2, ner; "
        "or classify, multilabel or regress for a table of your own.",
    ),
]
Data = Annotated[Path, Option(metavar="DIR", help="The folder with the task's train, dev and test files.")]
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
    data: Data,
    output: Annotated[
        Path, Option(metavar="DIR", help="A new folder for the model. Its predictions go to DIR.predictions.")
    ],
    overrides: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an encoder on a labelled task, and score it. The result loads in stock transformers."""
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job
        from megabpdec.finetune import job as suite

        if is_suite := task.lower() == "glue":
            results = suite.finetune_glue(model, data, output, overrides or [], dist_ctx)
        else:
            results = {task: job.finetune(task, model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
        facts = {name: result.facts() for name, result in results.items()}
        rows = {
            name: _shown(result.scores, result.spread) | {"lr": f"{result.lr:g}"} for name, result in results.items()
        }
        _print_results(facts, rows, is_suite, as_json)


@commands.command(epilog=examples("megabpdec evaluate mrpc --model models/mrpc --data glue/MRPC"))
def evaluate(
    task: TaskName,
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A fine-tuned model's folder or Hugging Face name.")],
    data: Annotated[Path, Option(metavar="DIR", help="The folder with the task's dev file, or a file to score.")],
    overrides: Settings = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for predictions on the dev and test files.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a fine-tuned model with the task's official metrics."""
    with on_every_rank() as dist_ctx:
        from megabpdec.finetune import job
        from megabpdec.finetune import job as suite

        if is_suite := task.lower() == "glue":
            facts = suite.evaluate_glue(model, data, output, overrides or [], dist_ctx)
        else:
            facts = {task: job.evaluate(task, model, data, output, overrides or [], dist_ctx)}
    if dist_ctx.is_main:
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
        (task,) = facts
        print_result(facts[task], as_json, fact_lines(rows[task]))
        return
    average = fmean(task["score"] for task in facts.values())
    table = {
        name: f"{facts[name]['score']:6.2f}  " + ", ".join(f"{key} {cell}" for key, cell in row.items())
        for name, row in rows.items()
    }
    print_result({"tasks": facts, "average": average}, as_json, fact_lines(table | {"average": f"{average:6.2f}"}))
