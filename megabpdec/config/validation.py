"""Checking settings against a schema, with pydantic's errors turned into one message for the user."""

import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from megabpdec.config.fields import Section
from megabpdec.config.names import nest_settings
from megabpdec.errors import UserError

Schema = TypeVar("Schema", bound=Section)


def validated(schema: type[Schema], settings: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate(nest_settings(settings))
    except ValidationError as error:
        raise UserError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """The first of pydantic's errors, as one sentence."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return f"{problem['msg'].removeprefix('Value error, ')}."
    setting = ".".join(map(str, problem["loc"][: 4 if "mixture" in problem["loc"] else 2]))
    return f"{setting} can't be {reprlib.repr(problem['input'])}: {problem['msg'][0].lower()}{problem['msg'][1:]}."
