"""The `megabpdec` command. Commands import their jobs when they run, so that --help answers at once."""

import os
import re
import sys
from typing import Annotated

import typer

from megabpdec import __version__
from megabpdec.cli import bench, convert, data, finetune, study, train
from megabpdec.cli.common import print_error
from megabpdec.errors import UserError
from megabpdec.utils.launcher import mpi_task, srun_task
from megabpdec.utils.logging import log_to_screen

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
for module in (data, train, convert, finetune, study, bench):
    app.add_typer(module.commands)


@app.callback(invoke_without_command=True)
def start(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Pretrain BERT-like encoders with BPDec. Each command's --help has an example."""
    if version or not context.invoked_subcommand:
        print(f"megabpdec {__version__}" if version else context.get_help())
        raise typer.Exit()
    log_to_screen()


def main() -> None:
    # The deepspeed launcher puts --local_rank first; the environment says the same.
    arguments = [argument for argument in sys.argv[1:] if not re.fullmatch(r"--local[_-]rank=\d+", argument)]
    try:
        sys.exit(app(arguments, prog_name="megabpdec", standalone_mode=False))
    except typer.TyperException as error:
        if _another_rank_reports_errors():
            sys.exit(0)  # on a failure here, the launcher might kill that rank before it has printed
        command = getattr(getattr(error, "ctx", None), "command_path", "megabpdec")
        message = " ".join(error.format_message().split())
        print_error(f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{command} --help`.")
        sys.exit(error.exit_code)
    except (UserError, OSError) as error:
        print_error(error)
        sys.exit(1)


def _another_rank_reports_errors() -> bool:
    if "LOCAL_RANK" in os.environ:  # torchrun is given its command on each machine
        return os.environ["LOCAL_RANK"] != "0"
    task = srun_task() or mpi_task()
    return task is not None and task.rank > 0
