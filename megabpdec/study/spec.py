"""A study as the user wrote it: a file or a shipped study's name, then `key=value` overrides on top."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from megabpdec.config import Config, load_config, preset_names
from megabpdec.config.loading import (
    DEFAULTS,
    PRESETS,
    as_override,
    explain,
    find_yaml,
    known_key,
    parse_override,
    read_yaml,
)
from megabpdec.config.schema import Listed, NonNegativeInt, PositiveInt, Section, require
from megabpdec.errors import UserError
from megabpdec.slurm.job_script import Request

STUDIES = PRESETS / "studies"
ARMS = STUDIES / "arms"
STUDY_SETS = {"run.dir": "--output", "run.seed": "seeds"}

Budget = Literal["tokens", "flops"]


def _as_overrides(settings: Any) -> list[str]:
    """From `model.layers: 4`, or from `model:` with `layers: 4` beneath it."""
    require(isinstance(settings, dict | None), f"write settings as `key: value`, and not as {str(settings)[:60]!r}")
    flat: dict[str, Any] = {}
    for key, value in (settings or {}).items():
        is_section = isinstance(value, dict) and "." not in str(key)
        for dotted, leaf in ({f"{key}.{name}": value[name] for name in value} if is_section else {key: value}).items():
            require(dotted not in flat, f"{dotted} is given twice")
            flat[dotted] = leaf
    return [as_override(key, value) for key, value in flat.items()]


Overrides = Annotated[list[str], BeforeValidator(_as_overrides)]


class ProbeSettings(Section):
    rows: NonNegativeInt = 2048  # 0 turns the probe off
    valid_rows: PositiveInt = 512
    epochs: PositiveInt = 4
    lr: PositiveFloat = 3e-3


class Study(Section):
    base: str
    settings: Overrides = Field(default=[])
    arms: Annotated[dict[str, Overrides], Field(min_length=1)]  # the first is the baseline
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 32)]], Listed, Field(min_length=1)] = Field([1, 2, 3])
    equal: Annotated[list[Budget], Listed, Field(min_length=1)] = Field(default=["tokens", "flops"])
    tasks: dict[str, Overrides] = Field(default={})
    finetune: Overrides = Field(default=[])
    probe: ProbeSettings = ProbeSettings()
    slurm: Request = Request()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, listed in (("seeds", self.seeds), ("equal", self.equal)):
            require(len(set(listed)) == len(listed), f"{name} lists a value twice")
        require(bool(self.tasks or self.probe.rows), "nothing would be scored: list tasks, or raise probe.rows from 0")
        require(len(set(map(str.lower, self.arms))) == len(self.arms), "two arms' names differ only in case")
        for key in _keys(self.settings) & STUDY_SETS.keys():
            raise ValueError(f"a study sets {key} for each run. Use {STUDY_SETS[key]} instead")
        for name, overrides in self.arms.items():
            is_plain = bool(re.fullmatch(r"\w[\w.+-]{0,59}", name))
            require(is_plain, f"the arm {name[:80]!r} names a folder, so use up to 60 letters, digits and ._+-")
            for key in _keys(overrides) & {"train.steps", *STUDY_SETS}:
                raise ValueError(f"the arm {name} sets {key}, which the study decides for all arms. Remove it")
        return self

    def config(self, arm: str | None = None) -> Config:
        """An arm's, or else the base's."""
        with about(f"the arm {arm}" if arm else "the study's base and settings"):
            return load_config(self.base, [*self.settings, *(self.arms[arm] if arm else [])])


OWN_KEYS = [
    *("base", "arms", "seeds", "equal", "tasks"),
    *(f"probe.{key}" for key in ProbeSettings.model_fields),
    *(f"slurm.{key}" for key in Request.model_fields if key != "name"),
]


def _keys(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0] for override in overrides}


@contextmanager
def about(subject: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {subject}: {error}") from None


def load_study(name: str, overrides: Sequence[str] = ()) -> Study:
    path = find_yaml(name, STUDIES, Path(), "shipped study")
    content = {known_key(str(key), Study.model_fields, f" in {path}"): value for key, value in _read(path).items()}
    content = {key: value for key, value in content.items() if value is not None}
    if isinstance(base := content.get("base"), str) and base not in preset_names():
        content["base"] = str(path.parent / Path(base).expanduser())
    content["arms"] = _arms(content.get("arms"), path.parent)
    content["tasks"] = _tasks(content.get("tasks"), {})
    for section in ("probe", "slurm"):
        if not isinstance(content.setdefault(section, {}), dict):
            raise UserError(f"In {path}, `{section}` should hold `key: value` lines.")
        for key in content[section]:
            known_key(f"{section}.{key}", OWN_KEYS, f" in {path}")

    added: dict[str, list[str]] = {"settings": [], "finetune": []}
    for override in overrides:
        if override.startswith("finetune."):
            added["finetune"].append(override.removeprefix("finetune."))
            continue
        key, value = parse_override(override, [*DEFAULTS, *OWN_KEYS])
        section, _, leaf = key.partition(".")
        if key in DEFAULTS:
            added["settings"].append(override)
        elif leaf:
            content[section][leaf] = value
        elif key == "arms":
            content[key] = _arms(value, Path())
        else:
            content[key] = _tasks(value, content[key]) if key == "tasks" else value
    for key in ("base", "arms"):
        if not content.get(key):
            raise UserError(f"{path} has no `{key}`. A study needs a base config and its arms: see docs/ablations.md.")
    try:
        study = Study.model_validate(content)
        # Later overrides win, so the command line's go last. The whole is then checked again.
        longer = {key: getattr(study, key) + extra for key, extra in added.items()}
        return Study.model_validate(content | {key: _as_mapping(texts) for key, texts in longer.items()})
    except ValidationError as error:
        raise UserError(f"In the study {name}: {explain(error)}") from None


def _as_mapping(overrides: Sequence[str]) -> dict[str, str]:
    return {key: value for key, _, value in (override.partition("=") for override in overrides)}


def _arms(given: Any, beside: Path) -> Any:
    """The arms themselves, or the names of sets of them, which are joined."""
    if not isinstance(given, str | list):
        return given
    arms: dict[str, Any] = {}
    for name in _names(given, "arms"):
        for arm, settings in _read(find_yaml(name, ARMS, beside, "shipped set of arms")).items():
            if arms.setdefault(arm, settings) != settings:
                raise UserError(f"The arm {arm} has other settings in {name} than in an earlier set. Rename one.")
    return arms


def _tasks(given: Any, usual: dict[str, Any]) -> Any:
    """Tasks that are only named keep the settings that they had."""
    if isinstance(given, dict):
        return given
    return {name: usual.get(name) for name in _names(given or [], "tasks")}


def _names(given: str | list[Any], key: str) -> list[str]:
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not all(isinstance(name, str) for name in names):
        raise UserError(
            f"`{key}` takes names, or a `name:` line for each with its settings beneath. Remove the dashes."
        )
    return names


def _read(path: Path) -> dict[str, Any]:
    return read_yaml(path, "`key: value` lines: see docs/ablations.md")
