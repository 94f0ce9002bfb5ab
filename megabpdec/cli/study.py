"""The commands that compare models and runs: `compare`, `score`, `ablate` and `report`."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, examples, print_result
from megabpdec.errors import UserError
from megabpdec.utils.logging import fact_lines

if TYPE_CHECKING:
    from megabpdec.study.spec import StudySpec

log = logging.getLogger(__name__)

commands = Typer()

DataFolders = Annotated[
    list[Path] | None, Option(metavar="DIR", help="A task's folder, or its parent folder. May be repeated.")
]
Jobs = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Concurrent runs. Default: one per GPU, or 1.")]
OnSlurm = Annotated[bool, Option("--slurm", help="Submit to SLURM, using the slurm.* settings.")]


@commands.command(
    epilog=examples(
        "megabpdec compare google-bert/bert-base-uncased runs/continued tasks=sst2,similarity --data glue",
        "megabpdec compare runs/a runs/b tasks=mlm,retrieval mlm.data.path=valid.jsonl --data scifact seeds=1,2",
    )
)
def compare(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="MODEL... KEY=VALUE...",
            help="Runs, checkpoints, or Hugging Face names or folders; the first is the baseline. Then settings: "
            "tasks=A,B, seeds=1,2,3, TASK.KEY=VALUE for one task, and finetune.KEY=VALUE for all that fine-tune.",
        ),
    ],
    data: DataFolders = None,
    output: Annotated[Path, Option(metavar="DIR", help="The folder for the scores and the report.")] = Path(
        "runs/compare"
    ),
    jobs: Jobs = None,
    on_slurm: OnSlurm = False,
    as_json: JsonFlag = False,
) -> None:
    """Score models side by side, and say which differences are noise. Running the same command again resumes."""
    from megabpdec.study.spec import load_comparison

    overrides = [argument for argument in arguments if "=" in argument and not Path(argument).exists()]
    spec = load_comparison([argument for argument in arguments if argument not in overrides], overrides)
    _run_study(spec, "compare", output, data or [], jobs, on_slurm, as_json)


@commands.command(
    epilog=examples("megabpdec score runs/wiki", "megabpdec score runs/wiki tasks=similarity --data glue --follow")
)
def score(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder. The run may still be training.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Tasks to add to the run's score.tasks, as for `compare`.")
    ] = None,
    data: DataFolders = None,
    follow: Annotated[bool, Option("--follow", help="Wait for new checkpoints, until the run has finished.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a run's checkpoints on tasks, and show the scores. `train` starts this by itself if score.tasks is set."""
    from megabpdec.study.study_dir import is_study

    if is_study(run) and len(overrides or []) == 1:  # `ablate` and `compare` name one of their runs
        from megabpdec.study.scoring import score_run

        score_run(run, *overrides or [])
        return

    from megabpdec.scoring import scorer
    from megabpdec.scoring.stored import RunScores
    from megabpdec.scoring.tasks import with_plain_names
    from megabpdec.study.spec import load_tasks
    from megabpdec.training.preflight import holds_a_run

    if not holds_a_run(run):
        raise UserError(f"{run} is not a run's folder. To score one model or checkpoint, use `megabpdec evaluate`.")
    with redirect_stdout(sys.stderr):  # the trackers print
        if overrides or data:
            spec = load_tasks(overrides or [])
            scorer.add_tasks(run, with_plain_names(spec.tasks, spec.finetune), data or [])
        failures = scorer.score_checkpoints(run.resolve(), follow)
    by_task = RunScores.read(run).by_task()
    print_result(by_task, as_json, scorer.score_lines(by_task))
    if failures:
        raise UserError(f"{len(failures)} score(s) failed, and the same command tries them again. First, {failures[0]}")


@commands.command(
    epilog=examples(
        "megabpdec ablate small data.train=data/wiki data.valid=data/valid --data glue --jobs 2",
        "megabpdec ablate gpu arms=depth,mix --dry-run --tflops 100",
    )
)
def ablate(
    study: Annotated[
        str, Argument(metavar="STUDY", help="A YAML file, or a built-in study: continued, small, gpu or cluster.")
    ],
    overrides: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Pretraining or study settings, such as arms=depth.")
    ] = None,
    data: DataFolders = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="The study's folder. Default: runs/STUDY.")] = None,
    jobs: Jobs = None,
    on_slurm: OnSlurm = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the study's cost, and run nothing.")] = False,
    tflops: Annotated[
        float | None, Option(min=1e-6, max=1e6, metavar="RATE", help="TFLOP/s per device, for --dry-run's estimate.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an ablation study: pretrain and score several configs. Running the same command again resumes."""
    if tflops and not dry_run:
        raise UserError("--tflops is only for the estimate of --dry-run. Add --dry-run, or leave out --tflops.")
    from megabpdec.study.spec import load_study

    spec, name = load_study(study, overrides or []), Path(study).stem
    if dry_run:
        from megabpdec.study.plan import cost_lines, estimate_cost

        cost = estimate_cost(spec, tflops)
        print_result(cost, as_json, cost_lines(cost))
    else:
        _run_study(spec, name, output or Path("runs", name), data or [], jobs, on_slurm, as_json)


def _run_study(
    spec: "StudySpec", name: str, output: Path, data: list[Path], jobs: int | None, on_slurm: bool, as_json: bool
) -> None:
    if on_slurm and jobs:
        raise UserError("With --slurm, the queue decides how many runs go at once. Leave out --jobs.")
    from megabpdec.cli import main
    from megabpdec.report.page import write_report
    from megabpdec.study import job
    from megabpdec.study.results import result_lines

    folder = output.expanduser()
    results, failures, queued = job.ablate(spec, name, folder, data, jobs, on_slurm, main)
    page = write_report([folder], folder / "report.html")["output"]
    jobs_by_run = {run: f"jobs {', '.join(ids)}" for run, ids in queued.items()}
    lines = fact_lines(jobs_by_run) if queued else result_lines(results)
    print_result(asdict(results) | {"jobs": queued, "report": page}, as_json, lines)
    log.info("The report is %s.", page)
    if results.finished < results.runs:
        log.info("%d run(s) are unfinished. Run the same command to continue.", results.runs - results.finished)
    if failures:
        raise UserError(f"{len(failures)} run(s) failed, and the same command tries them again. First, {failures[0]}")


@commands.command(epilog=examples("megabpdec report runs/bert runs/bpdec --output report.html"))
def report(
    folders: Annotated[
        list[Path], Argument(metavar="RUN", help="Folders of runs, studies, comparisons or fine-tuned models.")
    ],
    output: Annotated[Path, Option(metavar="FILE", help="The HTML file. Only an earlier report is overwritten.")],
    as_json: JsonFlag = False,
) -> None:
    """Write one offline HTML page of curves, settings and scores. The runs may still be training."""
    from megabpdec.report.page import write_report

    print_result(write_report(folders, output), as_json)
