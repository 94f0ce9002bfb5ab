"""The command that sizes a job before it is queued."""

from typing import Annotated

from typer import Option, Typer

from megabpdec.cli.options import ConfigName, JsonFlag, Overrides, examples
from megabpdec.cli.output import print_result
from megabpdec.errors import UserError
from megabpdec.gpus import GPUS

commands = Typer()


@commands.command(epilog=examples("megabpdec plan bpdec-large train.global_batch=2048 --gpus 64 --gpu h100"))
def plan(
    config: ConfigName,
    gpus: Annotated[int, Option(min=1, max=100_000, metavar="N", help="How many, on all nodes.")],
    gpu: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(GPUS)}.")],
    overrides: Overrides = None,
    gpus_per_node: Annotated[int, Option(min=1, max=128, metavar="N", help="Tensor groups stay within a node.")] = 8,
    vocab_size: Annotated[
        int | None, Option(min=1, max=1 << 24, metavar="N", help="By default the tokenizer's, or else a usual size.")
    ] = None,
    network: Annotated[
        float | None, Option(min=0.01, max=1e6, metavar="GBIT/S", help="For each GPU. By default as in a DGX node.")
    ] = None,
    utilisation: Annotated[
        float, Option(min=0.01, max=1, metavar="SHARE", help="Of the published FLOP/s, while kernels run.")
    ] = 0.4,
    top: Annotated[int, Option(min=1, metavar="N", help="How many layouts to list.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """List the layouts that fit on a cluster, fastest first. It needs no GPU and no data.

    Any parallel.*, train.recompute or train.micro_batch given here is kept, and the others are chosen.
    """
    if (card := GPUS.get(gpu.lower())) is None:
        raise UserError(f"--gpu {gpu} is not known. Choose the nearest of {', '.join(GPUS)}.")
    if gpus % (per_node := min(gpus, gpus_per_node)):
        raise UserError(f"--gpus {gpus} doesn't fill nodes of {per_node}. Change it, or --gpus-per-node.")

    from megabpdec.config import load_config

    settings = load_config(config, overrides or [])

    from megabpdec.planner.report import make_plan, plan_lines
    from megabpdec.planner.timing import Cluster

    cluster = Cluster(card._replace(network_gbit_per_s=network or card.network_gbit_per_s), gpus, per_node, utilisation)
    given = list(dict.fromkeys(override.partition("=")[0] for override in overrides or []))
    found = make_plan(settings, given, cluster, vocab_size, top)
    print_result(found, as_json, plan_lines(found))
