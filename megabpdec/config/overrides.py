"""Settings as `key=value` words, and what differs between two sets of them."""

import json
from collections.abc import Mapping
from typing import Any

from megabpdec.config.schema import Config, DecoderConfig, ObjectiveConfig


def as_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def as_overrides(config: Config) -> list[str]:
    """Those that make this config of an empty one, but for `run.dir`."""
    kinds = {
        "objective": ObjectiveConfig(kind=config.objective.kind),
        "decoder": DecoderConfig(kind=config.decoder.kind),
    }
    usual = Config().flat()
    defaults = Config().model_copy(update=kinds).flat()  # some follow the kind
    defaults |= {key: usual[key] for key in ("objective.kind", "decoder.kind")}
    return [
        as_override(key, value) for key, value in config.flat().items() if value != defaults[key] and key != "run.dir"
    ]


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Words for each key that both have and that differs. Order counts, since a mixture deals its rows by it."""
    return {
        key: f"{key} (was {old[key]}, now {now})"
        for key, now in new.items()
        if key in old and (old[key] != now or (isinstance(now, dict) and list(old[key]) != list(now)))
    }
