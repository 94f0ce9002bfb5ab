"""The `megabpdec` command. Commands import their jobs when they run, so that --help answers at once."""

import re
import sys

import typer

from megabpdec.cli import bench, convert, finetune, plan, runs, slurm, study, text
from megabpdec.cli.output import print_error
from megabpdec.errors import UserError

app = typer.Typer(
    help="Pretrain BERT-like encoders with BPDec.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (text, runs, convert, finetune, study, plan, slurm, bench):
    app.add_typer(module.commands)


def main() -> None:
    # The deepspeed launcher puts --local_rank first; the environment says the same.
    arguments = [argument for argument in sys.argv[1:] if not re.fullmatch(r"--local[_-]rank=\d+", argument)]
    try:
        app(arguments, prog_name="megabpdec")
    except (UserError, OSError) as error:
        print_error(error)
        sys.exit(1)
