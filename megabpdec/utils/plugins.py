"""Code that a user names as `module:name`. Only a config that the user gave may lead here, never a checkpoint's."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError


def import_named(name: str, key: str) -> Any:
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` has it, and an installed command doesn't
        sys.path.append(str(Path.cwd()))
    with blamed_on(name):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"{key}={name} needs the module {module_name}. Put it in the working folder or on PYTHONPATH."
            ) from None
    if not callable(found := getattr(module, attribute, None)):
        raise UserError(f"{key}={name}: {module.__file__} has no function or class named {attribute}.")
    return found


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename).stem == name.partition(":")[0].rpartition(".")[2]]
        where = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise UserError(f"{name} raised {type(error).__name__}{where}: {error}") from None
