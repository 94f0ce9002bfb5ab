"""Commands that start and look into runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.cli.ranks import on_every_rank
from megabpdec.logs import log_to_screen

commands = typer.Typer()

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as tiny or bpdec-base.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the config's.")
]


@commands.command(epilog="Example: megabpdec train tiny data.train=data/wiki data.split=99,1 run.dir=runs/wiki")
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Pretrain an encoder. Running the same command again resumes."""
    from megabpdec.training.stopping import listen

    with listen() as requests:  # before the slow imports, during which a signal can already come
        from megabpdec.config import load_config
        from megabpdec.training.watchdog import watch

        with on_every_rank() as world:
            with world.together():
                settings = load_config(config, overrides or [])
            with watch(settings.run, world) as watchdog:
                from megabpdec.training import loop

                loop.train(settings, world, requests, watchdog)


@commands.command(epilog="Example: megabpdec preview tiny data.train=data/wiki train.global_batch=2 --step 1")
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[int, typer.Option(min=1, max=1 << 40, help="Counted from 1.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Show exactly what a step trains on."""
    from megabpdec.config import load_config
    from megabpdec.parallel.world import World
    from megabpdec.training.preview import sequences_of, show
    from megabpdec.training.run import prepare

    log_to_screen()
    run = prepare(load_config(config, overrides or []), World())
    if as_json:
        print(json.dumps(sequences_of(run, step)))
    else:
        show(sequences_of(run, step), run.tokenizer)


@commands.command(epilog="Example: megabpdec inspect data/wiki")
def inspect(
    target: Annotated[Path, typer.Argument(metavar="PREFIX|CHECKPOINT", help="A dataset, a checkpoint or a run.")],
    as_json: JsonFlag = False,
) -> None:
    """Describe a dataset, or verify and describe a checkpoint."""
    from megabpdec.data.indexed import dataset_file, open_dataset

    log_to_screen()
    if target.is_dir() and not (target.name and dataset_file(target, ".idx").exists()):
        from megabpdec.checkpoint.history import open_checkpoint
        from megabpdec.parallel.world import World

        print_facts(open_checkpoint(target, None, World(), with_optimizer=True).describe(), as_json)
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
    print_facts(facts, as_json)
