"""The files in a run's folder that other commands read, such as status.json. Nothing here is slow to import."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.config.loading import RESOLVED, from_version_1
from megabpdec.utils.files import VersionedJson

CONFIG = RESOLVED
LOG = "train.log"
METRICS = "metrics.jsonl"
STATUS = "status.json"
FIRST_VALIDATION = "validation.step0.json"
STATUS_FORMAT = VersionedJson("status", 1)
ARM = "arm.json"  # a study's record of the settings of the runs beside it
ARM_FORMAT = VersionedJson("arm", 2, (lambda old: {"settings": from_version_1(old["settings"])},))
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


def last_metrics(folder: Path) -> dict[str, Any]:
    """The last line of metrics.jsonl, for a run whose job has ended."""
    with (folder / METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - MAX_LINE_BYTES))
        return json.loads(file.readlines()[-1])


def arm_settings(folder: Path) -> dict[str, Any]:
    """The settings in a study's arm.json, or none if `folder` has no such file."""
    return dict(ARM_FORMAT.read(folder / ARM)["settings"]) if (folder / ARM).is_file() else {}
