"""Settings as `key=value` words, and what differs between two sets of them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from megabpdec.config.loading import validated
from megabpdec.config.schema import Config, DecoderConfig, ObjectiveConfig


def as_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def as_overrides(config: Config) -> list[str]:
    """Those that make this config of an empty one, but for `run.dir`. A default counts if the user gave it."""
    kinds = {
        "objective": ObjectiveConfig(kind=config.objective.kind),
        "decoder": DecoderConfig(kind=config.decoder.kind),
    }
    usual = Config().flat()
    defaults = Config().model_copy(update=kinds).flat()  # some follow the kind
    defaults |= {key: usual[key] for key in ("objective.kind", "decoder.kind")}
    given = config.given
    return [
        as_override(key, value)
        for key, value in config.flat().items()
        if (value != defaults[key] or key in given) and key != "run.dir"
    ]


def with_stored(config: Config, stored: Mapping[str, Any], keys: Collection[str]) -> Config:
    """With the stored values of these keys. Equal ones are taken too, since a 1.0 of version 1 was one step."""
    now = config.flat()
    taken = {key: stored[key] for key in now.keys() & stored.keys() if key in keys or _same(stored[key], now[key])}
    return validated(Config, now | taken).with_given(config.given)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return bool(old == new) and list(old) == list(new)
    return bool(old == new) and (type(old), type(new), old) != (float, int, 1)  # the whole run, and now one step


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Words for each key that both have and that differs. Order counts, since a mixture deals its rows by it."""
    return {
        key: f"{key} (was {old[key]}, now {now})" for key, now in new.items() if key in old and not _same(old[key], now)
    }
