"""The stored form of a list of tasks and of their scores, and a run's folder `scores`. Quick to import."""

import logging
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megabpdec.config.fields import Section
from megabpdec.errors import UserError
from megabpdec.training.run_dir import SCORES, scored_steps, scores_of_step
from megabpdec.utils.files import VersionedJson

log = logging.getLogger(__name__)

SCORES_FORMAT = VersionedJson("scores", 1)
SCORING_FORMAT = VersionedJson("scoring", 1)
UNTRAINED_TASKS = ("similarity", "retrieval", "mlm")  # in a list of tasks. All the others fine-tune the model


class TaskPlan(Section):
    data: str
    overrides: list[str]


def kind_of(task: str) -> str:
    """A list may hold one kind of task on several sets of data, under names such as retrieval/scifact."""
    return task.partition("/")[0]


def is_loss(task: str) -> bool:
    """Whether a lower score is better."""
    return kind_of(task) == "mlm"


def decimals(of_loss: bool) -> int:
    """How many a table shows. The other scores are times 100."""
    return 3 if of_loss else 2


def score_file_name(task: str, recipe: str) -> str:
    """A *recipe* is the hash of all that a task's score depends on, besides the model: its settings and its data."""
    return f"{task.replace('/', '.')}-{recipe}.json"


def describe_score(scores: dict[str, Any]) -> str:
    """Such as "accuracy on 872 examples". Empty for the scores of a release that stored neither."""
    if "metric" not in scores:
        return ""
    if "targets" in scores:
        return f"{scores['metric']} on {scores['targets']:,} masked tokens"
    is_search = "documents" in scores
    among = f"queries, among {scores['documents']:,} documents" if is_search else "examples"
    frozen = ", with the encoder frozen" if "layer_weights" in scores else ""
    return f"{scores['metric']} on {scores['examples']:,} {among}{frozen}"


class ScoringPlan(Section):
    """What is scored at a run's checkpoints."""

    tasks: dict[str, TaskPlan] = {}  # noqa: RUF012 (pydantic copies defaults)
    recipes: dict[str, str] = {}  # noqa: RUF012
    planned_from: dict[str, Any] = {}  # noqa: RUF012  # the run's `score.tasks` and `score.data`
    steps: list[int] | None = None  # None: every checkpoint's
    track: list[str] = []  # noqa: RUF012


@dataclass(frozen=True)
class RunScores:
    run: Path
    plan: ScoringPlan

    @classmethod
    def read(cls, run: Path) -> "RunScores":
        """The plan is empty for a run that has never been scored."""
        path = run / SCORES / "plan.json"
        try:
            return cls(run, ScoringPlan.model_validate(SCORING_FORMAT.read(path) if path.is_file() else {}))
        except ValidationError:
            raise UserError(f"{path} is damaged. Remove it, and give the tasks again.") from None

    def write_plan(self) -> None:
        SCORING_FORMAT.write(self.run / SCORES / "plan.json", self.plan.model_dump(mode="json"))

    def file(self, step: int, task: str) -> Path:
        return scores_of_step(self.run, step) / score_file_name(task, self.plan.recipes[task])

    def unscored(self, step: int) -> list[str]:
        is_wanted = self.plan.steps is None or step in self.plan.steps
        return [task for task in self.plan.tasks if is_wanted and not self.file(step, task).is_file()]

    def by_task(self) -> dict[str, list[dict[str, Any]]]:
        """Each task's scores so far, in the order of their steps."""
        steps = scored_steps(self.run)
        by_task: dict[str, list[dict[str, Any]]] = {task: [] for task in self.plan.tasks}
        for task, step in product(by_task, steps):
            try:
                by_task[task] += [SCORES_FORMAT.read(self.file(step, task))] if self.file(step, task).is_file() else []
            except UserError as error:  # one damaged file mustn't hold up the other scores
                log.warning("%s It is left out. If you remove it, that step is scored again.", error)
        return by_task
