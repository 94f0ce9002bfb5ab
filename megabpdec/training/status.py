"""status.json, which tells a script outside how the last job on a run ended."""

from pathlib import Path

from megabpdec.files import atomic, write_json

VERSION = 1
STATUS = "status.json"


def write_status(folder: Path, state: str, step: int, reason: str | None = None) -> None:
    """`step` is the last saved one. A job that fails leaves the state `running`, as a killed one must."""
    with atomic(folder / STATUS) as draft:
        write_json(draft, {"version": VERSION, "state": state, "step": step, "reason": reason})
