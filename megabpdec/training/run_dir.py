"""What a run's folder tells a reader outside the job. Nothing here is slow to import.

`arm.json`, in which a study records the settings of the runs in the folders beside it.
"""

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
FORMAT = VersionedJson("status", 1)
LONGEST_LINE = 1 << 16


class Status(NamedTuple):
    """A job that fails leaves the state `running`, as a killed one must."""

    state: str
    step: int  # the last saved one
    reason: str | None = None


def write_status(folder: Path, status: Status) -> None:
    FORMAT.write(folder / STATUS, status._asdict())


def state_of(folder: Path) -> str:
    return str(FORMAT.read(folder / STATUS).get("state")) if (folder / STATUS).is_file() else "not started"


def last_metrics(folder: Path) -> dict[str, Any]:
    """Of a run whose job has ended."""
    with (folder / METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - LONGEST_LINE))
        return json.loads(file.readlines()[-1])


ARM = "arm.json"
ARM_FORMAT = VersionedJson("arm", 2, (lambda old: {"settings": from_version_1(old["settings"])},))


def arm_settings(folder: Path) -> dict[str, Any]:
    """Empty unless this is an arm's folder."""
    return dict(ARM_FORMAT.read(folder / ARM)["settings"]) if (folder / ARM).is_file() else {}
