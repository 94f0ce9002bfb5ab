"""What the sections are made of."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
)


def _as_list(value: Any) -> Any:
    """Lets a command line say `949,50,1` or `5` where a list is meant."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_range(value: Any) -> Any:
    return value.split("-") if isinstance(value, str) else value


Listed = BeforeValidator(_as_list)
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_as_range)]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_steps_or_share(value: float, key: str) -> None:
    require(value < 1 or value == int(value), f"{key}={value} must be whole steps, or a share below 1")


def in_steps(length: float, steps: int) -> int:
    return round(length * steps) if length < 1 else int(length)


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
