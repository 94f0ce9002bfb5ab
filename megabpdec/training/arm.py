"""`arm.json`, in which a study records the settings of the runs in the folders beside it."""

from pathlib import Path
from typing import Any

from megabpdec.config.upgrade import from_version_1
from megabpdec.stored import Format

ARM = "arm.json"
ARM_FORMAT = Format("arm", 2, (lambda old: {"settings": from_version_1(old["settings"])},))


def arm_settings(folder: Path) -> dict[str, Any]:
    """Empty unless this is an arm's folder."""
    return dict(ARM_FORMAT.read(folder / ARM)["settings"]) if (folder / ARM).is_file() else {}
