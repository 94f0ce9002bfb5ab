"""Running a study on this machine, several runs at a time. Each stage is a command in a process of its own.

Running a study as SLURM jobs: for each run, the job of `megabpdec slurm`, then a smaller one that scores it.

What each arm's exported encoder costs to serve in stock `transformers`, beside the baseline's.

The `ablate` job: check the study, do or queue what is left of it, and tabulate.
"""

import hashlib
import logging
import multiprocessing
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.bench.timing import Side, Work, compare
from megabpdec.config.loading import as_overrides
from megabpdec.convert.verify import load_in_transformers
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.errors import UserError
from megabpdec.slurm import job_script as script
from megabpdec.slurm.job_script import Request
from megabpdec.slurm.submit import queued_jobs, rehearse, scoring_gib, submit, training_gib
from megabpdec.study.plan import Checked, check_study, claimed
from megabpdec.study.record import StudyRun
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
from megabpdec.study.spec import Study, about
from megabpdec.training.signals import StopSignals, listen
from megabpdec.utils.files import atomic
from megabpdec.utils.resources import fair_share, physical_cores

log = logging.getLogger(__name__)


LOG = "ablate.log"
# Imported once for all stages. Not beside a GPU: they wake CUDA, which a forked process then can't use.
SLOW_IMPORTS = [
    "megabpdec.training.trainer",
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
            check_parallel_dims(arm.config.parallel, arm.architecture, 1)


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


def _is_told_to_stop(requests: StopSignals) -> bool:
    return requests.poll()["signal"]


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


ROWS = 8
TURNS = 15


def measure_serving(encoders: Mapping[str, Path], length: int) -> dict[str, Any]:
    """The first is the baseline. It is timed twice, and its ratio to itself shows the machine's noise."""
    device, sides = DistContext().device, list(encoders.items())
    sides.append((f"{sides[0][0]}, again", sides[0][1]))
    models = {name: _load(folder).to(device) for name, folder in sides}
    timings = compare(
        [Side(name, partial(_forward_pass, model, length)) for name, model in models.items()], TURNS, device
    )
    rows = []
    for (name, model), timing in zip(models.items(), timings, strict=True):
        if "cause" in timing:
            raise UserError(f"The encoder of {name} can't be timed: {timing['cause']}")
        sizes = {
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "milliseconds": 1000 * ROWS * length / timing["tokens_per_s"],
        }
        rows.append({"arm": name, **sizes, **{key: timing.get(key, 1.0) for key in ("ratio", "lowest", "highest")}})
    on = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU thread(s)"
    return {"device": on, "rows": ROWS, "length": length, "turns": TURNS, "arms": rows}


def _load(folder: Path) -> Any:
    """Without the MLM head, and with the attention that `transformers` would choose."""
    model = load_in_transformers(folder).base_model
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    return model


def _forward_pass(model: Any, length: int) -> Work:
    ids = torch.randint(model.config.vocab_size, (ROWS, length), generator=torch.Generator().manual_seed(0))
    ids = ids.to(model.device)

    @torch.inference_mode()
    def work() -> float:
        model(input_ids=ids)
        return ids.numel()

    return work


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
