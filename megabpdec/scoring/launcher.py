"""Training's side of scoring: it checks the tasks before the first step, and starts a scorer after each save.

A scorer ends when nothing is left to score. So one that was killed needs no supervisor: the next save starts another.
"""

import hashlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from megabpdec.config.loading import as_override, known_setting
from megabpdec.config.schema import ScoreConfig
from megabpdec.config.validation import explain
from megabpdec.errors import UserError, error_context, one_line
from megabpdec.model.families import NO_EXPORT
from megabpdec.model.init import parameter_count
from megabpdec.scoring.scorer import unscored_steps, warn_of_replaced_scores, with_tasks
from megabpdec.scoring.stored import RunScores, ScoringPlan
from megabpdec.scoring.tasks import check_run, settings_of, with_plain_names
from megabpdec.slurm.job_script import SCORING_OPTIONS, SlurmRequest, scoring_script
from megabpdec.slurm.submit import queued_jobs, scoring_memory_gib, submit
from megabpdec.training.checkpointing import Scorer
from megabpdec.training.run import Run
from megabpdec.training.run_dir import SCORES
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

LOG_FILE = "score.log"
NICENESS = 10
SECONDS_TO_SUBMIT = 60


def plan_scoring(run: Run) -> ScoringPlan:
    """A resumed run keeps its stored plan unless the tasks have changed, so missing files can't stop it."""
    config, folder = run.config, Path(run.config.run.dir)
    before = RunScores.read(folder)
    plan, asked = before.plan, config.score.model_dump(mode="json", include={"tasks", "data"})
    if plan.planned_from != asked:
        if run.architecture.export_as == NO_EXPORT:
            raise UserError("score.tasks are scored on an export of the model, so it can't have model.export_as=none.")
        tasks = {task: [as_override(*each) for each in own.items()] for task, own in config.score.tasks.items()}
        with error_context("score.tasks"):
            folders = [Path(name).expanduser() for name in config.score.data]
            listed_before = with_plain_names(dict.fromkeys(plan.planned_from.get("tasks", ()), ()))
            added = {task: each for task, each in plan.tasks.items() if task not in listed_before}  # by `score`
            plan = ScoringPlan(tasks=added, recipes={task: plan.recipes[task] for task in added}, planned_from=asked)
            check_run(config, run.architecture, with_plain_names(tasks))
            plan = with_tasks(plan, with_plain_names(tasks), folders, [run.tokenizer.backend])
            for task, each in plan.tasks.items():
                if (settings_of(task, each.overrides).data.seq_len or 0) > run.architecture.max_positions:
                    most = run.architecture.max_positions
                    raise UserError(f"The model reads at most {most} tokens. Lower data.seq_len of the task {task}.")
        warn_of_replaced_scores(before, plan)
    steps = run.milestones if config.score.at == "milestones" else None
    return plan.model_copy(update={"steps": steps, "track": list(config.run.track)})


def _slurm_request(settings: ScoreConfig, folder: Path) -> SlurmRequest:
    given = {
        known_setting(name, SCORING_OPTIONS, " in score.slurm"): value for name, value in (settings.slurm or {}).items()
    }
    try:
        return SlurmRequest.model_validate(given | {"name": f"score-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"})
    except ValidationError as error:
        raise UserError(f"In score.slurm: {explain(error)}") from None


class ScorerLauncher(Scorer):
    """Making one checks everything, and writes nothing."""

    def __init__(self, run: Run) -> None:
        self._settings, self._folder = run.config.score, Path(run.config.run.dir)
        self._plan, self._log = plan_scoring(run), self._folder / SCORES / LOG_FILE
        self._process: subprocess.Popen[bytes] | None = None
        self._submitting: threading.Thread | None = None
        if self._settings.slurm is not None:
            self._request, memory = _slurm_request(self._settings, self._folder), parameter_count(run.architecture)
            arguments = ["score", str(self._folder)]
            self._script = scoring_script(arguments, self._request, self._folder / SCORES, scoring_memory_gib(memory))

    def begin(self) -> None:
        RunScores(self._folder, self._plan).write_plan()
        log.info("%-10s  %s, into %s", "scoring", ", ".join(self._plan.tasks), self._folder / SCORES)

    def still_needs(self, steps: list[int]) -> list[int]:
        with _never_fatal():
            scores = RunScores.read(self._folder)
            waiting = [step for step in steps if scores.unscored(step)]
            if lost := waiting[self._settings.backlog :]:
                log.warning(
                    f"The scorer has fallen behind, so step {list_some(lost)} may be pruned without its scores. See "
                    f"{self._log.parent}. Score less, give the scorer more, or raise score.backlog."
                )
            return waiting[: self._settings.backlog]
        return []

    def saved(self) -> None:
        with _never_fatal():
            if self._settings.start and unscored_steps(RunScores.read(self._folder)):
                self._start(even_if_running=False)

    def end(self) -> None:
        with _never_fatal():
            if not unscored_steps(RunScores.read(self._folder)):
                return
            if self._settings.start:  # a scorer that is running may have taken its last look already
                self._start(even_if_running=True)
                log.info(
                    "Scoring goes on by itself. `megabpdec score %s` waits for it and shows the scores.", self._folder
                )
            if self._submitting:
                self._submitting.join(SECONDS_TO_SUBMIT)

    def _start(self, even_if_running: bool) -> None:
        if self._settings.slurm is not None:
            if not (self._submitting and self._submitting.is_alive()):  # SLURM may take minutes to answer
                self._submitting = threading.Thread(target=self._submit, name="sbatch", daemon=True)
                self._submitting.start()
            return
        code = self._process.poll() if self._process else 0
        if code:
            log.warning("The last scorer ended with code %d, and another takes over. See %s.", code, self._log)
        if code is not None or even_if_running:
            self._process = self._spawn()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        gpu, threads = self._settings.gpu, str(self._settings.threads)
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "" if gpu is None else str(gpu)}
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), threads)
        command = [sys.executable, "-m", "megabpdec", "score", str(self._folder)]
        with self._log.open("ab") as output:  # in a process group of its own, it outlives the launcher
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        with suppress(OSError):  # training gets the cores first, and the scorer is killed first if memory runs out
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, NICENESS)
        return process

    def _submit(self) -> None:
        """A run's scoring jobs go one at a time. If two are queued, the second will see the new checkpoint."""
        with _never_fatal():
            if len(queued_jobs().get(str(self._request.name), [])) < 2:
                log.info("Submitted job %s to score the checkpoints.", submit(self._script, ["--dependency=singleton"]))


@contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever is wrong with scoring, training must go on
        log.warning("Scoring is held up (%s). Training goes on, and the next save tries again.", one_line(error))
