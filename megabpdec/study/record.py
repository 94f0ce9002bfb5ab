"""A study's folder: what was planned, and how far each run has come. Nothing here is slow to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megabpdec.config.loading import BEFORE_THE_KEY
from megabpdec.config.schema import Section
from megabpdec.errors import UserError
from megabpdec.study.spec import Budget, ProbeSettings
from megabpdec.training.run_dir import last_metrics, state_of
from megabpdec.utils.files import VersionedJson

RECORD = "study.json"
PROBE = "probe"
SCORES_FORMAT = VersionedJson("scores", 1)


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    if probe := old.get("probe"):
        probe["data"]["split_by"] = BEFORE_THE_KEY["data.split_by"]
    return old


STUDY_FORMAT = VersionedJson("study", 2, (_from_version_1,))


class Variant(Section):
    """An arm at one length. It serves every budget that calls for that length."""

    arm: str
    steps: int
    most_tokens: int  # if every row were full
    flops_per_token: float
    budgets: list[Budget]

    @property
    def name(self) -> str:
        return f"{self.arm}-{self.steps}-steps"


class TaskPlan(Section):
    data: str
    overrides: list[str]


class ProbePlan(Section):
    data: dict[str, Any]  # a config's `data` section
    settings: ProbeSettings


class Record(Section):
    name: str
    seeds: list[int]
    variants: list[Variant]  # the baseline's come first
    tasks: dict[str, TaskPlan]
    probe: ProbePlan | None
    # For each task and the probe, a hash of its settings and data. A score counts only under the current one.
    recipes: dict[str, str]

    def runs(self, folder: Path) -> list["StudyRun"]:
        """Seed by seed, so that a study that is cut short still has every arm."""
        return [StudyRun(folder, self, variant, seed) for seed in self.seeds for variant in self.variants]


@dataclass(frozen=True)
class StudyRun:
    study: Path
    record: Record
    variant: Variant
    seed: int

    @property
    def name(self) -> str:
        return f"{self.variant.name}/seed-{self.seed}"

    @property
    def folder(self) -> Path:
        return self.study / self.name

    @property
    def encoder(self) -> Path:
        return self.folder / "encoder"

    @property
    def is_trained(self) -> bool:
        return state_of(self.folder) == "finished"

    @property
    def tokens(self) -> int:
        """Those that a finished run really saw."""
        return int(last_metrics(self.folder)["tokens"])

    @property
    def unscored(self) -> list[str]:
        return [name for name in self.record.recipes if not self.score_file(name).is_file()]

    def score_file(self, name: str) -> Path:
        return self.folder / "scores" / f"{name}-{self.record.recipes[name]}.json"

    def scores(self, name: str) -> dict[str, Any]:
        return SCORES_FORMAT.read(self.score_file(name)) if self.score_file(name).is_file() else {}


def is_study(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_record(folder: Path) -> Record:
    try:
        return Record.model_validate(STUDY_FORMAT.read(folder / RECORD))
    except ValidationError:
        raise UserError(f"{folder / RECORD} is damaged. Run the study's command again, which rewrites it.") from None
