"""A job's output folders, which one job at a time may claim, and which never replace anything."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant
from megabpdec.locks import take_lock
from megabpdec.parallel.world import World


class Outputs(NamedTuple):
    model: Path
    predictions: Path


def predictions_beside(output: Path) -> Path:
    """Outside the model's folder, so that uploading it publishes nothing of the user's data."""
    output = output if output.name not in ("", "..") else output.resolve()
    return output.with_name(f"{output.name}.predictions")


@contextmanager
def claim(world: World, *folders: Path | None, may_exist: bool = False) -> Iterator[None]:
    """A folder that is taken or can't be written is refused now, rather than after hours of training."""
    with ExitStack() as held:
        with world.together():
            for folder in filter(None, folders if world.is_main else ()):
                held.enter_context(_locked(folder))
                if not may_exist:
                    require_vacant(folder)
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    final = folder.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    path = final.parent / f".{final.name}.lock"
    with take_lock(path, f"Another job is writing {folder}. Choose another --output."):
        try:
            for left in final.parent.glob(f".{glob.escape(final.name)}.{'[0-9a-f]' * 8}.partial"):
                shutil.rmtree(left)  # a killed job's draft
            yield
        finally:
            path.unlink(missing_ok=True)  # two jobs may then lock different files, but only one gets the lease


@contextmanager
def drafted(output: Path, world: World) -> Iterator[Path | None]:
    """The main rank gets a folder to fill, and the others wait for it."""
    with world.together():
        if not world.is_main:
            yield None
            return
        final = output.resolve()
        is_taken = final.exists() and (not final.is_dir() or any(final.iterdir()))
        spare = final.with_name(f"{final.name}.{uuid.uuid4().hex[:8]}")
        with atomic(spare if is_taken else final) as draft:
            yield draft
        if is_taken:
            raise UserError(
                f"Something else has written to {output} since this job began, so its result is in {spare}."
            )
