"""Commands that start and look into runs.

The command that sizes a job before it is queued.

The command that writes and submits SLURM jobs.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from megabpdec.cli.common import ConfigName, JsonFlag, Overrides, examples, on_every_rank, print_result
from megabpdec.errors import UserError
from megabpdec.utils.files import atomic, require_replaceable
from megabpdec.utils.logging import fact_lines
from megabpdec.utils.resources import GPUS

commands = Typer()


@commands.command(epilog=examples("megabpdec train tiny data.train=data/wiki data.split=99,1 run.dir=runs/wiki"))
def train(config: ConfigName, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Pretrain an encoder. Running the same command again resumes."""
    from megabpdec.training.signals import listen

    with listen() as requests:  # before the slow imports, during which a signal can already come
        from megabpdec.config import load_config
        from megabpdec.distributed.watchdog import watch

        with on_every_rank() as dist_ctx, redirect_stdout(sys.stderr):  # libraries print
            with dist_ctx.sync_errors():
                settings = load_config(config, overrides or [])
            with watch(settings.run, dist_ctx) as watchdog:
                from megabpdec.training import trainer as loop

                status = loop.train(settings, dist_ctx, requests, watchdog)
    if as_json and dist_ctx.is_main:  # people have read it in the log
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
    from megabpdec.data.indexed_dataset import dataset_file, open_dataset

    if target.is_dir() and not (target.name and dataset_file(target, ".idx").exists()):
        from megabpdec.checkpoint.manager import open_checkpoint
        from megabpdec.distributed.context import DistContext

        print_result(open_checkpoint(target, None, DistContext(), with_optimizer=True).describe(), as_json)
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

    from megabpdec.planner.cost_model import Cluster
    from megabpdec.planner.plan import make_plan, plan_lines
    from megabpdec.training.setup import check_names

    check_names(settings)
    cluster = Cluster(card._replace(network_gbit_per_s=network or card.network_gbit_per_s), gpus, per_node, utilisation)
    given = list(dict.fromkeys(override.partition("=")[0] for override in overrides or []))
    found = make_plan(settings, given, cluster, vocab_size, top)
    print_result(found, as_json, plan_lines(found))


@commands.command(
    epilog=examples(
        "megabpdec slurm bpdec-base data.train=data/wiki --nodes 2 --gpus-per-node 8 --time 12:00:00 --submit"
    )
)
def slurm(
    config: ConfigName,
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1, max=100_000, metavar="N", help="How many machines.")] = 1,
    gpus_per_node: Annotated[str | None, Option(metavar="[TYPE:]N", help="Each gets one task.")] = None,
    tasks_per_node: Annotated[int | None, Option(min=1, max=999, metavar="N", help="For a job on CPUs.")] = None,
    cpus_per_task: Annotated[int | None, Option(min=1, metavar="N", help="By default 4 with GPUs.")] = None,
    partition: Annotated[str | None, Option(metavar="NAME", help="As for sbatch.")] = None,
    account: Annotated[str | None, Option(metavar="NAME", help="As for sbatch.")] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The job's. By default its run folder's.")
    ] = None,
    time: Annotated[str | None, Option(metavar="HH:MM:SS", help="The limit of each stretch of the run.")] = None,
    warning: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="SECONDS", help="Stop so long before the limit. By default up to 300."),
    ] = None,
    max_restarts: Annotated[
        int, Option(min=0, max=1000, metavar="N", help="Restarts after failures, counted since the last checkpoint.")
    ] = 3,
    chain: Annotated[
        int | None, Option(min=1, max=1000, metavar="N", help="Queue N jobs in a row, where requeueing is forbidden.")
    ] = None,
    setup: Annotated[list[str] | None, Option(metavar="LINE", help="Shell code to run first. Repeatable.")] = None,
    wrapper: Annotated[str, Option(metavar="COMMAND", help="Such as 'apptainer exec --nv image.sif'.")] = "",
    python: Annotated[str | None, Option(metavar="PROGRAM", help="The nodes' Python. By default this one.")] = None,
    node_disk: Annotated[Path, Option(metavar="DIR", help="Each node's own, for compiled kernels.")] = Path("/tmp"),
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="Such as --sbatch=--mem=0. Repeatable.")] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the script here.")] = None,
    submit: Annotated[bool, Option("--submit", help="Hand the script to sbatch.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print, write or submit a run's SLURM job. The run is checked first, and restarts until it is finished."""
    from megabpdec.config import load_config
    from megabpdec.slurm import job_script as script
    from megabpdec.slurm import submit as queue
    from megabpdec.slurm.job_script import LOG, Request

    request = Request(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        tasks_per_node=tasks_per_node,
        cpus_per_task=cpus_per_task,
        partition=partition,
        account=account,
        name=name,
        time=time,
        warning=warning,
        max_restarts=max_restarts,
        chain=chain,
        setup=setup or [],
        wrapper=wrapper,
        python=python,
        node_disk=node_disk,
        sbatch=sbatch or [],
    )
    settings = load_config(config, overrides or [])
    folder = Path(settings.run.dir).expanduser().resolve()
    settings = settings.updated("run", dir=str(folder))
    script.write_script(settings, request, 1)  # what a script can't hold is refused before the slow checks
    if output:
        require_replaceable(output, script.OPENING, "this command didn't write it")

    from megabpdec.slurm.submit import rehearse, training_gib

    run = rehearse(settings, request)
    text = script.write_script(run.config, request, training_gib(run, request))
    folder.mkdir(parents=True, exist_ok=True)  # without a folder for its log, a job fails and leaves no word
    if output:
        with atomic(output) as draft:
            draft.write_text(text, encoding="utf-8")
    facts = {"job": queue.submit(text)} if submit else {}
    facts |= ({"file": str(output)} if output else {}) | {"log": str(folder / LOG)}
    lines = fact_lines(facts) if submit or output else [text.removesuffix("\n")]
    print_result(facts | {"script": text}, as_json, lines)
