"""Stored settings of an earlier release, in today's terms. A run keeps what it began with, whatever defaults change."""

from collections.abc import Mapping
from typing import Any

# What a run did before there was a key for it.
BEFORE_THE_KEY = {"data.split_by": "end", "objective.handover": 0}


def from_version_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key."""
    return {key: value for key, value in BEFORE_THE_KEY.items() if key not in settings} | _with_steps(dict(settings))


def sections_from_version_1(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    upgraded: dict[str, dict[str, Any]] = {}
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    for dotted, value in from_version_1(flat).items():
        name, key = dotted.split(".")
        upgraded.setdefault(name, {})[key] = value
    return upgraded


def _with_steps(value: Any, key: str = "") -> Any:
    """Version 1 stored a number of steps as a float, so its 1.0 is one step and not the whole run."""
    if isinstance(value, dict):
        return {name: _with_steps(inner, name) for name, inner in value.items()}
    counts_steps = key.rpartition(".")[2] in ("warmup", "cooldown", "rate_steps")
    return int(value) if counts_steps and isinstance(value, float) and value >= 1 else value
