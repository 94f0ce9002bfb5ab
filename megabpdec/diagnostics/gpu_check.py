"""The `gpu-check` job. Each part is a command of its own, so that a crash or a hang costs only that part."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.bench.machine import describe_machine
from megabpdec.bench.results import FAILED, SKIPPED, Row, add_results, new_report, save
from megabpdec.config import load_config
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json
from megabpdec.utils.resources import available_cores

log = logging.getLogger(__name__)

LOG_TAIL = 6000  # characters that are kept of a failed part's messages


class Part(NamedTuple):
    name: str
    arguments: list[str]  # for `python -m`
    seconds: float  # the most that it may take
    is_needed: bool = True  # otherwise, running out of time is no failure


def stages(overrides: list[str], tests: Path) -> list[list[Part]]:
    """The most important first. The parts of a stage run side by side, so those that are timed stand alone."""

    def bench(words: str) -> list[str]:
        return ["megabpdec", "bench", "model.kernels=triton", *words.split(), *overrides]

    workers = min(8, len(available_cores()) // 4) if find_spec("xdist") else 0
    kernel_tests = ["pytest", str(tests), "--quiet", "--ignore-glob=*compilation*", *[f"-n{workers}"] * bool(workers)]
    rows = "train.micro_batch=64"
    many_rows = "train.micro_batch=256"  # or one kernel would finish before Python could launch the next
    ragged = "data.format=doc-sentences train.global_batch=64 train.micro_batch=32"
    return [
        [Part("kernels", bench(f"attention {many_rows}"), 160)],  # first, so that tiles are timed on an idle GPU
        [
            Part("doctor", ["megabpdec", "doctor"], 120),
            Part("short run", bench(f"soundness train.compile=true {ragged}"), 200),
            Part("train", bench("resume --config tiny model.family=bert model.heads=2 model.dropout=0.1"), 260),
            Part("kernel tests", kernel_tests, 200),
        ],
        [Part("bpdec-base", bench(f"training --sides ours,compiled {rows}"), 260)],
        [Part("bpdec-large", bench(f"training --config bpdec-large --sides ours {rows}"), 150)],
        [Part("chains", bench(f"pointwise {many_rows}"), 100, is_needed=False)],
        [Part("activations", bench(f"memory {rows}"), 100, is_needed=False)],
    ]


def check_gpu(overrides: list[str], tests: Path, output: Path | None, deadline: float, on_cpu: bool) -> dict[str, Any]:
    load_config("bpdec-base", overrides)
    if not torch.cuda.is_available() and not on_cpu:
        raise UserError("PyTorch sees no GPU here. `megabpdec doctor` checks a CPU, and `megabpdec bench` times it.")
    report = new_report("gpu-check", machine=describe_machine()) | {"finished": False, "logs": {}}
    save(report, output)
    run_stages(stages(overrides, tests), report, output, deadline)
    report["finished"] = True
    save(report, output)
    return report


def run_stages(plan: list[list[Part]], report: dict[str, Any], output: Path | None, deadline: float) -> None:
    summary: list[Row] = []
    for stage in plan:
        log.info("running: %s", ", ".join(part.name for part in stage))
        with ExitStack() as closing:
            for running in [closing.enter_context(_Running(part, deadline)) for part in stage]:
                summary.append(running.finish())
                for title, rows in running.results().items():
                    add_results(report, f"{running.part.name}: {title}", rows)
                if summary[-1]["status"] == FAILED:
                    report["logs"][running.part.name] = running.messages()[-LOG_TAIL:]
                add_results(report, "parts", summary, output)


class _Running:
    def __init__(self, part: Part, deadline: float) -> None:
        self.part, self._began = part, time.monotonic()
        self._deadline = min(deadline, self._began + part.seconds)
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log, self._results = (Path(self._scratch.name, name) for name in ("log", "results.json"))
        command = [sys.executable, "-m", *part.arguments]
        command += ["--output", str(self._results)] * (part.arguments[0] == "megabpdec")
        with self._log.open("w") as file:
            environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
            self._process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, process_group=0)

    def __enter__(self) -> "_Running":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def finish(self) -> Row:
        status, cause = "ok", {}
        try:
            if code := self._process.wait(max(0, self._deadline - time.monotonic())):
                last_line = self.messages().strip().rpartition("\n")[2]
                status, cause = FAILED, {"cause": f"it ended with the status {code}: {last_line}"}
        except subprocess.TimeoutExpired:
            self._stop()
            status, cause = FAILED if self.part.is_needed else SKIPPED, {"cause": "its time ran out"}
        seconds, command = time.monotonic() - self._began, shlex.join(self.part.arguments)
        return {"part": self.part.name, "status": status, "done_after_s": seconds, "command": command, **cause}

    def results(self) -> dict[str, list[Row]]:
        return read_json(self._results)["results"] if self._results.exists() else {}

    def messages(self) -> str:
        return self._log.read_text(errors="replace")

    def _stop(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the processes that it started
            self._process.wait()
