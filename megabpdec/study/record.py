"""A study's folder: what was planned, and how far each run has come. Nothing here is slow to import."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megabpdec.config.schema.fields import Section
from megabpdec.errors import UserError
from megabpdec.files import atomic, read_json, write_json
from megabpdec.study.spec import Budget, ProbeSettings

VERSION = 1
RECORD = "study.json"
PROBE = "probe"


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
        status = self.folder / "status.json"
        return status.is_file() and read_json(status).get("state") == "finished"

    @property
    def tokens(self) -> int:
        """Those that a finished run really saw."""
        with (self.folder / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - (1 << 16)))
            return int(json.loads(file.readlines()[-1])["tokens"])

    @property
    def unscored(self) -> list[str]:
        return [name for name in self.record.recipes if not self.score_file(name).is_file()]

    def score_file(self, name: str) -> Path:
        return self.folder / "scores" / f"{name}-{self.record.recipes[name]}.json"

    def scores(self, name: str) -> dict[str, Any]:
        return read_stored(self.score_file(name), "scores") if self.score_file(name).is_file() else {}


def stamped(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": f"megabpdec-{kind}", "version": VERSION, **content}


def store(path: Path, kind: str, content: dict[str, Any]) -> None:
    with atomic(path) as draft:
        write_json(draft, stamped(kind, content))


def read_stored(path: Path, kind: str) -> dict[str, Any]:
    content = read_json(path)
    if (content.pop("format", None), content.pop("version", None)) != (f"megabpdec-{kind}", VERSION):
        raise UserError(f"{path} is not a megabpdec-{kind} file of version {VERSION}. Upgrade, or remove the file.")
    return content


def is_study(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_record(folder: Path) -> Record:
    try:
        return Record.model_validate(read_stored(folder / RECORD, "study"))
    except ValidationError:
        raise UserError(f"{folder / RECORD} is damaged. Run the study's command again, which rewrites it.") from None
