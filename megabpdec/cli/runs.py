"""Commands that start and look into runs."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from megabpdec.cli.options import ConfigName, JsonFlag, Overrides, examples
from megabpdec.cli.output import print_result
from megabpdec.cli.ranks import on_every_rank

commands = Typer()


@commands.command(epilog=examples("megabpdec train tiny data.train=data/wiki data.split=99,1 run.dir=runs/wiki"))
def train(config: ConfigName, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Pretrain an encoder. Running the same command again resumes."""
    from megabpdec.training.stopping import listen

    with listen() as requests:  # before the slow imports, during which a signal can already come
        from megabpdec.config import load_config
        from megabpdec.training.watchdog import watch

        with on_every_rank() as world, redirect_stdout(sys.stderr):  # libraries print
            with world.together():
                settings = load_config(config, overrides or [])
            with watch(settings.run, world) as watchdog:
                from megabpdec.training import loop

                status = loop.train(settings, world, requests, watchdog)
    if as_json and world.is_main:  # people have read it in the log
        print_result(status._asdict(), as_json)


@commands.command(epilog=examples("megabpdec preview tiny data.train=data/wiki train.global_batch=2 --step 1"))
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[int, Option(min=1, max=1 << 40, metavar="N", help="Counted from 1.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Show exactly what a step trains on."""
    from megabpdec.config import load_config
    from megabpdec.training.preview import run_to_preview, sequences_of, show

    run = run_to_preview(load_config(config, overrides or []))
    if as_json:
        print_result(sequences_of(run, step), as_json)
    else:
        show(sequences_of(run, step), run.tokenizer)


@commands.command(epilog=examples("megabpdec inspect data/wiki"))
def inspect(
    target: Annotated[Path, Argument(metavar="PREFIX|CHECKPOINT", help="A dataset, a checkpoint or a run.")],
    as_json: JsonFlag = False,
) -> None:
    """Describe a dataset, or verify and describe a checkpoint."""
    from megabpdec.data.indexed import dataset_file, open_dataset

    if target.is_dir() and not (target.name and dataset_file(target, ".idx").exists()):
        from megabpdec.checkpoint.history import open_checkpoint
        from megabpdec.parallel.world import World

        print_result(open_checkpoint(target, None, World(), with_optimizer=True).describe(), as_json)
        return
    dataset = open_dataset(target)
    tokenizer = dataset.metadata.get("tokenizer", {})
    facts = {
        "dtype": dataset.tokens.dtype.name,
        "documents": dataset.documents,
        "sequences": len(dataset.lengths),
        "tokens": len(dataset.tokens),
        **{f"tokenizer_{name}": value for name, value in tokenizer.items()},
    }
    print_result(facts, as_json)
