"""Times a few tiles for each kernel on the GPU at hand."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
import triton

from megabpdec_kernels.attention.check import Visibility, make_case
from megabpdec_kernels.attention.fused.launch import ALIGNMENT, Launch, table_tiling
from megabpdec_kernels.attention.fused.offline import launches
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, rivals

BATCH = [Visibility(512, [435] * 512)] * 32  # 15% of the keys hidden, as in BPDec's encoder
HEADS = 12
ROUNDS, CALLS = 7, 10
CLEARLY_FASTER = 0.95  # of the table's time. A smaller gain could be noise


def tune(device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool) -> Tiling:
    """The result has not been compared with the reference."""
    padded_size = head_size + -head_size % ALIGNMENT  # as `triton_attention` pads it
    case = make_case(BATCH, padded_size, dtype, device, 0.1 * dropout, HEADS)
    contests = zip(launches(case), table_tiling(device, dtype, padded_size), strict=True)
    with torch.cuda.device_of(case.query):
        return Tiling(*(_fastest(step, start, rivals(step.name, dtype)) for step, start in contests))


def _fastest(step: Launch, start: Tiles, others: tuple[Tiles, ...]) -> Tiles:
    step.run(start)  # the next kernel reads what this one writes
    calls = {start: partial(step.run, start)}
    for tiles in others:
        with suppress(triton.OutOfResources):
            step.run(tiles)  # which compiles it
            calls[tiles] = partial(step.run, tiles)
    times = _milliseconds(calls)
    fastest = min(times, key=times.__getitem__)
    return fastest if times[fastest] < CLEARLY_FASTER * times[start] else start


def _milliseconds(calls: Mapping[Tiles, Callable[[], None]]) -> dict[Tiles, float]:
    """Each one's best round. They take turns, so that a rising clock or another job favours none."""
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for tiles, call in calls.items():
            began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            call()  # keeps the GPU busy while the host runs ahead
            began.record()
            for _ in range(CALLS):
                call()
            ended.record()
            ended.synchronize()
            times[tiles] = min(times[tiles], began.elapsed_time(ended) / CALLS)
    return times
