"""Running a study as SLURM jobs: for each run, the job of `megabpdec slurm`, then a smaller one that scores it."""

import hashlib
import re
from typing import NamedTuple

from megabpdec.cluster import script
from megabpdec.cluster.host_memory import scoring_gib, training_gib
from megabpdec.cluster.queue import queued_jobs, submit
from megabpdec.cluster.rehearsal import rehearse
from megabpdec.cluster.request import Request
from megabpdec.files import atomic
from megabpdec.study.folder import Checked
from megabpdec.study.record import StudyRun
from megabpdec.study.spec import about


class Scripts(NamedTuple):
    train: str | None  # None once the run is trained
    score: str


def submit_study(study: Checked, settings: Request) -> dict[str, list[str]]:
    """The jobs of each unfinished run. One that has jobs in the queue gets no more."""
    if not (runs := study.unfinished):
        return {}
    queue = queued_jobs()
    jobs = {run.name: queue.get(_job_name(run), []) for run in runs}
    written = [(run, _scripts(study, run, settings)) for run in runs if not jobs[run.name]]  # all, before any is queued
    for run, scripts in written:
        for name, text in scripts._asdict().items():
            if text:
                # Not afterok: a chain's spare jobs are cancelled. Scoring refuses a run that isn't finished.
                after = [f"--dependency=afterany:{job}" for job in jobs[run.name]]
                jobs[run.name].append(submit(text, after))
                with atomic(run.folder / f"{name}.sbatch") as draft:
                    draft.write_text(text, encoding="utf-8")
    return jobs


def _scripts(study: Checked, run: StudyRun, settings: Request) -> Scripts:
    request = settings.model_copy(update={"name": _job_name(run)})
    with about(f"the job for {run.name}"):
        train = None
        if not run.is_trained:
            checked = rehearse(study.config(run), request)
            train = script.write_script(checked.config, request, training_gib(checked, request))
        one_gpu = request.gpus_per_node and re.sub(r"\d+$", "1", request.gpus_per_node)
        alone = request.model_copy(update={"nodes": 1, "gpus_per_node": one_gpu, "tasks_per_node": None, "chain": None})
        options = alone.options(run.folder, scoring_gib(study.arms[run.variant.arm]))
        # It has nothing to save when it is warned, and a warning would end it early.
        options = [option for option in options if not option.startswith("--signal=")]
        return Scripts(train, script.write_command_script(["score", str(run.study), "--", run.name], options, alone))


def _job_name(run: StudyRun) -> str:
    return f"{run.variant.arm}-{run.seed}-{hashlib.sha256(bytes(run.folder)).hexdigest()[:8]}"
