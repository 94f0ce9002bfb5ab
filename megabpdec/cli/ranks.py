"""What commands share when a launcher may have started several of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from megabpdec.cli.output import print_error
from megabpdec.logs import log_to_screen

if TYPE_CHECKING:
    from megabpdec.parallel.world import World


@contextmanager
def on_every_rank() -> Iterator["World"]:
    """An error that all ranks have is printed by one."""
    from megabpdec.parallel.world import SharedError, join_world

    with join_world() as world:
        log_to_screen(world.is_main)
        try:
            yield world
            return
        except SharedError as error:
            if world.is_main:
                print_error(error)
            world.barrier()  # launchers kill the other ranks as soon as one exits
    raise typer.Exit(1)
