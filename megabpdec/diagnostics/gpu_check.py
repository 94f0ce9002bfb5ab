"""`megabpdec gpu-check`: runs every GPU check and benchmark within a time limit.

Each part is a separate command, so that a crash or a hang loses only that part.
"""

import logging
import math
import shlex
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.bench.results import FAILED, SKIPPED, Report, Row, add_results, describe_machine, new_report, save_report
from megabpdec.config import load_config
from megabpdec.errors import UserError
from megabpdec.training.setup import check_names
from megabpdec.utils.files import read_json
from megabpdec.utils.resources import available_cores
from megabpdec.utils.subprocess import ChildProcess, exec_python

log = logging.getLogger(__name__)

LOG_TAIL = 6000  # characters that are kept of a failed part's log


class Part(NamedTuple):
    name: str
    arguments: list[str]  # for `python -m`
    seconds: float  # its time limit
    is_required: bool = True  # otherwise, running out of time is not a failure


class Target(NamedTuple):
    """A speed that we aim for. Missing it is reported, but is not a failure."""

    name: str
    table: str  # the title of the results that measure it
    row: int
    column: str
    at_least: float = 0
    at_most: float = math.inf
    gpu: str = ""  # a part of its name, if the target is for one kind


TARGETS = [
    Target("a local layer's time per token, at 8,192 over 1,024", "window: window", 1, "ratio", at_most=1.2),
    Target("modernbert-base over transformers, at 1,024", "modernbert-base: training", 1, "ratio", at_least=1.5),
    Target("modernbert-base over transformers, at 4,096", "modernbert-4096: training", 1, "ratio", at_least=2),
    Target("modernbert-base, tokens/s at 1,024", "modernbert-base: training", 0, "tokens_per_s", 450_000, gpu="H100"),
    Target("deberta-v3-base over transformers, at 512", "deberta-v3-base: training", 1, "ratio", at_least=2),
]


def stages(overrides: list[str], tests: Path) -> list[list[Part]]:
    """The stages, most important first. The parts of a stage run in parallel, so each benchmark has its own."""

    def bench(words: str) -> list[str]:
        return ["megabpdec", "bench", "model.kernels=triton", *words.split(), *overrides]

    def modernbert(words: str, seq_len: int, micro_batch: int) -> list[str]:
        """`micro_batch`, or the user's, counts samples of 512 tokens. Longer ones need as much memory in fewer."""
        size = load_config("bpdec-base", [f"train.micro_batch={micro_batch}", *overrides]).train.micro_batch
        scaled = [f"train.micro_batch={max(1, size * 512 // seq_len)}"] if isinstance(size, int) else []
        return [*bench(f"{words} --config modernbert-base data.seq_len={seq_len}"), *scaled]

    workers = min(8, len(available_cores()) // 4) if find_spec("xdist") else 0
    kernel_tests = ["pytest", str(tests), "--quiet", "-m", "slow or not slow", "--ignore-glob=*compilation*"]
    if workers:
        kernel_tests.append(f"-n{workers}")
    batch = "train.micro_batch=64"
    large_batch = "train.micro_batch=256"  # or one kernel would finish before Python could launch the next
    ragged = "data.format=doc-sentences train.global_batch=64 train.micro_batch=32"
    short_run, beside_peer = f"soundness train.compile=true {ragged}", "training --sides ours,compiled"
    at_1024 = modernbert(f"{beside_peer} train.global_batch=256", 1024, 64)
    at_4096 = modernbert(f"{beside_peer} train.global_batch=64", 4096, 64)
    resume = "resume --config tiny model.heads=2 model.dropout=0.1"
    deberta = "--config deberta-v3-base-mlm"
    return [
        [Part("kernels", bench(f"attention {large_batch}"), 160)],  # these two first, to time tiles on an idle GPU
        [Part("window", modernbert("window", 1024, 256), 150, is_required=False)],
        [
            Part("doctor", ["megabpdec", "doctor"], 120),
            Part("short run", bench(short_run), 200),
            Part("windowed run", modernbert(f"{short_run} model.layers=3 optimizer.lr=2e-4", 1024, 32), 260),
            Part("train", bench(f"{resume} model.family=bert"), 260),
            Part("kernel tests", kernel_tests, 260),
        ],
        [Part("relative", bench(f"relative {deberta} {batch}"), 150, is_required=False)],  # it times its own tiles
        [
            Part("relative run", bench(f"{short_run} model.family=deberta model.layers=3"), 260, is_required=False),
            Part("relative train", bench(f"{resume} model.family=deberta"), 260, is_required=False),
        ],
        [Part("modernbert-base", at_1024, 260, is_required=False)],
        [Part("bpdec-base", bench(f"{beside_peer} {batch}"), 260, is_required=False)],
        [
            Part(
                "deberta-v3-base",
                bench(f"{beside_peer} {deberta} train.global_batch=256 {batch}"),
                260,
                is_required=False,
            )
        ],
        [Part("modernbert-4096", at_4096, 260, is_required=False)],
        [Part("bpdec-large", bench(f"training --config bpdec-large --sides ours {batch}"), 150, is_required=False)],
        [Part("pointwise", bench(f"pointwise {large_batch}"), 100, is_required=False)],
        [Part("memory", bench(f"memory {batch}"), 100, is_required=False)],
    ]


def run_gpu_check(overrides: list[str], tests: Path, output: Path | None, deadline: float, on_cpu: bool) -> Report:
    check_names(load_config("bpdec-base", overrides))
    if not torch.cuda.is_available() and not on_cpu:
        raise UserError("PyTorch sees no GPU here. `megabpdec doctor` checks a CPU, and `megabpdec bench` times it.")
    report = new_report("gpu-check", machine=describe_machine()) | {"finished": False, "logs": {}}
    save_report(report, output)
    run_stages(stages(overrides, tests), report, output, deadline)
    report["finished"] = True
    add_results(report, "targets", [target_row(target, report) for target in TARGETS], output)
    return report


def target_row(target: Target, report: Report) -> Row:
    rows = report["results"].get(target.table, [])
    measured = rows[target.row].get(target.column) if target.row < len(rows) else None
    if measured is None:
        return {"target": target.name, "status": SKIPPED, "cause": "it was not measured"}
    if target.gpu not in "".join(report["machine"]["gpus"][:1]):
        return {"target": target.name, "status": SKIPPED, "cause": f"it is for an {target.gpu}"}
    needed = f"at least {target.at_least:,}" if target.at_least else f"at most {target.at_most:,}"
    is_met = target.at_least <= measured <= target.at_most
    return {"target": target.name, "status": "ok", "measured": measured, "needed": needed, "met": is_met}


def run_stages(plan: list[list[Part]], report: Report, output: Path | None, deadline: float) -> None:
    """Runs the parts, and rewrites the report after each."""
    summary: list[Row] = []
    for stage in plan:
        log.info("running: %s", ", ".join(part.name for part in stage))
        with ExitStack() as closing:
            start = time.monotonic()
            folder = Path(closing.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            children = [closing.enter_context(_start_part(part, folder)) for part in stage]
            for part, child in zip(stage, children, strict=True):
                row = _wait_for_part(part, child, start, deadline)
                results_file = folder / f"{part.name}.json"
                if results_file.exists():
                    for title, rows in read_json(results_file)["results"].items():
                        add_results(report, f"{part.name}: {title}", rows)
                if row["status"] == FAILED:
                    report["logs"][part.name] = child.read_log()[-LOG_TAIL:]
                summary.append(row)
                add_results(report, "parts", summary, output)


def _start_part(part: Part, folder: Path) -> ChildProcess:
    arguments = list(part.arguments)
    if arguments[0] == "megabpdec":
        arguments += ["--output", str(folder / f"{part.name}.json")]
    env = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return ChildProcess(partial(exec_python, "-m", *arguments), env, folder / f"{part.name}.log", new_group=True)


def _wait_for_part(part: Part, child: ChildProcess, start: float, deadline: float) -> Row:
    """Waits until the part ends, or kills it when its time is up. Returns its row of the summary."""
    code = child.wait(max(0, min(deadline, start + part.seconds) - time.monotonic()))
    child.kill()
    row = {
        "part": part.name,
        "status": "ok",
        "done_after_s": time.monotonic() - start,
        "command": shlex.join(part.arguments),
    }
    if code is None:
        return row | {"status": FAILED if part.is_required else SKIPPED, "cause": "its time ran out"}
    if code:
        last_line = child.read_log().strip().rpartition("\n")[2]
        return row | {"status": FAILED, "cause": f"it ended with the status {code}: {last_line}"}
    return row
