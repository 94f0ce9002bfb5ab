"""Reads a study's spec: a YAML file or a shipped study's name, with the command line's overrides on top."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from megabpdec.config import Config, load_config, loading, preset_names
from megabpdec.config.fields import Listed, NonNegativeInt, PositiveInt, Section, require
from megabpdec.config.names import flatten_settings
from megabpdec.config.schema import Paths
from megabpdec.config.validation import explain
from megabpdec.errors import UserError, error_context
from megabpdec.finetune.settings import FINETUNE_SETTINGS, inherited, is_frozen
from megabpdec.slurm.job_script import SlurmRequest

SHIPPED_STUDIES = loading.PRESETS / "studies"
SHIPPED_ARMS = SHIPPED_STUDIES / "arms"
SET_PER_RUN = {"run.dir": "--output", "run.seed": "seeds"}  # the study sets these, from what is named on the right
YAML_FORM = "`key: value` lines: see docs/ablations.md"

Budget = Literal["tokens", "flops"]  # what is held equal when arms are compared


def _as_overrides(settings: Any) -> list[str]:
    """Turns a YAML mapping of settings into `name=value` overrides."""
    require(isinstance(settings, dict | None), f"write settings as `key: value`, and not as {str(settings)[:60]!r}")
    try:
        flat = flatten_settings(settings or {}, "one block")
    except UserError as error:  # as a ValueError, it gets the study's name
        raise ValueError(str(error).rstrip(".")) from None
    return [loading.as_override(name, value) for name, value in flat.items()]


Overrides = Annotated[list[str], BeforeValidator(_as_overrides)]


class ProbeSettings(Section):
    rows: NonNegativeInt = 2048  # the number of samples that the head is fitted on; 0 turns the probe off
    valid_rows: PositiveInt = 512  # the number of samples that it is scored on
    epochs: PositiveInt = 4
    lr: PositiveFloat = 3e-3


class StudySpec(Section):
    base: str = ""  # a preset or a config file
    settings: Overrides = Field(default=[])  # for every arm
    arms: dict[str, Overrides] = Field(default={})  # the first is the baseline. `compare` has none
    models: Paths = Field(default=[])  # scored as they are
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 32)]], Listed, Field(min_length=1)] = Field([1, 2, 3])
    equal: Annotated[list[Budget], Listed, Field(min_length=1)] = Field(default=["tokens", "flops"])
    tasks: dict[str, Overrides] = Field(default={})  # each task's own settings
    finetune: Overrides = Field(default=[])  # for every task that fine-tunes
    probe: ProbeSettings = ProbeSettings()
    slurm: SlurmRequest = SlurmRequest()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, listed in (("seeds", self.seeds), ("equal", self.equal)):
            require(len(set(listed)) == len(listed), f"{name} lists a value twice")
        advice = "list tasks, or raise probe.rows from 0" if self.arms else "list tasks, as in tasks=sst2,similarity"
        require(bool(self.tasks or self.probe.rows), f"nothing would be scored: {advice}")
        require(len(set(map(str.lower, self.arms))) == len(self.arms), "two arms' names differ only in case")
        sets_seeds = any("run.seed" in setting_names(overrides) for overrides in (self.finetune, *self.tasks.values()))
        require(not (self.models and sets_seeds), "with run.seed, every seed would repeat one fine-tuning. Use seeds")
        for setting in setting_names(self.settings) & SET_PER_RUN.keys():
            raise ValueError(f"a study sets {setting} for each run. Use {SET_PER_RUN[setting]} instead")
        for arm, overrides in self.arms.items():
            is_plain = bool(re.fullmatch(r"\w[\w.+-]{0,59}", arm))
            require(is_plain, f"the arm {arm[:80]!r} names a folder, so use up to 60 letters, digits and ._+-")
            for setting in setting_names(overrides) & {"train.steps", *SET_PER_RUN}:
                raise ValueError(f"the arm {arm} sets {setting}, which the study decides for all arms. Remove it")
        return self

    def config(self, arm: str | None = None) -> Config:
        """An arm's pretraining config, or without `arm` the base config."""
        with error_context(f"the arm {arm}" if arm else "the study's base and settings"):
            config = load_config(self.base, [*self.settings, *(self.arms[arm] if arm else [])])
            if config.phases or config.train.budget.unit != "steps" or config.train.initial_batch:
                raise UserError(
                    "A study works out each arm's steps from train.steps and one batch size. Set train.steps, and "
                    "leave out `phases` and train.initial_batch."
                )
            return config


COMPARE_SETTINGS = ["seeds", "tasks", *(f"slurm.{name}" for name in SlurmRequest.model_fields if name != "name")]
# The study's own settings, which the command line takes beside those of pretraining and of `finetune.`.
STUDY_SETTINGS = [
    *("base", "arms", "models", "equal", *COMPARE_SETTINGS),
    *(f"probe.{name}" for name in ProbeSettings.model_fields),
]


def setting_names(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0] for override in overrides}


def load_study(name: str, overrides: Sequence[str] = ()) -> StudySpec:
    path = loading.find_yaml(name, SHIPPED_STUDIES, Path(), "shipped study")
    spec = _with_overrides(_read_study(path), overrides, [*loading.DEFAULTS, *STUDY_SETTINGS], f"the study {name}")
    for field in ("base", "arms"):
        if not getattr(spec, field):
            raise UserError(f"{path} has no `{field}`. A study needs a base config and arms: see docs/ablations.md.")
    return spec


def load_comparison(models: Sequence[str], overrides: Sequence[str]) -> StudySpec:
    """What `compare` runs is a study with no arms."""
    if len(models) < 2:
        raise UserError("Give two models or more. The others are compared with the first.")
    content = {"models": list(models), "tasks": {}, "probe": {"rows": 0}, "slurm": {}}
    spec = _with_overrides(content, overrides, COMPARE_SETTINGS, "the comparison")
    if len(spec.seeds) < 2:
        raise UserError("One seed can't show how much a score varies. Give two or more, as in seeds=1,2,3.")
    return spec


def load_tasks(overrides: Sequence[str]) -> StudySpec:
    """For `score`, whose command line lists tasks as that of `compare` does."""
    return _with_overrides({"tasks": {}, "probe": {"rows": 0}}, overrides, ["tasks"], "the command")


def _with_overrides(content: dict[str, Any], overrides: Sequence[str], known: Collection[str], what: str) -> StudySpec:
    """An override such as `sst2.train.epochs=1` is for that task, and one that starts with `finetune.` for all."""
    appended: dict[str, list[str]] = {"settings": [], "finetune": []}
    by_task: dict[str, list[str]] = {}
    for override in sorted(overrides, key=lambda override: not override.startswith("tasks=")):
        first, _, rest = override.partition(".")
        if first == "finetune":
            appended["finetune"].append(rest)
            continue
        if first in content["tasks"]:
            by_task.setdefault(first, []).append(rest)
            continue
        if override.startswith("run.seed=") and "seeds" in known:
            raise UserError(f"Write seeds={override.partition('=')[2]} instead of {override}.")
        if override.partition("=")[0] in set(FINETUNE_SETTINGS) - set(known):
            raise UserError(f"Write finetune.{override} for all the tasks that fine-tune, or TASK.{override} for one.")
        setting, value = loading.parse_override(override, known)
        section, _, field = setting.partition(".")
        if setting in loading.DEFAULTS:
            appended["settings"].append(override)
        elif field:
            content[section][field] = value
        elif setting == "arms":
            content["arms"] = _resolve_arms(value, Path())
        elif setting == "tasks":
            content["tasks"] = _resolve_tasks(value, content["tasks"])
        else:
            content[setting] = value

    def merged(earlier: list[str], later: list[str]) -> dict[str, str]:
        return dict(override.partition("=")[::2] for override in earlier + later)

    try:
        from_file = StudySpec.model_validate({name: value for name, value in content.items() if value is not None})
        shared = appended["finetune"]
        content["settings"] = merged(from_file.settings, appended["settings"])
        content["finetune"] = merged(inherited(from_file.finetune, shared), shared)
        for task, own in from_file.tasks.items():
            extra = by_task.get(task, [])
            if is_frozen([*from_file.finetune, *own]) != is_frozen([*from_file.finetune, *shared, *own, *extra]):
                own = [each for each in own if not each.startswith("optimizer.lr=")]  # as in `inherited`
            content["tasks"][task] = merged(own, extra)
        return StudySpec.model_validate({name: value for name, value in content.items() if value is not None})
    except ValidationError as error:
        raise UserError(f"In {what}: {explain(error)}") from None


def _read_study(path: Path) -> dict[str, Any]:
    """The file's content, with its names checked and its references to other files resolved."""
    content = {}
    for name, value in loading.read_yaml(path, YAML_FORM).items():
        loading.known_setting(str(name), StudySpec.model_fields, f" in {path}")
        if value is not None:
            content[name] = value
    base = content.get("base")
    if isinstance(base, str) and base not in preset_names():
        content["base"] = str(path.parent / Path(base).expanduser())
    content["arms"] = _resolve_arms(content.get("arms"), path.parent)
    if content.get("models"):
        local = {name: path.parent / Path(name).expanduser() for name in _as_names(content["models"], "models")}
        content["models"] = [str(found) if found.exists() else name for name, found in local.items()]
    content["tasks"] = _resolve_tasks(content.get("tasks"), {})
    for section in ("probe", "slurm"):
        if not isinstance(content.setdefault(section, {}), dict):
            raise UserError(f"In {path}, `{section}` should hold `key: value` lines.")
        for name in content[section]:
            loading.known_setting(f"{section}.{name}", STUDY_SETTINGS, f" in {path}")
    return content


def _resolve_arms(given: Any, beside: Path) -> Any:
    """`given` is the arms themselves, or names of sets of arms (shipped ones or files), which are joined."""
    if not isinstance(given, str | list):
        return given
    arms: dict[str, Any] = {}
    for name in _as_names(given, "arms"):
        path = loading.find_yaml(name, SHIPPED_ARMS, beside, "shipped set of arms")
        for arm, settings in loading.read_yaml(path, YAML_FORM).items():
            if arms.setdefault(arm, settings) != settings:
                raise UserError(f"The arm {arm} has other settings in {name} than in an earlier set. Rename one.")
    return arms


def _resolve_tasks(given: Any, earlier: dict[str, Any]) -> Any:
    """`given` is the tasks with their settings, or only their names. Then they keep their `earlier` settings."""
    if isinstance(given, dict):
        return given
    return {name: earlier.get(name) for name in _as_names(given or [], "tasks")}


def _as_names(given: str | list[Any], field: str) -> list[str]:
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"`{field}` takes names, or `name:` lines with settings beneath them. Remove the dashes.")
    return names
