"""Running a study as SLURM jobs: for each run, the job of `megabpdec slurm`, then a smaller one that scores it."""

import getpass
import hashlib
import re
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

from megabpdec.cluster import script
from megabpdec.cluster.rehearsal import rehearse
from megabpdec.cluster.request import Request
from megabpdec.errors import UserError
from megabpdec.files import atomic
from megabpdec.study.folder import Checked
from megabpdec.study.record import StudyRun
from megabpdec.study.spec import SlurmSettings, about


class Scripts(NamedTuple):
    train: str | None  # None once the run is trained
    score: str


def submit_study(study: Checked, settings: SlurmSettings) -> dict[str, list[str]]:
    """The jobs of each unfinished run. One that has jobs in the queue gets no more."""
    if not (runs := study.unfinished):
        return {}
    queue = _queue()
    jobs = {run.name: queue.get(_job_name(run), []) for run in runs}
    written = [(run, _scripts(study, run, settings)) for run in runs if not jobs[run.name]]  # all, before any is queued
    for run, scripts in written:
        for name, text in scripts._asdict().items():
            if text:
                with atomic(run.folder / f"{name}.sbatch") as draft:
                    draft.write_text(text, encoding="utf-8")
                # Not afterok: a chain's spare jobs are cancelled. Scoring refuses a run that isn't finished.
                after = [f"--dependency=afterany:{job}" for job in jobs[run.name]]
                jobs[run.name].append(script.submit(text, after))
    return jobs


def _scripts(study: Checked, run: StudyRun, settings: SlurmSettings) -> Scripts:
    asked = settings.model_dump(include=set(Request.__dataclass_fields__))
    request = Request(name=_job_name(run), **asked)
    program = script.program_words(settings.wrapper, settings.python or sys.executable)
    steps = script.Steps(settings.setup, program, settings.max_restarts, settings.node_disk)
    with about(f"the job for {run.name}"):
        train = None
        if not run.is_trained:
            config = rehearse(study.config(run), request.nodes, request.ranks_per_node)
            train = script.write_script(config, request.options(run.folder), steps)
        one_gpu = request.gpus_per_node and re.sub(r"\d+$", "1", request.gpus_per_node)
        alone = replace(request, nodes=1, gpus_per_node=one_gpu, tasks_per_node=None, chain=None)
        # It has nothing to save when it is warned, and a warning would end it early.
        options = [option for option in alone.options(run.folder) if not option.startswith("--signal=")]
        return Scripts(train, script.write_command_script(["score", str(run.study), "--", run.name], options, steps))


def _job_name(run: StudyRun) -> str:
    return f"{run.variant.arm}-{run.seed}-{hashlib.sha256(bytes(run.folder)).hexdigest()[:8]}"


def _queue() -> dict[str, list[str]]:
    """This user's jobs, by name."""
    command = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F %j"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise UserError("There is no squeue here. Run this on a login node, or leave out --slurm.") from None
    if done.returncode:
        raise UserError(f"SLURM's queue can't be read: {' '.join(done.stderr.split())}")
    jobs: dict[str, list[str]] = {}
    for line in sorted(set(done.stdout.splitlines())):
        number, _, name = line.strip().partition(" ")
        jobs.setdefault(name, []).append(number)
    return jobs
