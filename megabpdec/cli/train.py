"""The pretraining commands: train, preview, inspect, plan and slurm."""

import sys
from contextlib import redirect_stdout
from importlib import resources
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from megabpdec.cli.common import ConfigName, JsonFlag, Overrides, examples, on_every_rank, print_result
from megabpdec.errors import UserError
from megabpdec.utils.files import atomic, require_replaceable
from megabpdec.utils.logging import fact_lines
from megabpdec.utils.resources import GPUS

if TYPE_CHECKING:
    from megabpdec.training.checkpointing import Scorer
    from megabpdec.training.run import Run

commands = Typer()

# Not `config.preset_names`, whose imports would slow down every --help.
PRESET_NAMES = sorted(path.stem for path in Path(str(resources.files("megabpdec.presets"))).glob("*.yaml"))
TRAIN_EPILOG = f"""\b
{fill(f"Presets: {', '.join(PRESET_NAMES)}.", 76, break_on_hyphens=False)}

Start with `tiny` on a laptop, `bpdec-base` on GPUs, or `continue` for a released model. Every setting is described in
docs/config.md, and a run writes its settings to config.resolved.yaml in its folder.

{examples("megabpdec train tiny data.train=data/wiki data.split=99,1 run.dir=runs/wiki")}"""


@commands.command(epilog=TRAIN_EPILOG)
def train(config: ConfigName, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Pretrain an encoder. Running the same command again resumes."""
    from megabpdec.training.signals import listen

    with listen() as signals:  # before the slow imports, as a signal can arrive during them
        from megabpdec.config import load_config
        from megabpdec.distributed.watchdog import watch

        with on_every_rank() as dist_ctx, redirect_stdout(sys.stderr):  # some libraries print
            with dist_ctx.sync_errors():
                settings = load_config(config, overrides or [])
            with watch(settings.run, dist_ctx) as watchdog:
                from megabpdec.training import trainer

                status = trainer.train(settings, dist_ctx, signals, watchdog, _plan_scorer)
    if as_json and dist_ctx.is_main:  # without --json, the log has said it already
        print_result(status._asdict(), as_json)


def _plan_scorer(run: "Run") -> "Scorer":
    from megabpdec.scoring.launcher import ScorerLauncher  # which imports transformers, so only if there are tasks

    return ScorerLauncher(run)


@commands.command(epilog=examples("megabpdec preview tiny data.train=data/wiki train.global_batch=2 --step 1"))
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    step: Annotated[int, Option(min=1, max=1 << 40, metavar="N", help="The step to show, counted from 1.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Show the inputs and targets that a step trains on."""
    from megabpdec.config import load_config

    settings = load_config(config, overrides or [])  # before the slow imports, so that a typo is refused at once
    from megabpdec.training.preview import run_to_preview, sequences_of, show

    run = run_to_preview(settings)
    if as_json:
        print_result(sequences_of(run, step), as_json)
    else:
        if name := run.phases[run.timeline.phase_at(step)].name:
            print(f"Step {step:,} is in the phase {name}.")
        show(sequences_of(run, step), run.tokenizer)


@commands.command(epilog=examples("megabpdec inspect data/wiki"))
def inspect(
    target: Annotated[Path, Argument(metavar="PREFIX|CHECKPOINT", help="A dataset's prefix, a checkpoint or a run.")],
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
    facts = {
        "dtype": dataset.tokens.dtype.name,
        "documents": dataset.documents,
        "sequences": len(dataset.lengths),
        "tokens": len(dataset.tokens),
        **{f"tokenizer_{name}": value for name, value in dataset.metadata.get("tokenizer", {}).items()},
    }
    print_result(facts, as_json)


@commands.command(epilog=examples("megabpdec plan bpdec-large train.global_batch=2048 --gpus 64 --gpu h100"))
def plan(
    config: ConfigName,
    gpus: Annotated[int, Option(min=1, max=100_000, metavar="N", help="The number of GPUs, over all nodes.")],
    gpu: Annotated[str, Option(metavar="NAME", help=f"The GPU model: one of {', '.join(GPUS)}.")],
    overrides: Overrides = None,
    gpus_per_node: Annotated[int, Option(min=1, max=128, metavar="N", help="GPUs in each node.")] = 8,
    vocab_size: Annotated[
        int | None, Option(min=1, max=1 << 24, metavar="N", help="Default: the tokenizer's size, or a typical one.")
    ] = None,
    network: Annotated[
        float | None, Option(min=0.01, max=1e6, metavar="GBIT/S", help="Network speed per GPU. Default: a DGX's.")
    ] = None,
    utilisation: Annotated[
        float, Option(min=0.01, max=1, metavar="SHARE", help="The share of peak FLOP/s that kernels reach.")
    ] = 0.4,
    top: Annotated[int, Option(min=1, metavar="N", help="How many layouts to list.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """List the parallel layouts that fit a cluster, fastest first.

    This needs no GPU and no data. It chooses the parallel.* settings, train.recompute and train.micro_batch, except
    for those that you give on the command line.
    """
    card, per_node = GPUS.get(gpu.lower()), min(gpus, gpus_per_node)
    if card is None:
        raise UserError(f"--gpu {gpu} is not known. Choose the nearest of {', '.join(GPUS)}.")
    if gpus % per_node:
        raise UserError(f"--gpus {gpus} doesn't fill nodes of {per_node} GPUs. Change --gpus or --gpus-per-node.")

    from megabpdec.config import load_config

    settings = load_config(config, overrides or [])  # before the slow imports, so that a typo is refused at once

    from megabpdec.planner.cost_model import Cluster
    from megabpdec.planner.plan import make_plan, plan_lines
    from megabpdec.training.setup import check_names

    check_names(settings)
    cluster = Cluster(card._replace(network_gbit_per_s=network or card.network_gbit_per_s), gpus, per_node, utilisation)
    given = list(dict.fromkeys(override.partition("=")[0] for override in overrides or []))
    found = make_plan(settings, given, cluster, vocab_size, top)
    print_result(found, as_json, plan_lines(found))


@commands.command(
    epilog=examples("megabpdec slurm bpdec-base data.train=wiki --nodes 2 --gpus-per-node 8 --time 12:00:00 --submit")
)
def slurm(
    context: Context,
    config: ConfigName,
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1, max=100_000, metavar="N", help="The number of nodes.")] = 1,
    gpus_per_node: Annotated[str | None, Option(metavar="[TYPE:]N", help="GPUs per node. Each runs one rank.")] = None,
    tasks_per_node: Annotated[int | None, Option(min=1, max=999, metavar="N", help="Ranks per CPU-only node.")] = None,
    cpus_per_task: Annotated[int | None, Option(min=1, metavar="N", help="Cores per rank. Default on GPUs: 4.")] = None,
    partition: Annotated[str | None, Option(metavar="NAME", help="The SLURM partition.")] = None,
    account: Annotated[str | None, Option(metavar="NAME", help="The SLURM account.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The job's name. Default: the run's.")] = None,
    time: Annotated[str | None, Option(metavar="HH:MM:SS", help="The time limit. A longer run is requeued.")] = None,
    warning: Annotated[
        int | None, Option(min=1, max=65535, metavar="SECONDS", help="Stop this long before --time. Default: <=300.")
    ] = None,
    max_restarts: Annotated[
        int, Option(min=0, max=1000, metavar="N", help="Restarts after failures. A new checkpoint resets the count.")
    ] = 3,
    chain: Annotated[
        int | None, Option(min=1, max=1000, metavar="N", help="Submit N jobs in a row, where requeueing is forbidden.")
    ] = None,
    setup: Annotated[list[str] | None, Option(metavar="LINE", help="A shell line to run first. Repeatable.")] = None,
    wrapper: Annotated[str, Option(metavar="COMMAND", help="Each rank's prefix, e.g. 'apptainer exec --nv IMG'.")] = "",
    python: Annotated[str | None, Option(metavar="PROGRAM", help="The nodes' Python. Default: this one.")] = None,
    node_disk: Annotated[Path, Option(metavar="DIR", help="A node-local folder for compiled kernels.")] = Path("/tmp"),
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="Such as --sbatch=--mem=0. Repeatable.")] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the job script to this file.")] = None,
    submit: Annotated[bool, Option("--submit", help="Submit the job script with sbatch.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print, write or submit a run's SLURM job. The run is checked first, and restarts until it is finished."""
    from megabpdec.config import load_config
    from megabpdec.slurm.job_script import LOG_FILE, SCRIPT_OPENING, SlurmRequest, training_script

    given = {key: context.params[key] for key in SlurmRequest.model_fields if context.params[key] is not None}
    request = SlurmRequest(**given)
    settings = load_config(config, overrides or [])
    folder = Path(settings.run.dir).expanduser().resolve()
    settings = settings.updated("run", dir=str(folder))
    training_script(settings, request, 1)  # what a script can't hold is refused before the slow checks
    if output:
        require_replaceable(output, SCRIPT_OPENING, "this command didn't write it")

    from megabpdec.slurm import submit as submission  # which imports PyTorch

    run = submission.preflight_job(settings, request)
    if run.config.score.tasks:
        _plan_scorer(run)
    text = training_script(run.recipe, request, submission.training_memory_gib(run, request))
    folder.mkdir(parents=True, exist_ok=True)  # without a folder for its log, a job fails silently
    if output:
        with atomic(output) as temporary:
            temporary.write_text(text, encoding="utf-8")
    facts = {"job": submission.submit(text)} if submit else {}
    facts |= ({"file": str(output)} if output else {}) | {"log": str(folder / LOG_FILE)}
    lines = fact_lines(facts) if submit or output else [text.removesuffix("\n")]
    print_result(facts | {"script": text}, as_json, lines)
