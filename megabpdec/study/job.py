"""The `ablate` job: check the study, do or queue what is left of it, and tabulate."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from megabpdec.files import atomic
from megabpdec.study.folder import Checked, check_study, claimed
from megabpdec.study.local import Program, check_alone, run_here
from megabpdec.study.results import (
    RESULTS_FORMAT,
    SERVING,
    SERVING_FORMAT,
    Results,
    result_lines,
    served_runs,
    serving_of,
    tabulate,
)
from megabpdec.study.serving import measure_serving
from megabpdec.study.slurm import submit_study
from megabpdec.study.spec import Study

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    results: Results
    failures: list[str]
    queued: dict[str, list[str]]  # SLURM's job numbers, by run


def ablate(
    spec: Study, name: str, folder: Path, data: Sequence[Path], jobs: int | None, on_slurm: bool, program: Program
) -> Outcome:
    study = check_study(spec, name, folder, data)
    if not on_slurm and not all(run.is_trained for run in study.unfinished):
        check_alone(study)
    with claimed(study):
        queued = submit_study(study, spec.slurm) if on_slurm else {}
        failures = [] if on_slurm else run_here(study, jobs, program)
        if not study.unfinished and not serving_of(study.folder):  # last, when nothing of ours disturbs the clock
            _time_the_encoders(study)
        results = tabulate(study.folder)
        RESULTS_FORMAT.write(study.folder / "results.json", asdict(results))
        with atomic(study.folder / "results.md") as draft:
            draft.write_text("\n".join(result_lines(results)) + "\n", encoding="utf-8")
    return Outcome(results, failures, queued)


def _time_the_encoders(study: Checked) -> None:
    log.info("Timing the exported encoders.")
    runs, length = served_runs(study.folder), min(arm.config.data.seq_len for arm in study.arms.values())
    facts = measure_serving({arm: run.encoder for arm, run in runs.items()}, length)
    SERVING_FORMAT.write(study.folder / SERVING, facts | {"runs": [run.name for run in runs.values()]})
