"""Commands that compare runs."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.errors import UserError
from megabpdec.logs import log_to_screen

log = logging.getLogger(__name__)

commands = typer.Typer()


@commands.command()
def ablate(
    study: Annotated[str, Argument(metavar="STUDY", help="A YAML file, or a shipped study: small, gpu or cluster.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Settings for every arm, or the study's own, such as arms=depth."),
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
    """Pretrain, export and score each arm of a study with each seed. Running the same command again resumes.

    \b
    Examples:
      megabpdec ablate small data.train=data/wiki data.valid=data/valid --data glue --jobs 2
      megabpdec ablate gpu arms=depth,mix --dry-run --tflops 100
    """
    if on_slurm and jobs:
        raise UserError("With --slurm, the queue decides how many runs go at once. Leave out --jobs.")
    if tflops and not dry_run:
        raise UserError("--tflops only serves the estimate. Add --dry-run, or leave it out.")
    from megabpdec.study.spec import load_study

    log_to_screen()
    spec, name = load_study(study, overrides or []), Path(study).stem
    if dry_run:
        from megabpdec.study.budgets import cost_lines, cost_of

        cost = cost_of(spec, tflops)
        print(json.dumps(cost) if as_json else "\n".join(cost_lines(cost)))
        return

    from megabpdec.cli import main
    from megabpdec.report.page import write_report
    from megabpdec.study import job
    from megabpdec.study.local import require_no_failure
    from megabpdec.study.results import result_lines

    folder = (output or Path("runs", name)).expanduser()
    results, failures, queued = job.ablate(spec, name, folder, data or [], jobs, on_slurm, main)
    page = write_report([folder], folder / "report.html")["output"]
    if as_json:
        print(json.dumps(asdict(results) | {"jobs": queued, "report": page}))
    elif queued:
        print_facts({run: f"jobs {', '.join(numbers)}" for run, numbers in queued.items()})
    else:
        print("\n".join(result_lines(results)))
    left = results.runs - results.finished
    log.info("The report is %s.%s", page, f" {left} run(s) are unfinished: run the same command to go on." * bool(left))
    require_no_failure(failures)


@commands.command(hidden=True)
def score(study: Path, run: str) -> None:
    """Export and score one pretrained run of a study. `ablate` runs this."""
    from megabpdec.study.scoring import score_run

    log_to_screen()
    score_run(study, run)


@commands.command(epilog="Example: megabpdec report runs/bert runs/bpdec --output report.html")
def report(
    folders: Annotated[list[Path], Argument(metavar="RUN...", help="Runs, studies, or outputs of `finetune`.")],
    output: Annotated[Path, Option(metavar="FILE.html", help="It replaces an earlier report, and nothing else.")],
    as_json: JsonFlag = False,
) -> None:
    """Write one page, which needs no network, of curves, settings and scores. The runs may still be training."""
    from megabpdec.report.page import write_report

    print_facts(write_report(folders, output), as_json)
