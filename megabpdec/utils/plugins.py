"""Plug-ins: custom code that a setting names as `module:name`.

Only import what the user's own config names. A checkpoint's config must never be able to run code.
"""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError


def import_named(name: str, setting: str) -> Any:
    """The function or class `module:name`. Errors mention `setting`, where the user gave that name."""
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` adds it, but an installed command doesn't
        sys.path.append(str(Path.cwd()))
    with blamed_on(name):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            advice = "Put it in the working folder or on PYTHONPATH."
            raise UserError(f"{setting}={name} needs the module {module_name}. {advice}") from None
    if not callable(found := getattr(module, attribute, None)):
        raise UserError(f"{setting}={name}: {module.__file__} has no function or class named {attribute}.")
    return found


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn an exception from the plug-in `name` into a `UserError` that gives the line in the user's file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        file_stem = name.partition(":")[0].rpartition(".")[2]
        user_frames = [frame for frame in frames if Path(frame.filename).stem == file_stem]
        where = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        raise UserError(f"{name} raised {type(error).__name__}{where}: {error}") from None
