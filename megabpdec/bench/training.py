"""Whole steps (data, forward, backward, optimizer), on the same sequences, counting only real tokens.

Each side has a process of its own, since tuning the allocator helps every side that shares one.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

from megabpdec.bench.apart import Apart
from megabpdec.bench.results import Row
from megabpdec.bench.timing import Side, Work, compare, wait_for
from megabpdec.bench.workload import Workload
from megabpdec.distributed.context import DistContext, init_distributed
from megabpdec.engine.hardware import matmul_rate
from megabpdec.utils.resources import keep_freed_memory

NO_DECODER = ("decoder.kind=bpdec", "decoder.layers=0", "decoder.unmask=null")
OUR_SIDES = {"ours": (), "bert": (*NO_DECODER, "objective.kind=mlm", "objective.mixture=null", "objective.hide=none")}
ENDLESS = range(1, 1 << 40)
MATMUL_SECONDS = 0.5


def measure(workload: Workload) -> list[Row]:
    histories: dict[str, list[Row]] = {name: [] for name in workload.sides}
    matmul_rates: list[float] = []

    def once_built(name: str, process: Apart) -> Work:
        process.receive()

        def step() -> float:
            histories[name].append(process.advance())
            return histories[name][-1]["tokens"]

        return step

    def time_matmul() -> None:
        matmul_rates.append(matmul_rate(workload.device, workload.dtype, MATMUL_SECONDS))

    with ExitStack() as closing:
        portable = replace(workload, dist_ctx=DistContext())
        processes = {name: closing.enter_context(Apart(_steps, portable, name)) for name in workload.sides}
        sides = [Side(name, partial(once_built, name, apart), name in OUR_SIDES) for name, apart in processes.items()]
        rows = compare(sides, workload.turns, workload.device, workload.warm_ups, after_turn=time_matmul)
    for row in rows:
        if row["status"] == "ok":
            row |= _summary(histories[row["side"]][workload.warm_ups :], median(matmul_rates) / 1e12)
    return rows


def _summary(steps: list[Row], matmul_tflops: float) -> Row:
    common = {key: steps[-1][key] for key in ("how", "peak_rss_mb")}
    if "slots" in steps[0]:
        return common | {"padding": 1 - sum(step["tokens"] for step in steps) / sum(step["slots"] for step in steps)}
    tflops = median(step["tflops"] for step in steps)
    return common | {
        "tflops": tflops,
        "matmul_tflops": matmul_tflops,
        "matmul_share": tflops / matmul_tflops,
        "data_wait": fmean(step["data_wait"] for step in steps),
    }


def _steps(workload: Workload, side: str) -> Iterator[Row]:
    """Nothing, once the side is built; then each step's figures."""
    with init_distributed() as dist_ctx:
        workload = replace(workload, dist_ctx=dist_ctx)
        if side in OUR_SIDES:
            run = workload.run(*OUR_SIDES[side])
            steps: Iterator[Row] = workload.trainer(run).steps(ENDLESS)
            how = workload.kernel(run).name + ", compiled" * workload.compiles(run)
        else:
            steps, how = _peer_steps(workload, side), "SDPA" + ", compiled" * (side == "compiled")
        yield {}
        for figures in steps:
            wait_for(dist_ctx.device)
            yield figures | {"how": how, "peak_rss_mb": _peak_resident_mb()}


def _peer_steps(workload: Workload, side: str) -> Iterator[Row]:
    from megabpdec.bench.peer import Peer  # `transformers` takes seconds, and only a peer's process needs it

    if side != "transformers":
        keep_freed_memory()
    return map(Peer(workload, workload.run(), compiled=side == "compiled").step, ENDLESS)


def _peak_resident_mb() -> float | None:
    """Not from getrusage, whose figure starts at the parent's."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else None
