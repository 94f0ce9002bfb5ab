"""What every schema of settings is built from: change rules, field types, and the base classes of sections."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WrapValidator
from pydantic_core import PydanticCustomError

from megabpdec.config.names import flatten_settings
from megabpdec.config.units import MAX_TOKENS, Amount, AmountAsText, amount_or, as_count


@dataclass(frozen=True)
class ChangeRule:
    """When a setting may change. A field states its rule as `Annotated` metadata. One that doesn't may never change."""

    on_resume: Literal["refuse", "warn", "allow"] = "refuse"
    sticky: bool = False  # a resumed run keeps its stored value, unless the user gives the setting again
    in_study: bool = False  # it may change after a study's runs have begun
    between_ranks: bool = False  # the ranks of one job may have different values
    reorders_samples: bool = False  # a later run with another value can't continue the same shuffle of the data
    by_phase: bool = False  # each phase of a run may have its own value


OPERATIONAL = ChangeRule(on_resume="allow", in_study=True)  # says how to run, and not what to compute
STICKY_OPERATIONAL = replace(OPERATIONAL, sticky=True)
LOCAL_PATH = replace(OPERATIONAL, between_ranks=True)  # files may move: their content is compared instead
TUNABLE = ChangeRule(on_resume="warn", sticky=True)
SAMPLE_ORDER = ChangeRule(reorders_samples=True)
BY_PHASE = ChangeRule(by_phase=True)  # may be added to any other rule, or be stated for a whole section
BUDGET = replace(TUNABLE, in_study=True, by_phase=True)

# A size past these is a typing error, and trying it would hang or exhaust the machine.
MAX_COUNT = 1 << 40
MAX_BATCH = 1 << 20
MAX_LENGTH = 1 << 20
MAX_LAYERS = 1024
MAX_WIDTH = 1 << 16
MAX_PHASES = 64


def as_list(value: Any) -> Any:
    """Lets a command line say `949,50,1` or `5` where a list is meant, and `null` for an empty list."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [] if value is None else value


def _as_integer(value: Any) -> Any:
    """Reads `1e5` and `2.5e3` exactly."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,20}(\.\d{0,20})?[eE]\+?\d{1,2}", value):
        return format(Decimal(value), "f")
    return value


def _as_steps_or_share(value: Any, as_number: Callable[[Any], Any]) -> float:
    """An int counts steps, and a float is a share of the run. The type survives in JSON and YAML."""
    number = float(as_number(0 if value is None else value))
    if number > 1 and not number.is_integer():
        raise PydanticCustomError("steps_or_share", "It must be whole steps, or a share of at most 1.0")
    return number if 0 < number <= 1 and not str(value).strip().isdigit() else int(number)


Listed = BeforeValidator(as_list)
Integer = BeforeValidator(_as_integer)
OffIfNull = BeforeValidator(lambda value: 0 if value is None else value)
Dashed = BeforeValidator(lambda value: value.split("-") if isinstance(value, str) else value)
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
PositiveInt = Annotated[int, Field(ge=1, le=MAX_COUNT), Integer]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), Integer, OffIfNull]
SmallCount = Annotated[int, Field(ge=1, le=1000), Integer]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH), Integer]
StepsOrShare = Annotated[
    float, Field(ge=0, le=MAX_COUNT), WrapValidator(_as_steps_or_share), PlainSerializer(lambda value: value)
]
Count = BeforeValidator(as_count)
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS), Count]
Duration = Annotated[float | Amount, amount_or(StepsOrShare), AmountAsText]
Interval = Annotated[int | Amount, amount_or(NonNegativeInt), AmountAsText]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], Dashed]


def require(condition: bool, message: str) -> None:
    """For validators: pydantic collects a ValueError, and `validation.explain` turns it into the user's message."""
    if not condition:
        raise ValueError(message)


def in_steps(steps_or_share: float | Amount, total_steps: int) -> int:
    assert not isinstance(steps_or_share, Amount), "only a run's `Timeline` can turn tokens or epochs into steps"
    return steps_or_share if isinstance(steps_or_share, int) else round(steps_or_share * total_steps)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    by_phase: ClassVar[bool] = False  # for the fields that state no rule

    @classmethod
    def rule(cls, setting: str) -> ChangeRule:
        rules = [rule for rule in cls.model_fields[setting].metadata if isinstance(rule, ChangeRule)]
        return replace(rules[0], by_phase=rules[-1].by_phase) if rules else ChangeRule(by_phase=cls.by_phase)


class Sections(Section):
    """A whole config, whose settings go by dotted names such as `model.layers`."""

    def flat(self) -> dict[str, Any]:
        return flatten_settings(self.model_dump(mode="json"))

    @classmethod
    def change_rules(cls) -> dict[str, ChangeRule]:
        return {f"{name}.{setting}": each.rule(setting) for name, each in cls().sections() for setting, _ in each}

    def sections(self) -> list[tuple[str, Section]]:
        return [(name, section) for name, section in self if isinstance(section, Section)]

    @property
    def given(self) -> set[str]:
        """The settings that the user gave, as opposed to those that have a default or a preset's value."""
        given = {f"{name}.{setting}" for name, section in self.sections() for setting in section.model_fields_set}
        return given | {name for name in self.model_fields_set if name.startswith("phases.")}

    def with_given(self, given: Collection[str]) -> Self:
        sections = {}
        for name, section in self.sections():
            fields_set = {setting for setting, _ in section if f"{name}.{setting}" in given}
            sections[name] = section.model_construct(fields_set, **dict(section))
        return self.model_construct({name for name in given if name.startswith("phases.")}, **dict(self) | sections)
