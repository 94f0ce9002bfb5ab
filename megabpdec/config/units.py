"""Lengths of training in the user's units: steps, tokens or epochs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from pydantic import PlainSerializer, PlainValidator, TypeAdapter
from pydantic_core import PydanticCustomError

Unit = Literal["steps", "tokens", "epochs"]

MAX_TOKENS = 10**17
MAX_EPOCHS = 10**6
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
NUMBER = r"(?P<number>\d[\d_]{0,25}(\.\d{0,20})?(e\+?\d{1,2})?|\.\d{1,20})\s*(?P<multiple>[kmbgt]?)"
UNITS = r"(?P<tokens>tok(ens?)?)|(?P<epochs>ep(ochs?)?)|(?P<steps>steps?)"


@dataclass(frozen=True)
class Amount:
    value: float
    unit: Unit

    def __str__(self) -> str:
        """A form that reads back exactly, such as `50B tokens`."""
        if self.unit == "tokens":
            for suffix in "TBM":
                multiple = MULTIPLES[suffix.lower()]
                if self.value >= multiple and self.value % (multiple // 1000) == 0:
                    return f"{Decimal(self.value) / multiple:f}{suffix} tokens"
        return f"{Decimal(str(self.value)):f} {self.unit}"


def as_count(value: Any) -> Any:
    """Reads `1e5`, `2.5e3`, `100k` and `1.7T` exactly."""
    found = re.fullmatch(NUMBER, value.strip().lower()) if isinstance(value, str) else None
    return format(_number(found), "f") if found else value


def _number(found: re.Match[str]) -> Decimal:
    return Decimal(found["number"].replace("_", "")) * MULTIPLES[found["multiple"]]


def _as_amount(value: Any, as_plain_number: Callable[[Any], Any]) -> Any:
    """A number with a unit becomes an `Amount`, or an int if that is steps. A bare `3B` can only mean tokens."""
    if isinstance(value, Amount):
        return value
    found = re.fullmatch(rf"{NUMBER}\s*({UNITS})?", value.strip().lower()) if isinstance(value, str) else None
    if not found or not any(found[name] for name in ("multiple", "tokens", "epochs", "steps")):
        return as_plain_number(value)
    number = _number(found)
    if found["epochs"]:
        _require(number <= MAX_EPOCHS, f"It must be at most {MAX_EPOCHS:,} epochs")
        return Amount(float(number), "epochs") if number else as_plain_number(0)
    _require(number == int(number), "It must be a whole number of steps or tokens")
    if found["steps"]:
        return as_plain_number(int(number))
    _require(
        bool(found["tokens"]) or found["multiple"] != "k", "Say which unit you mean, as in `5k steps` or `5k tokens`"
    )
    _require(number <= MAX_TOKENS, f"It must be at most {MAX_TOKENS:.0e} tokens")
    return Amount(int(number), "tokens") if number else as_plain_number(0)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise PydanticCustomError("amount", message)


def amount_or(plain_number: Any) -> PlainValidator:
    """For a field that takes an `Amount`, or else a value of the type `plain_number`."""
    return PlainValidator(partial(_as_amount, as_plain_number=TypeAdapter(plain_number).validate_python))


AmountAsText = PlainSerializer(lambda value: str(value) if isinstance(value, Amount) else value)
