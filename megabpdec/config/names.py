"""Settings by dotted names, such as `model.layers` and `phases.long.data.seq_len`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from megabpdec.errors import UserError

PHASE_NAME = r"[\w-]{1,40}"


def flatten_settings(sections: Mapping[str, Any], origin: str = "The config") -> dict[str, Any]:
    """Turns `{"model": {"layers": 4}}` into `{"model.layers": 4}`. Names that are dotted already pass through."""
    flat: dict[str, Any] = {}
    for section, body in sections.items():
        settings = {str(section): body}
        if section == "phases" and body:
            settings = dict(_flatten_phases(body, origin))
        elif isinstance(body, dict) and "." not in str(section):
            settings = {f"{section}.{name}": value for name, value in body.items()}
        for name in settings.keys() & flat.keys():
            raise UserError(f"{origin} gives {name} twice.")
        flat |= settings
    return flat


def _flatten_phases(phases: Any, origin: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(phases, dict) or not all(isinstance(body, dict | None) for body in phases.values()):
        raise UserError(f"{origin}: give each phase a name and its sections, as in phases: {{long: {{data: ...}}}}.")
    for phase, body in phases.items():
        if not re.fullmatch(PHASE_NAME, str(phase)):
            raise UserError(f"{origin}: name a phase with up to 40 letters, digits, _ and -, not {str(phase)[:80]!r}.")
        if not body:
            yield f"phases.{phase}", None
        yield from ((f"phases.{phase}.{name}", value) for name, value in flatten_settings(body or {}, origin).items())


def nest_settings(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, Any] = {}
    for dotted, value in settings.items():
        *path, name = dotted.split(".")
        inner = sections
        for part in path:
            inner = inner.setdefault(part, {})
        inner[name] = value
    return sections


def split_phase(setting: str) -> tuple[str, str]:
    """Splits `phases.long.data.seq_len` into `phases.long.` and `data.seq_len`. Other settings have no such prefix."""
    found = re.fullmatch(rf"(phases\.{PHASE_NAME}\.)(.*)", setting)
    return (found[1], found[2]) if found else ("", setting)
