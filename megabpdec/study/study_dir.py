"""A study's output folder: its stored plan (study.json), and each run's progress and scores. Quick to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megabpdec.config.migration import IMPLIED_IN_VERSION_1
from megabpdec.config.schema import Section
from megabpdec.errors import UserError
from megabpdec.study.spec import Budget, ProbeSettings
from megabpdec.training.run_dir import last_metrics, state_of
from megabpdec.utils.files import VersionedJson

PLAN_FILE = "study.json"
PROBE = "probe"  # stands beside the tasks' names wherever scores are listed


def _from_version_1(plan: dict[str, Any]) -> dict[str, Any]:
    if plan.get("probe"):
        plan["probe"]["data"]["split_by"] = IMPLIED_IN_VERSION_1["data.split_by"]
    return plan


PLAN_FORMAT = VersionedJson("study", 2, (_from_version_1,))
SCORES_FORMAT = VersionedJson("scores", 1)


class ArmVariant(Section):
    """An arm with a number of training steps. An arm has two variants if its two budgets need different numbers."""

    arm: str
    steps: int
    most_tokens: int  # the tokens that a run sees if no sample has padding
    flops_per_token: float
    budgets: list[Budget]  # the comparisons that this variant takes part in

    @property
    def name(self) -> str:
        return f"{self.arm}-{self.steps}-steps"


class TaskPlan(Section):
    data: str
    overrides: list[str]


class ProbePlan(Section):
    data: dict[str, Any]  # a config's `data` section
    settings: ProbeSettings


class StudyPlan(Section):
    name: str
    seeds: list[int]
    variants: list[ArmVariant]  # the baseline's come first
    tasks: dict[str, TaskPlan]
    probe: ProbePlan | None
    # For each task and the probe, a hash of its settings and data. Scores stored under another hash are ignored.
    recipes: dict[str, str]

    def runs(self, folder: Path) -> list["StudyRun"]:
        """Ordered by seed, so that a study that is cut short still has every arm."""
        return [StudyRun(folder, self, variant, seed) for seed in self.seeds for variant in self.variants]


@dataclass(frozen=True)
class StudyRun:
    """One pretraining run of a study: a variant with a seed."""

    study_dir: Path
    plan: StudyPlan
    variant: ArmVariant
    seed: int

    @property
    def name(self) -> str:
        return f"{self.variant.name}/seed-{self.seed}"

    @property
    def folder(self) -> Path:
        return self.study_dir / self.name

    @property
    def encoder_dir(self) -> Path:
        return self.folder / "encoder"

    @property
    def is_trained(self) -> bool:
        return state_of(self.folder) == "finished"

    @property
    def tokens(self) -> int:
        """The number of tokens that the finished run trained on."""
        return int(last_metrics(self.folder)["tokens"])

    @property
    def unscored(self) -> list[str]:
        """The tasks, and the probe, for which this run has no score yet."""
        return [name for name in self.plan.recipes if not self.score_file(name).is_file()]

    def score_file(self, name: str) -> Path:
        return self.folder / "scores" / f"{name}-{self.plan.recipes[name]}.json"

    def scores(self, name: str) -> dict[str, Any]:
        return SCORES_FORMAT.read(self.score_file(name)) if self.score_file(name).is_file() else {}


def is_study(folder: Path) -> bool:
    return (folder / PLAN_FILE).is_file()


def read_plan(folder: Path) -> StudyPlan:
    try:
        return StudyPlan.model_validate(PLAN_FORMAT.read(folder / PLAN_FILE))
    except ValidationError:
        raise UserError(f"{folder / PLAN_FILE} is damaged. Run the study's command again, which rewrites it.") from None
