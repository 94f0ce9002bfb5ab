"""The commands that compare runs: `ablate` and `report`."""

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
    study: Annotated[str, Argument(metavar="STUDY", help="A YAML file, or a built-in study: small, gpu or cluster.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Pretraining or study settings, such as arms=depth.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A task's folder, or its parent folder. May be repeated.")
    ] = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="The study's folder. Default: runs/STUDY.")] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Concurrent runs. Default: one per GPU, or 1.")
    ] = None,
    on_slurm: Annotated[bool, Option("--slurm", help="Submit to SLURM, using the slurm.* settings.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the study's cost, and run nothing.")] = False,
    tflops: Annotated[
        float | None, Option(min=1e-6, max=1e6, metavar="RATE", help="TFLOP/s per device, for --dry-run's estimate.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an ablation study: pretrain and score several configs. Running the same command again resumes."""
    if on_slurm and jobs:
        raise UserError("With --slurm, the queue decides how many runs go at once. Leave out --jobs.")
    if tflops and not dry_run:
        raise UserError("--tflops is only for the estimate of --dry-run. Add --dry-run, or leave out --tflops.")
    from megabpdec.study.spec import load_study

    spec, name = load_study(study, overrides or []), Path(study).stem
    if dry_run:
        from megabpdec.study.plan import cost_lines, estimate_cost

        cost = estimate_cost(spec, tflops)
        print_result(cost, as_json, cost_lines(cost))
        return

    from megabpdec.cli import main
    from megabpdec.report.page import write_report
    from megabpdec.study import job
    from megabpdec.study.results import result_lines

    folder = (output or Path("runs", name)).expanduser()
    results, failures, queued = job.ablate(spec, name, folder, data or [], jobs, on_slurm, main)
    page = write_report([folder], folder / "report.html")["output"]
    jobs_by_run = {run: f"jobs {', '.join(ids)}" for run, ids in queued.items()}
    lines = fact_lines(jobs_by_run) if queued else result_lines(results)
    print_result(asdict(results) | {"jobs": queued, "report": page}, as_json, lines)
    log.info("The report is %s.", page)
    if results.finished < results.runs:
        log.info("%d run(s) are unfinished. Run the same command to continue.", results.runs - results.finished)
    if failures:
        raise UserError(f"{len(failures)} run(s) failed, and the same command tries them again. First, {failures[0]}")


@commands.command(hidden=True)
def score(study: Path, run: str) -> None:
    """Export and score one pretrained run of a study. `ablate` runs this."""
    from megabpdec.study.scoring import score_run

    score_run(study, run)


@commands.command(epilog=examples("megabpdec report runs/bert runs/bpdec --output report.html"))
def report(
    folders: Annotated[list[Path], Argument(metavar="RUN", help="Folders of runs, studies or fine-tuned models.")],
    output: Annotated[Path, Option(metavar="FILE", help="The HTML file. Only an earlier report is overwritten.")],
    as_json: JsonFlag = False,
) -> None:
    """Write one offline HTML page of curves, settings and scores. The runs may still be training."""
    from megabpdec.report.page import write_report

    print_result(write_report(folders, output), as_json)
