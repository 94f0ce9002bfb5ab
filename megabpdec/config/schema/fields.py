"""What the sections are made of."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

# A size past these is a typing error, and trying it would hang or exhaust the machine.
MAX_COUNT = 1 << 40
MAX_BATCH = 1 << 20
MAX_LENGTH = 1 << 20
MAX_LAYERS = 1024
MAX_WIDTH = 1 << 16


def _as_list(value: Any) -> Any:
    """Lets a command line say `949,50,1` or `5` where a list is meant, and `null` for an empty one."""
    return value.replace(",", " ").split() if isinstance(value, str) else [] if value is None else value


def _as_integer(value: Any) -> Any:
    """Reads `1e5` and `2.5e3` exactly."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,20}(\.\d{0,20})?[eE]\+?\d{1,2}", value):
        return format(Decimal(value), "f")
    return value


def _as_steps_or_share(value: Any, as_number: ValidatorFunctionWrapHandler) -> float:
    """The type keeps the meaning, in JSON and YAML too: an int counts steps, and a float is a share."""
    number = float(as_number(0 if value is None else value))
    if number > 1 and not number.is_integer():
        raise PydanticCustomError("steps_or_share", "It must be whole steps, or a share of at most 1.0")
    return number if 0 < number <= 1 and not str(value).strip().isdigit() else int(number)


def _as_range(value: Any) -> Any:
    return value.split("-") if isinstance(value, str) else value


Listed = BeforeValidator(_as_list)
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Integer = BeforeValidator(_as_integer)
OffIfNull = BeforeValidator(lambda value: 0 if value is None else value)
PositiveInt = Annotated[int, Field(ge=1, le=MAX_COUNT), Integer]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), Integer, OffIfNull]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH), Integer]
StepsOrShare = Annotated[
    float, Field(ge=0, le=MAX_COUNT), WrapValidator(_as_steps_or_share), PlainSerializer(lambda value: value)
]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_as_range)]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def in_steps(length: float, steps: int) -> int:
    """`length` is a `StepsOrShare`."""
    return length if isinstance(length, int) else round(length * steps)


def is_own(kind: str) -> bool:
    """Whether it names the user's own code."""
    return ":" in kind


def kind_or_own(key: str, *kinds: str) -> AfterValidator:
    def check(kind: str) -> str:
        is_known = kind in kinds or bool(re.fullmatch(r"\w+(\.\w+)*:\w+", kind))
        require(is_known, f"{key} can't be {kind[:100]!r}: choose {', '.join(kinds)}, or your own as module:name")
        return kind

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Sections(Section):
    def flat(self) -> dict[str, Any]:
        sections = self.model_dump(mode="json")
        return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}

    @property
    def given(self) -> set[str]:
        """The keys that were set, as opposed to those that have a default or a preset's value."""
        return {f"{name}.{key}" for name, section in self for key in section.model_fields_set}

    def with_given(self, keys: Collection[str]) -> Self:
        sections = {
            name: section.model_construct({key for key, _ in section if f"{name}.{key}" in keys}, **dict(section))
            for name, section in self
        }
        return self.model_copy(update=sections)
