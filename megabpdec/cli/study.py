"""Commands that compare runs."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, examples, print_result
from megabpdec.errors import UserError
from megabpdec.utils.logging import fact_lines

log = logging.getLogger(__name__)

commands = Typer()


@commands.command(
    epilog=examples(
        "megabpdec ablate small data.train=data/wiki data.valid=data/valid --data glue --jobs 2",
        "megabpdec ablate gpu arms=depth,mix --dry-run --tflops 100",
    )
)
def ablate(
    study: Annotated[str, Argument(metavar="STUDY", help="A YAML file, or a shipped study: small, gpu or cluster.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="Settings for every arm, or the study's own, such as arms=depth."),
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A task's folder, or the one above it. Repeatable.")
    ] = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="By default runs/ and the study's name.")] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Runs at once. By default one for each GPU, or one.")
    ] = None,
    on_slurm: Annotated[bool, Option("--slurm", help="Submit the runs as jobs, by the study's slurm.* keys.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the cost, and write nothing.")] = False,
    tflops: Annotated[
        float | None, Option(min=1e-6, max=1e6, metavar="RATE", help="One device's real rate, for --dry-run's hours.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pretrain, export and score each arm of a study. Running the same command again resumes."""
    if on_slurm and jobs:
        raise UserError("With --slurm, the queue decides how many runs go at once. Leave out --jobs.")
    if tflops and not dry_run:
        raise UserError("--tflops only serves the estimate. Add --dry-run, or leave it out.")
    from megabpdec.study.spec import load_study

    spec, name = load_study(study, overrides or []), Path(study).stem
    if dry_run:
        from megabpdec.study.plan import cost_lines, cost_of

        cost = cost_of(spec, tflops)
        print_result(cost, as_json, cost_lines(cost))
        return

    from megabpdec.cli import main
    from megabpdec.report.page import write_report
    from megabpdec.study import job
    from megabpdec.study.job import require_no_failure
    from megabpdec.study.results import result_lines

    folder = (output or Path("runs", name)).expanduser()
    results, failures, queued = job.ablate(spec, name, folder, data or [], jobs, on_slurm, main)
    page = write_report([folder], folder / "report.html")["output"]
    jobs_by_run = {run: f"jobs {', '.join(numbers)}" for run, numbers in queued.items()}
    lines = fact_lines(jobs_by_run) if queued else result_lines(results)
    print_result(asdict(results) | {"jobs": queued, "report": page}, as_json, lines)
    left = results.runs - results.finished
    log.info("The report is %s.%s", page, f" {left} run(s) are unfinished: run the same command to go on." * bool(left))
    require_no_failure(failures)


@commands.command(hidden=True)
def score(study: Path, run: str) -> None:
    """Export and score one pretrained run of a study. `ablate` runs this."""
    from megabpdec.study.scoring import score_run

    score_run(study, run)


@commands.command(epilog=examples("megabpdec report runs/bert runs/bpdec --output report.html"))
def report(
    folders: Annotated[list[Path], Argument(metavar="RUN", help="Runs, studies, or outputs of `finetune`.")],
    output: Annotated[Path, Option(metavar="FILE", help="It replaces an earlier report, and nothing else.")],
    as_json: JsonFlag = False,
) -> None:
    """Write one offline HTML page of curves, settings and scores. The runs may still be training."""
    from megabpdec.report.page import write_report

    print_result(write_report(folders, output), as_json)
