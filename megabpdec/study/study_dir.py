"""A study's output folder: its stored plan (study.json), and each run's progress and scores. Quick to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megabpdec.config.fields import Section
from megabpdec.config.migration import IMPLIED_IN_VERSION_1
from megabpdec.errors import UserError
from megabpdec.scoring.stored import SCORES_FORMAT, UNTRAINED_TASKS, TaskPlan, kind_of, score_file_name
from megabpdec.study.spec import Budget, ProbeSettings
from megabpdec.training.run_dir import last_metrics, state_of
from megabpdec.utils.files import VersionedJson

PLAN_FILE = "study.json"
PROBE = "probe"  # stands beside the tasks' names wherever scores are listed


def _from_version_1(plan: dict[str, Any]) -> dict[str, Any]:
    if plan.get("probe"):
        plan["probe"]["data"]["split_by"] = IMPLIED_IN_VERSION_1["data.split_by"]
    return plan


def _from_version_2(plan: dict[str, Any]) -> dict[str, Any]:
    return plan | {"models": []}


PLAN_FORMAT = VersionedJson("study", 3, (_from_version_1, _from_version_2))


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


class FixedModel(Section):
    """A model that is scored as it is, with no pretraining."""

    label: str
    name: str  # of its folder. It ends in a checksum, so that a model which has changed is scored anew
    source: str | None  # a Hugging Face name or folder. None for a run or a checkpoint, whose export the study keeps


class ProbePlan(Section):
    data: dict[str, Any]  # a config's `data` section
    settings: ProbeSettings


class StudyPlan(Section):
    name: str
    seeds: list[int]
    variants: list[ArmVariant]  # the baseline's come first
    models: list[FixedModel] = []  # noqa: RUF012  # without variants, the first is the baseline
    tasks: dict[str, TaskPlan]
    probe: ProbePlan | None
    # For each task and the probe, a hash of its settings and data. Scores stored under another hash are ignored.
    recipes: dict[str, str]

    def runs(self, folder: Path) -> list["StudyRun"]:
        """Ordered by seed, so that a study that is cut short still has every arm."""
        variants: list[ArmVariant | FixedModel] = [*self.variants, *self.models]
        return [StudyRun(folder, self, variant, seed) for seed in self.seeds for variant in variants]


@dataclass(frozen=True)
class StudyRun:
    """A variant or a fixed model, with a seed."""

    study_dir: Path
    plan: StudyPlan
    variant: ArmVariant | FixedModel
    seed: int

    @property
    def name(self) -> str:
        return f"{self.variant.name}/seed-{self.seed}"

    @property
    def folder(self) -> Path:
        return self.study_dir / self.name

    @property
    def encoder_dir(self) -> Path:
        """The export. All the seeds of a fixed model share one."""
        return (self.folder.parent if isinstance(self.variant, FixedModel) else self.folder) / "encoder"

    @property
    def model(self) -> str:
        """What is scored."""
        return (self.variant.source if isinstance(self.variant, FixedModel) else None) or str(self.encoder_dir)

    @property
    def is_trained(self) -> bool:
        return isinstance(self.variant, FixedModel) or state_of(self.folder) == "finished"

    @property
    def tokens(self) -> int:
        """The number of tokens that the finished run trained on."""
        return int(last_metrics(self.folder)["tokens"])

    @property
    def unscored(self) -> list[str]:
        """The tasks, and the probe, that this run has yet to score."""
        names = list(self.plan.recipes)
        if isinstance(self.variant, FixedModel):
            names = [task for task in self.plan.tasks if not self._is_shared(task) or self.seed == self.plan.seeds[0]]
        return [name for name in names if not self.score_file(name).is_file()]

    def score_file(self, name: str) -> Path:
        folder = self.folder.parent if self._is_shared(name) else self.folder
        return folder / "scores" / score_file_name(name, self.plan.recipes[name])

    def scores(self, name: str) -> dict[str, Any]:
        return SCORES_FORMAT.read(self.score_file(name)) if self.score_file(name).is_file() else {}

    def _is_shared(self, task: str) -> bool:
        """Whether the score is the same for every seed."""
        return isinstance(self.variant, FixedModel) and kind_of(task) in UNTRAINED_TASKS


def is_study(folder: Path) -> bool:
    return (folder / PLAN_FILE).is_file()


def read_plan(folder: Path) -> StudyPlan:
    try:
        return StudyPlan.model_validate(PLAN_FORMAT.read(folder / PLAN_FILE))
    except ValidationError:
        raise UserError(f"{folder / PLAN_FILE} is damaged. Run the study's command again, which rewrites it.") from None
