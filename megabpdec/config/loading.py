"""A config is a preset or a file, then what that extends beneath it, then `key=value` overrides on top."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from megabpdec.config.schema import SHAPE_KEYS, Config
from megabpdec.config.schema.fields import Section
from megabpdec.config.yaml_text import MAX_DEPTH, NULLS, find_yaml, names_in, parse_yaml, read_yaml
from megabpdec.errors import UserError

PRESETS = Path(str(resources.files("megabpdec.presets")))
DEFAULTS = Config().flat()
RESOLVED = "config.resolved.yaml"
SIGNS_OF_A_RUN = ("status.json", "checkpoints")

Settings = dict[str, Any]  # by dotted key
Schema = TypeVar("Schema", bound=Section)


def preset_names() -> list[str]:
    return names_in(PRESETS)


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    from_presets, from_user = _read_layers(name, Path(), depth=0)
    from_command = dict(map(parse_override, overrides))
    from_user |= from_command
    if from_user.get("model.init_from"):  # its shape replaces a preset's; the user's own is checked against it
        for key in SHAPE_KEYS:
            from_presets.pop(f"model.{key}", None)
    settings = from_presets | from_user
    if settings.get("run.dir") is None:
        settings["run.dir"] = _default_folder(Path(name).expanduser())
    # A resumed run keeps more checkpoints than its file says, if an earlier command asked for that.
    return validated(Config, settings).with_given(from_user.keys() - {"checkpoint.keep"} | from_command.keys())


def _default_folder(config: Path) -> str:
    """A run's own record of its settings stands for the folder that it is in now."""
    is_in_a_run = config.name == RESOLVED and any(config.with_name(sign).exists() for sign in SIGNS_OF_A_RUN)
    return str(config.parent) if is_in_a_run else f"runs/{config.stem}"


def validated(schema: type[Schema], settings: Mapping[str, Any]) -> Schema:
    sections: dict[str, Settings] = {}
    for dotted, value in settings.items():
        section, key = dotted.split(".")
        sections.setdefault(section, {})[key] = value
    try:
        return schema.model_validate(sections)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _read_layers(name: str, beside: Path, depth: int) -> tuple[Settings, Settings]:
    """The settings that come from presets, and those from the user's files."""
    if depth > MAX_DEPTH:
        raise UserError(f"{name} is more than {MAX_DEPTH} `extends` deep. Do the files extend each other?")
    is_preset, path = name in preset_names(), find_yaml(name, PRESETS, beside, "preset")
    content = read_yaml(path, "sections such as `data:` and `model:`")
    parent = content.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UserError(f"{path}: `extends` takes one preset or file.")
    from_presets, from_user = _read_layers(parent, path.parent, depth + 1) if parent else ({}, {})
    settings = _flatten(content, path)
    if path.name == RESOLVED:  # earlier releases wrote the run's folder there, and this may be a copy
        settings.pop("run.dir", None)
    (from_presets if is_preset else from_user).update(settings)
    return from_presets, from_user


def _flatten(content: dict[str, Any], path: Path) -> Settings:
    settings: Settings = {}
    for section, body in content.items():
        if body is None and section in Config.model_fields:
            continue
        for key, value in body.items() if isinstance(body, dict) else [("", body)]:
            dotted = known_key(f"{section}.{key}".rstrip("."), DEFAULTS, f" in {path}")
            if dotted in settings:
                raise UserError(f"{path} gives {dotted} twice.")
            settings[dotted] = value
    return settings


def parse_override(text: str, known: Collection[str] = DEFAULTS) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"`{text}` is not an override. Write key=value, such as train.steps=1000.")
    if not value:  # most likely a shell variable that isn't set
        raise UserError(f"`{text}` has no value. To unset a key, write {key}=null.")
    if value.startswith(("[", "{")):
        return known_key(key, known), parse_yaml(value, f"The value of {key}")
    return known_key(key, known), None if value in NULLS else value


def known_key(key: str, known: Collection[str], where: str = "") -> str:
    if key not in known:
        raise UserError(f"Unknown key {key}{where}. Did you mean {_nearest(key.lower(), known)}?")
    return key


def _nearest(key: str, known: Iterable[str]) -> str:
    def likeness(candidate: str) -> tuple[bool, float]:
        same_name = candidate.rpartition(".")[2] == key.rpartition(".")[2]
        return same_name, difflib.SequenceMatcher(None, key[:100], candidate).ratio()

    return max(known, key=likeness)


def explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return f"{problem['msg'].removeprefix('Value error, ')}."
    key = ".".join(map(str, problem["loc"][: 4 if "mixture" in problem["loc"] else 2]))
    return f"{key} can't be {reprlib.repr(problem['input'])}: {problem['msg'][0].lower()}{problem['msg'][1:]}."
