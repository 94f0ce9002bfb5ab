"""The command that writes and submits SLURM jobs."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from megabpdec.cli.options import ConfigName, JsonFlag, Overrides, examples
from megabpdec.cli.output import print_result
from megabpdec.files import atomic, require_replaceable
from megabpdec.tables import fact_lines

commands = Typer()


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
    from megabpdec.cluster import queue, script
    from megabpdec.cluster.request import LOG, Request
    from megabpdec.config import load_config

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

    from megabpdec.cluster.host_memory import training_gib
    from megabpdec.cluster.rehearsal import rehearse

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
