"""Commands that check and time this machine."""

import json
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from megabpdec.cli.output import JsonFlag
from megabpdec.errors import UserError
from megabpdec.logs import log_to_screen

commands = typer.Typer()

SUITES = ("training", "attention", "pointwise", "masking", "memory", "length", "soundness")
SIDES = ("ours", "bert", "transformers", "compiled")

Output = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results here, as JSON.")]


@commands.command(epilog="Example: megabpdec bench training memory data.seq_len=128 train.global_batch=16")
def bench(
    arguments: Annotated[
        list[str], typer.Argument(metavar="SUITE... [KEY=VALUE]...", help=f"The suites are {', '.join(SUITES)}.")
    ],
    config: Annotated[str, typer.Option(help="A YAML file or a preset.")] = "bpdec-base",
    sides: Annotated[
        str,
        typer.Option(
            help="Who trains: ours, bert (ours with no decoder or hidden keys), transformers, and compiled "
            "(transformers under torch.compile). Ratios are of the first."
        ),
    ] = "ours,bert,transformers",
    turns: Annotated[int, typer.Option(min=1, help="Timed turns for each side, after its warm-up.")] = 5,
    peer_batch: Annotated[
        int | None,
        typer.Option(min=1, help="Sequences in the peer's batch. Default: train.micro_batch; 32 for doc-sentences."),
    ] = None,
    output: Output = None,
    as_json: JsonFlag = False,
) -> None:
    """Time this machine beside the peers, on text made here unless data.train is set."""
    suites = _chosen([word for word in arguments if "=" not in word], SUITES, "suite")
    options = {"sides": tuple(_chosen(sides.split(","), SIDES, "side")), "turns": turns, "peer_batch": peer_batch}

    from megabpdec.bench.suites import bench

    overrides = [word for word in arguments if "=" in word]
    _report(lambda: bench(suites, config, overrides, output, **options), as_json)


def _chosen(names: list[str], known: Collection[str], kind: str) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"`{unknown[0]}` is not a {kind}. Choose from {', '.join(known)}.")
    if not names:
        raise UserError(f"Name at least one {kind}: {', '.join(known)}.")
    return list(dict.fromkeys(names))


def _report(job: Callable[[], dict[str, Any] | None], as_json: bool) -> None:
    from megabpdec.bench.tables import report_lines

    log_to_screen()
    with redirect_stdout(sys.stderr):  # libraries print
        report = job()
    if report is None:  # another rank speaks
        return
    print(json.dumps(report) if as_json else "\n".join(report_lines(report)))
    raise typer.Exit(0 if report["ok"] else 1)
