"""Running a study on this machine, several runs at a time. Each stage is a command in a process of its own."""

import logging
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.config.overrides import as_overrides
from megabpdec.cores import fair_share, physical_cores
from megabpdec.errors import UserError
from megabpdec.parallel.layout import check_layout
from megabpdec.study.folder import Checked
from megabpdec.study.record import StudyRun
from megabpdec.study.spec import about
from megabpdec.training.stopping import Requests, listen

log = logging.getLogger(__name__)

LOG = "ablate.log"
# Imported once for all stages. Not beside a GPU: they wake CUDA, which a forked process then can't use.
SLOW_IMPORTS = [
    "megabpdec.training.loop",
    "megabpdec.study.scoring",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
]

Seat = dict[str, str]  # the variables that give a stage its share of the machine
Program = Callable[[], None]  # runs the command in sys.argv


class Stage(NamedTuple):
    run: StudyRun
    is_training: bool
    seat: Seat
    process: BaseProcess
    log_start: int


def take_seats(jobs: int | None, runs: int) -> list[Seat]:
    """By default one for each GPU, or one on a CPU."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = chosen.split(",")[: len(gpus)]
    count, cores = max(1, min(jobs or len(gpus), runs)), physical_cores()
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(fair_share(cores, [cores] * count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}) for index in range(count)]


def check_alone(study: Checked) -> None:
    for name, arm in study.arms.items():
        with about(f"the arm {name}, which without --slurm trains in one process"):
            check_layout(arm.config.parallel, arm.architecture, 1)


def run_here(study: Checked, jobs: int | None, program: Program) -> list[str]:
    """Returns why each run that failed did. The others go on without it."""
    waiting = deque(study.unfinished)
    seats, failures = take_seats(jobs, len(waiting)), []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([] if "CUDA_VISIBLE_DEVICES" in seats[0] else SLOW_IMPORTS)
    running: list[Stage] = []

    def start(run: StudyRun, seat: Seat) -> Stage:
        arguments = ["score", str(run.study), "--", run.name]
        if is_training := not run.is_trained:
            arguments = ["train", os.devnull, *as_overrides(study.config(run)), f"run.dir={run.folder}"]
        run.folder.mkdir(parents=True, exist_ok=True)
        (run.folder / LOG).touch()
        process = context.Process(target=_run_command, args=(program, arguments, seat, run.folder / LOG))
        stage = Stage(run, is_training, seat, process, (run.folder / LOG).stat().st_size)
        process.start()
        log.info("%s: %s. %d more to start.", run.name, "pretraining" if is_training else "scoring", len(waiting))
        return stage

    with listen() as requests:
        try:
            while (waiting or running) and not _is_told_to_stop(requests):
                if waiting and seats:
                    running.append(start(waiting.popleft(), seats.pop(0)))
                    continue
                ended = wait([stage.process.sentinel for stage in running], timeout=0.5)
                for stage in [stage for stage in running if stage.process.sentinel in ended]:
                    stage.process.join()
                    running.remove(stage)
                    seats.append(stage.seat)
                    if stage.process.exitcode and not _is_told_to_stop(requests):
                        failures.append(_cause(stage))
                        log.warning("%s", failures[-1])
                    elif stage.is_training and stage.run.is_trained:
                        waiting.appendleft(stage.run)
        finally:
            for stage in running:
                stage.process.terminate()  # pretraining saves first
            for stage in running:
                stage.process.join()
    return failures


def require_no_failure(failures: list[str]) -> None:
    if failures:
        raise UserError(f"{len(failures)} run(s) failed, and the same command tries them again. First, {failures[0]}")


def _is_told_to_stop(requests: Requests) -> bool:
    return requests.noticed()["signal"]


def _run_command(program: Program, arguments: list[str], seat: Seat, log_file: Path) -> None:
    os.environ.update(seat)
    torch.set_num_threads(int(seat["OMP_NUM_THREADS"].partition(",")[0]))
    with log_file.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["megabpdec", *arguments]
    program()


def _cause(stage: Stage) -> str:
    path = stage.run.folder / LOG
    lines = path.read_bytes()[stage.log_start :].decode(errors="replace").splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    cause = errors[-1] if errors else f"Its exit code is {stage.process.exitcode}."
    return f"{stage.run.name} failed: {cause} Its log is {path}."
