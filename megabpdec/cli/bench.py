"""The commands that check and time this machine: bench, doctor and gpu-check."""

import sys
import time
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from megabpdec.bench import SUITES, TRAINING_SIDES
from megabpdec.cli.common import JsonFlag, examples, print_result
from megabpdec.errors import UserError

commands = Typer()

Output = Annotated[Path | None, Option(dir_okay=False, metavar="FILE", help="Also write the results here, as JSON.")]


@commands.command(epilog=examples("megabpdec bench training memory data.seq_len=128 train.global_batch=16"))
def bench(
    arguments: Annotated[
        list[str], Argument(metavar="SUITE|KEY=VALUE", help=f"Settings, and any of {', '.join(SUITES)}.")
    ],
    config: Annotated[str, Option("--config", metavar="CONFIG", help="A YAML file or a preset.")] = "bpdec-base",
    sides: Annotated[
        str,
        Option(
            metavar="NAMES",
            help="What the training suite times: ours, bert (ours with no decoder or hidden keys), "
            "transformers (as installed), tuned (with our allocator settings), "
            "sparse (tuned, with logits only for the targets), "
            "compiled (tuned, under torch.compile). The first is compared with each of the others.",
        ),
    ] = "ours,transformers,tuned",
    turns: Annotated[int, Option(min=1, metavar="N", help="How many times each of --sides is timed.")] = 5,
    warm_ups: Annotated[int, Option(min=1, metavar="N", help="Steps that each side takes first, untimed.")] = 2,
    peer_batch: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Batch size for transformers. Default: train.micro_batch; 32 for doc-sentences."
        ),
    ] = None,
    output: Output = None,
    as_json: JsonFlag = False,
) -> None:
    """Benchmark training and kernels against other libraries. The data is synthetic unless data.train is set."""
    suites = _require_known([word for word in arguments if "=" not in word], SUITES, "suite")
    chosen = tuple(_require_known(sides.split(","), TRAINING_SIDES, "side"))
    options = {"sides": chosen, "turns": turns, "warm_ups": warm_ups, "peer_batch": peer_batch}

    from megabpdec.bench.workload import run_suites

    overrides = [word for word in arguments if "=" in word]
    _print_report(lambda: run_suites(suites, config, overrides, output, **options), as_json)


@commands.command(epilog=examples("torchrun --nproc-per-node 8 -m megabpdec doctor"))
def doctor(
    node: Annotated[bool, Option("--node", help="Check only this machine's installation and GPUs.")] = False,
    output: Output = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the installation, the kernels and the collectives."""
    from megabpdec.diagnostics.doctor import run_doctor

    _print_report(lambda: run_doctor(output, node), as_json)


@commands.command(epilog=examples("megabpdec gpu-check train.micro_batch=16 --output gpu-check.json"))
def gpu_check(
    overrides: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Settings for every benchmark that it runs.")
    ] = None,
    output: Output = Path("gpu-check.json"),
    minutes: Annotated[float, Option(min=0, metavar="N", help="Time limit for all parts together.")] = 9.5,
    tests: Annotated[Path, Option(metavar="DIR", help="The kernel tests, in a checkout.")] = Path("tests/kernels"),
    on_cpu: Annotated[bool, Option("--on-cpu", help="Run without a GPU, to test the command itself.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run every GPU check and benchmark. It works offline, within a time limit, and writes one results file."""
    deadline = time.monotonic() + 60 * minutes

    from megabpdec.diagnostics.gpu_check import run_gpu_check

    _print_report(lambda: run_gpu_check(overrides or [], tests, output, deadline, on_cpu), as_json)


def _require_known(names: list[str], known: Collection[str], kind: str) -> list[str]:
    """Returns the names without repeats."""
    for name in names:
        if name not in known:
            raise UserError(f"`{name}` is not a {kind}. Choose from {', '.join(known)}.")
    if not names:
        raise UserError(f"Name at least one {kind}: {', '.join(known)}.")
    return list(dict.fromkeys(names))


def _print_report(make_report: Callable[[], dict[str, Any] | None], as_json: bool) -> None:
    from megabpdec.bench.results import report_lines

    with redirect_stdout(sys.stderr):  # keeps what libraries print out of the report
        report = make_report()
    if report is None:  # only rank 0 reports
        return
    print_result(report, as_json, report_lines(report))
    raise Exit(0 if report["ok"] else 1)
