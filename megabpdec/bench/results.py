"""What `bench`, `doctor` and `gpu-check` share: result rows, timing, worker processes and the report.

A result is a flat row with a `status`. A failure is a row too, so that it doesn't lose the other results.
"""

import logging
import math
import multiprocessing
import os
import platform
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from megabpdec import __version__
from megabpdec.errors import UserError, one_line
from megabpdec.utils.files import VersionedJson, atomic, write_json
from megabpdec.utils.logging import fact_lines, log_to_screen, table_lines
from megabpdec.utils.resources import available_cores
from megabpdec.utils.subprocess import ChildProcess

if TYPE_CHECKING:  # a worker process imports this file, and may not need PyTorch
    import torch

log = logging.getLogger(__name__)

Row = dict[str, Any]
Report = dict[str, Any]
Work = Callable[[], float]  # runs once, and returns the number of tokens that it processed, without padding

FAILED = "failed"  # our own code failed
UNAVAILABLE = "unavailable"  # a peer failed
SKIPPED = "skipped"  # the check doesn't apply here

REPORT_VERSION = 1
MAX_CAUSE_LENGTH = 600
MIN_TURN_SECONDS = 0.05  # quicker work is repeated within a turn
WORKER_EXIT_SECONDS = 5
PACKAGES = ("torch", "triton", "deepspeed", "transformers")
CPU_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


class Skip(Exception):
    """The check or the side doesn't apply here."""


class CheckFailed(Exception):
    """A failure that its message explains, so no traceback is logged."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def attempt(measure: Callable[[], Row], is_ours: bool = True) -> Row:
    """The row that `measure` returns, or one that describes its exception."""
    try:
        return {"status": "ok", **measure()}
    except Exception as error:
        return error_row(error, is_ours)


def run_checks(checks: Mapping[str, Callable[[], Row]]) -> list[Row]:
    return [{"check": name, **attempt(check)} for name, check in checks.items()]


def error_row(error: Exception, is_ours: bool = True) -> Row:
    cause = one_line(error)[:MAX_CAUSE_LENGTH]
    if isinstance(error, Skip):
        return {"status": SKIPPED, "cause": cause}
    if not isinstance(error, UserError | CheckFailed):
        log.error("%s", "".join(traceback.format_exception(error)))
        cause = f"{type(error).__name__}: {cause}"
    return {"status": FAILED if is_ours else UNAVAILABLE, "cause": cause}


class Side(NamedTuple):
    """One implementation in a comparison. `build` isn't timed."""

    name: str
    build: Callable[[], Work]
    is_ours: bool = False


def compare(
    sides: list[Side],
    turns: int,
    device: "torch.device",
    warm_ups: int = 2,
    after_turn: Callable[[], None] = lambda: None,
) -> list[Row]:
    """Times the sides in turns, so that a machine whose speed drifts treats them alike. Returns a row for each.

    A row's `ratio` is the first side's throughput over that side's, as the median over the turns.
    """
    rates: dict[Side, list[float]] = {side: [] for side in sides}
    failures: dict[Side, Row] = {}
    ready: dict[Side, tuple[Work, int]] = {}

    @contextmanager
    def drop_on_failure(side: Side) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures[side] = error_row(error, side.is_ours)
            ready.pop(side, None)

    for side in sides:
        with drop_on_failure(side):
            work = side.build()
            seconds = min(time_work(work, device)[1] for _ in range(warm_ups))
            ready[side] = work, math.ceil(MIN_TURN_SECONDS / seconds)
    for _ in range(turns):
        for side, (work, repeats) in list(ready.items()):
            with drop_on_failure(side):
                tokens, seconds = time_work(work, device, repeats)
                rates[side].append(tokens / seconds)
        after_turn()

    def summarize(side: Side) -> Row:
        row = {"status": "ok", "tokens_per_s": median(rates[side])}
        if side == sides[0] or sides[0] in failures:
            return row
        ratios = [first / rate for first, rate in zip(rates[sides[0]], rates[side], strict=True)]
        return row | {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}

    return [{"side": side.name, **(failures.get(side) or summarize(side))} for side in sides]


def time_work(work: Work, device: "torch.device", repeats: int = 1) -> tuple[float, float]:
    """Returns the tokens processed, and the seconds until the device has finished."""
    synchronize(device)
    start = time.perf_counter()
    tokens = sum(work() for _ in range(repeats))
    synchronize(device)
    return tokens, time.perf_counter() - start


def synchronize(device: "torch.device") -> None:
    import torch

    torch.get_device_module(device).synchronize()


class Worker:
    """Runs a generator in a new process, which shares no allocator, compiler cache or crash with this one.

    The generator runs to its first value at once, and on to each later one at a call of `advance`.
    """

    def __init__(self, generate: Callable[[], Iterator[Any]], env: Mapping[str, str] | None = None) -> None:
        self._pipe, child_pipe = multiprocessing.Pipe()
        self._process = ChildProcess(partial(_serve, child_pipe, generate), env)
        child_pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.wait(WORKER_EXIT_SECONDS)
        self._process.kill()

    def receive(self, timeout: float | None = None) -> Any:
        """The generator's next value. Raises `CheckFailed` if the generator raised, or its process died."""
        require(self._pipe.poll(timeout), f"its process gave no answer in {timeout} seconds")
        try:
            value, cause = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise CheckFailed(f"its process ended with the status {self._process.wait(WORKER_EXIT_SECONDS)}") from None
        require(cause is None, cause)
        return value

    def advance(self) -> Any:
        with suppress(ConnectionError):  # `receive` reports how the process ended
            self._pipe.send(None)
        return self.receive()


def _serve(pipe: Connection, generate: Callable[[], Iterator[Any]]) -> None:
    def answers() -> Iterator[tuple[Any, str | None]]:
        try:
            yield from ((value, None) for value in generate())
        except Exception as error:
            yield None, error_row(error)["cause"]

    os.dup2(2, 1)  # standard output is reserved for the report
    log_to_screen()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the parent needs no more values
        for answer in answers():
            pipe.send(answer)
            pipe.recv()


def new_report(kind: str, **facts: Any) -> Report:
    return VersionedJson(kind, REPORT_VERSION).stamp({"ok": True, **facts, "results": {}})


def add_results(report: Report, title: str, rows: list[Row], output: Path | None = None) -> None:
    report["results"][title] = rows
    report["ok"] &= all(row["status"] != FAILED for row in rows)
    save_report(report, output)


def save_report(report: Report, output: Path | None) -> None:
    if output:
        with atomic(output) as temporary:
            write_json(temporary, report)


def describe_machine() -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.+)", cpu)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # NVML counts GPUs that CUDA can't start
    gpus = map(torch.cuda.get_device_properties, range(count))
    return {
        "cpu": name[1] if name else platform.machine(),
        "cpu_features": [feature for feature in CPU_FEATURES if re.search(rf"\s{feature}\s", cpu)],
        "cores": len(available_cores()),
        "threads": torch.get_num_threads(),
        "gpus": [f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus],
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "megabpdec": __version__,
        **{package: package_version(package) for package in PACKAGES},
    }


def package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def report_lines(report: Report) -> Iterator[str]:
    """The report as text, with a Markdown table for each group of results."""
    facts = report["machine"] | report.get("settings", {})
    yield from fact_lines({_heading(name): _cell(value) for name, value in facts.items()})
    for title, rows in report["results"].items():
        yield f"\n{title}"
        yield from _table(rows)
        for row in rows:
            if "cause" in row:
                label_columns = list(row)[: list(row).index("status")]
                label = ", ".join(_cell(row[column]) for column in label_columns)
                yield f"{label or title}: {row['cause']}"
    failed = [title for title, rows in report["results"].items() if any(row["status"] == FAILED for row in rows)]
    yield f"\nFAILED: {', '.join(failed)}." if failed else "\nNothing of ours failed."


def _table(rows: list[Row]) -> list[str]:
    omitted = {"cause", "curves", "command"}  # too long for a cell
    if all(row["status"] == "ok" for row in rows):
        omitted.add("status")
    columns = dict.fromkeys(column for row in rows for column in row if column not in omitted)
    return table_lines(list(map(_heading, columns)), [[_cell(row.get(name, "")) for name in columns] for row in rows])


def _heading(column: str) -> str:
    return column.replace("_per_", "/").replace("_", " ")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value)) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if type(value) is int:
        return f"{value:,}"
    return "none" if value is None else str(value)
