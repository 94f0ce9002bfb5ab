"""The job of `ablate` and `compare`: runs what is left of a study, here or through SLURM, and writes its results.

A run takes two commands, each in a separate process: `megabpdec train`, then `megabpdec score`.
"""

import hashlib
import logging
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.config import Config
from megabpdec.config.loading import as_overrides, changes
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.errors import UserError, error_context
from megabpdec.finetune.models import open_base_model
from megabpdec.slurm.job_script import SlurmRequest, scoring_script, training_script
from megabpdec.slurm.submit import preflight_job, queued_jobs, scoring_memory_gib, submit, training_memory_gib
from megabpdec.study.plan import PlannedStudy, plan_study, started_settings
from megabpdec.study.results import RESULTS_FORMAT, StudyResults, collect_results, result_lines
from megabpdec.study.spec import StudySpec
from megabpdec.study.study_dir import PLAN_FILE, PLAN_FORMAT, ArmVariant, StudyRun
from megabpdec.training.resume import family_defaults
from megabpdec.training.run import Run
from megabpdec.training.run_dir import ARM, ARM_FORMAT, ArmRecord, read_arm
from megabpdec.training.signals import listen
from megabpdec.utils.files import atomic, take_lock
from megabpdec.utils.resources import fair_share, physical_cores
from megabpdec.utils.subprocess import ChildProcess, terminate_all, wait_for_any

log = logging.getLogger(__name__)

LOG_FILE = "ablate.log"
LOCK_FILE = ".ablate.lock"
# Imported once for all commands, unless there is a GPU: they initialise CUDA, which a forked process then can't use.
PRELOADED_MODULES = [
    "megabpdec.training.trainer",
    "megabpdec.study.scoring",
    "sklearn.metrics",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
]

Main = Callable[[], None]  # the program's entry point, which runs the command in sys.argv
WorkerEnv = dict[str, str]  # the environment variables that give a command its share of the cores and its GPU


class AblationOutcome(NamedTuple):
    results: StudyResults
    failures: list[str]  # a message for each run that failed
    queued: dict[str, list[str]]  # SLURM's job ids, by run


def ablate(
    spec: StudySpec, name: str, folder: Path, data: Sequence[Path], jobs: int | None, on_slurm: bool, main: Main
) -> AblationOutcome:
    with ExitStack() as stack:
        opened = [stack.enter_context(open_base_model(model, DistContext())) for model in spec.models]
        study = plan_study(spec, name, folder, data, opened)
        if not on_slurm and not all(run.is_trained for run in study.unfinished):
            for arm, prepared in study.arms.items():
                with error_context(f"the arm {arm}, which without --slurm trains in one process"):
                    check_parallel_dims(prepared.config.parallel, prepared.architecture, 1)
        stack.enter_context(lock_and_store_plan(study))
        for model, base in zip(study.plan.models, opened, strict=True):
            export = study.folder / model.name / "encoder"
            if not model.source and not export.exists():  # its run may prune the checkpoint before it is scored
                with atomic(export) as temporary:
                    shutil.copytree(base.hf_path, temporary)
        queued = submit_to_slurm(study, spec.slurm) if on_slurm else {}
        failures = [] if on_slurm else run_locally(study, jobs, main)
        results = collect_results(study.folder)
        RESULTS_FORMAT.write(study.folder / "results.json", asdict(results))
        with atomic(study.folder / "results.md") as temporary:
            temporary.write_text("\n".join(result_lines(results)) + "\n", encoding="utf-8")
    return AblationOutcome(results, failures, queued)


@contextmanager
def lock_and_store_plan(study: PlannedStudy) -> Iterator[None]:
    """Refuses a plan that would mix runs with different settings in one folder."""
    study.folder.mkdir(parents=True, exist_ok=True)
    if_busy = f"Another `ablate` or `compare` is running in {study.folder}. `megabpdec report` shows its progress."
    with take_lock(study.folder / LOCK_FILE, if_busy):
        arms = {study.folder / variant.name: study.arms[variant.arm] for variant in study.plan.variants}
        for folder, arm in arms.items():
            stored = started_settings(folder)
            if stored and arm.train_data.matches(stored["data.train"]):  # it may be an older kind of fingerprint
                del stored["data.train"]
            changed = "; ".join(changes(stored, _fixed_settings(arm)).values())
            if changed:
                raise UserError(f"{folder} holds runs with other settings: {changed}. Restore them or change --output.")
        PLAN_FORMAT.write(study.folder / PLAN_FILE, study.plan.model_dump(mode="json"))
        for folder, arm in arms.items():
            family = read_arm(folder).family if started_settings(folder) else family_defaults(arm.config)
            ARM_FORMAT.write(folder / ARM, ArmRecord(_fixed_settings(arm), family)._asdict())
        yield


def _fixed_settings(arm: Run) -> dict[str, Any]:
    """The settings that can't change once a run has started. Data, tokenizer and teacher count by their content."""
    rules = Config.change_rules()
    settings = {name: value for name, value in arm.config.flat().items() if not rules[name].in_study}
    settings["distill.teacher"] = arm.teacher.fingerprint if arm.teacher else None
    return settings | {"data.train": arm.train_data.identity, "data.tokenizer": arm.tokenizer.fingerprint}


def _score_command(run: StudyRun) -> list[str]:
    return ["score", str(run.study_dir), "--", run.name]


# On this machine


class _Command(NamedTuple):
    run: StudyRun
    is_training: bool
    env: WorkerEnv


def run_locally(study: PlannedStudy, jobs: int | None, main: Main) -> list[str]:
    """Runs up to `jobs` commands at once. Returns a message for each run that failed; the others go on without it."""
    waiting = deque(study.unfinished)
    free_workers, failures = worker_environments(jobs, len(waiting)), []
    running: dict[ChildProcess, _Command] = {}
    with listen() as signals:
        try:
            while (waiting or running) and not signals.poll()["signal"]:
                if waiting and free_workers:
                    run = waiting.popleft()
                    command = _Command(run, not run.is_trained, free_workers.pop(0))
                    running[_start_command(study, command, main)] = command
                    activity = "pretraining" if command.is_training else "scoring"
                    log.info("%s: %s. %d more run(s) are waiting.", run.name, activity, len(waiting))
                    continue
                for child in wait_for_any(list(running), timeout=0.5):
                    command = running.pop(child)
                    free_workers.append(command.env)
                    if child.wait() and not signals.poll()["signal"]:
                        failures.append(_describe_failure(command.run, child))
                        log.warning("%s", failures[-1])
                    elif command.is_training and command.run.is_trained:
                        waiting.appendleft(command.run)  # it is scored next
        finally:
            terminate_all(list(running))
    return failures


def worker_environments(jobs: int | None, runs: int) -> list[WorkerEnv]:
    """One for each command that may run at once: by default one for each GPU, or just one on a CPU."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: len(gpus)]
    count, cores = max(1, min(jobs or len(gpus), runs)), physical_cores()
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(fair_share(cores, [cores] * count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}) for index in range(count)]


def _start_command(study: PlannedStudy, command: _Command, main: Main) -> ChildProcess:
    run = command.run
    if command.is_training:
        arguments = ["train", os.devnull, *as_overrides(study.config(run)), f"run.dir={run.folder}"]
    else:
        arguments = _score_command(run)
    run.folder.mkdir(parents=True, exist_ok=True)
    preload = [] if "CUDA_VISIBLE_DEVICES" in command.env else PRELOADED_MODULES
    return ChildProcess(partial(_run_command, main, arguments), command.env, run.folder / LOG_FILE, preload)


def _run_command(main: Main, arguments: list[str]) -> None:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))  # torch was imported before the fork
    sys.argv = ["megabpdec", *arguments]
    main()


def _describe_failure(run: StudyRun, child: ChildProcess) -> str:
    errors = [line.removeprefix("error: ") for line in child.read_log().splitlines() if line.startswith("error: ")]
    cause = errors[-1] if errors else f"Its exit code is {child.wait()}."
    return f"{run.name} failed: {cause} Its log is {run.folder / LOG_FILE}."


# Through SLURM


def submit_to_slurm(study: PlannedStudy, request: SlurmRequest) -> dict[str, list[str]]:
    """Returns the job ids of each unfinished run. A run that already has jobs in the queue gets no more."""
    runs = study.unfinished
    if not runs:
        return {}
    queue = queued_jobs()
    jobs = {run.name: queue.get(_job_name(run), []) for run in runs}
    # Every script is made, and so checked, before any is submitted.
    to_submit = [(run, _job_scripts(study, run, request)) for run in runs if not jobs[run.name]]
    for run, scripts in to_submit:
        run.folder.mkdir(parents=True, exist_ok=True)  # without a folder for its log, a job fails silently
        for command, script in scripts.items():
            # Not afterok, since a chain's spare jobs get cancelled. Scoring itself refuses an unfinished run.
            after = [f"--dependency=afterany:{job}" for job in jobs[run.name]]
            jobs[run.name].append(submit(script, after))
            with atomic(run.folder / f"{command}.sbatch") as temporary:
                temporary.write_text(script, encoding="utf-8")
    return jobs


def _job_scripts(study: PlannedStudy, run: StudyRun, request: SlurmRequest) -> dict[str, str]:
    """The script of each command that is left. Training is the job of `megabpdec slurm`, and scoring takes one GPU."""
    request, scripts = request.model_copy(update={"name": _job_name(run)}), {}
    with error_context(f"the job for {run.name}"):
        if not run.is_trained:
            checked = preflight_job(study.config(run), request)
            scripts["train"] = training_script(checked.config, request, training_memory_gib(checked, request))
        memory_gib = scoring_memory_gib(study.parameters(run))
        scripts["score"] = scoring_script(_score_command(run), request, run.folder, memory_gib)
    return scripts


def _job_name(run: StudyRun) -> str:
    name = run.variant.arm if isinstance(run.variant, ArmVariant) else run.variant.name
    return f"{name}-{run.seed}-{hashlib.sha256(bytes(run.folder)).hexdigest()[:8]}"
