"""YAML, read so that every value is text until the schema gives it a type.

YAML's own guesses are the usual cause of misread settings: `1e-4` becomes a string, `no` a boolean,
`010` eight and `2026-01-02` a date.

A config is a preset or a file, then what that extends beneath it, then `key=value` overrides on top.

Settings as `key=value` words, and what differs between two sets of them.

Stored settings of an earlier release, in today's terms. A run keeps what it began with, whatever defaults change.
"""

import difflib
import json
import reprlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from megabpdec.config.schema import SHAPE_KEYS, Config, DecoderConfig, ObjectiveConfig, Section
from megabpdec.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 8
NULLS = ("", "~", "null", "Null", "NULL")


class _TextLoader(yaml.BaseLoader):
    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self.depth, self.size = 0, 0  # the size counts an alias as all that it stands for
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())
        is_alias, before = self.check_event(yaml.AliasEvent), self.size
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias:
            self.size += self.sizes.get(node, MAX_BYTES + 1)  # a node that holds itself has no size yet
        else:
            self.size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self.sizes[node] = self.size - before
        if is_alias and self.size > MAX_BYTES:
            key = f" in `{index.value}`" if isinstance(index, yaml.ScalarNode) else ""
            problem = f"its aliases{key} expand to more than {MAX_BYTES:,} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def parse_yaml(content: bytes | str, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise UserError(f"{origin} is larger than {MAX_BYTES:,} bytes, so it isn't a config.")
    try:
        return yaml.load(content, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{origin} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find_yaml(name: str, shipped: Path, beside: Path, kind: str) -> Path:
    """One of ours by its name, or else a file."""
    names = names_in(shipped)
    path = shipped / f"{name}.yaml" if name in names else beside / Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(f"{path} is neither a file nor a {kind}. Those are {', '.join(names)}.")
    return path


def read_yaml(path: Path, expected: str) -> dict[str, Any]:
    with path.open("rb") as file:
        content = parse_yaml(file.read(MAX_BYTES + 1), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold {expected}.")
    return content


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
