"""The files in a run's folder that other commands read, such as status.json. Nothing here is slow to import."""

import json
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.config.loading import RESOLVED
from megabpdec.config.migration import arm_from_version_1, arm_from_version_2, arm_from_version_3, arm_from_version_4
from megabpdec.errors import UserError
from megabpdec.utils.files import VersionedJson

CONFIG = RESOLVED
LOG = "train.log"
METRICS = "metrics.jsonl"
SCORES = "scores"
STATUS = "status.json"
TILES_FILE = "tiles.json"
FIRST_VALIDATION = "validation.step0.json"
STATUS_FORMAT = VersionedJson("status", 1)
PHASES, PHASES_FORMAT = "phases.json", VersionedJson("phases", 1)
ARM = "arm.json"  # a study's record of the settings of the runs beside it
ARM_FORMAT = VersionedJson("arm", 5, (arm_from_version_1, arm_from_version_2, arm_from_version_3, arm_from_version_4))
MAX_LINE_BYTES = 1 << 16


class Status(NamedTuple):
    """`state` is running, stopped or finished. A job that fails or is killed leaves it at running."""

    state: str
    step: int  # of the newest checkpoint
    reason: str | None = None


def write_status(folder: Path, status: Status) -> None:
    STATUS_FORMAT.write(folder / STATUS, status._asdict())


def state_of(folder: Path) -> str:
    return str(STATUS_FORMAT.read(folder / STATUS).get("state")) if (folder / STATUS).is_file() else "not started"


def write_phases(folder: Path, steps_by_name: dict[str, range]) -> None:
    """The config needn't count steps, so this says what its budgets came to."""
    phases = [
        {"name": name, "first_step": steps.start, "last_step": steps[-1]} for name, steps in steps_by_name.items()
    ]
    PHASES_FORMAT.write(folder / PHASES, {"phases": phases})


def read_phases(folder: Path) -> dict[str, range]:
    """Empty for a run that an earlier release trained."""
    try:
        phases = PHASES_FORMAT.read(folder / PHASES)["phases"] if (folder / PHASES).is_file() else []
        return {str(phase["name"]): range(phase["first_step"], phase["last_step"] + 1) for phase in phases}
    except (KeyError, TypeError):
        raise UserError(f"{folder / PHASES} is damaged. Remove it. The run writes it again when it resumes.") from None


def last_metrics(folder: Path) -> dict[str, Any]:
    """The last line of metrics.jsonl, for a run whose job has ended."""
    with (folder / METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - MAX_LINE_BYTES))
        return json.loads(file.readlines()[-1])


def scores_of_step(folder: Path, step: int) -> Path:
    return folder / SCORES / f"step-{step:08}"


def scored_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in (folder / SCORES).glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def set_aside_scores_after(folder: Path, step: int) -> None:
    """Those steps will be taken again, and may give other weights."""
    for path in (scores_of_step(folder, later) for later in scored_steps(folder) if later > step):
        path.rename(path.with_suffix(f".superseded-{uuid.uuid4().hex[:8]}"))


class ArmRecord(NamedTuple):
    """The content of a study's arm.json."""

    settings: dict[str, Any]
    family: dict[str, Any]  # the family's properties when the arm started. Empty with `model.init_from`


def read_arm(folder: Path) -> ArmRecord:
    """An empty record if `folder` has no arm.json."""
    stored = ARM_FORMAT.read(folder / ARM) if (folder / ARM).is_file() else {}
    return ArmRecord(stored.get("settings", {}), stored.get("family", {}))
