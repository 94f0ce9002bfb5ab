"""Autotunes the attention kernels: times a few tile sizes for each on the current GPU."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
import triton

from megabpdec_kernels.attention.check import Visibility, make_case
from megabpdec_kernels.attention.fused.launch import ALIGNMENT, Launch, default_tiling
from megabpdec_kernels.attention.fused.offline import launches
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, tile_candidates

BATCH = [Visibility(512, [435] * 512)] * 32  # 15% of the keys hidden, as in BPDec's encoder
HEADS = 12
ROUNDS, CALLS = 7, 10
CLEARLY_FASTER = 0.95  # of the default tiles' time. A smaller gain could be noise


def tune(device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool, radius: int | None = None) -> Tiling:
    """The fastest tiles of each kernel, with a window if `radius` is given. The caller must check their results."""
    padded_size = head_size + -head_size % ALIGNMENT  # as `triton_attention` pads it
    case = make_case(BATCH, padded_size, dtype, device, 0.1 * dropout, HEADS, radius)
    local = radius is not None
    defaults = zip(launches(case), default_tiling(device, dtype, padded_size, local), strict=True)
    with torch.cuda.device_of(case.query):
        fastest = [_fastest(launch, tiles, tile_candidates(launch.name, dtype, local)) for launch, tiles in defaults]
    return Tiling(*fastest)


def _fastest(launch: Launch, default: Tiles, candidates: tuple[Tiles, ...]) -> Tiles:
    launch.run(default)  # the next kernel reads what this one writes
    calls = {default: partial(launch.run, default)}
    for tiles in candidates:
        with suppress(triton.OutOfResources):
            launch.run(tiles)  # which compiles it
            calls[tiles] = partial(launch.run, tiles)
    times = _milliseconds(calls)
    fastest = min(times, key=times.__getitem__)
    return fastest if times[fastest] < CLEARLY_FASTER * times[default] else default


def _milliseconds(calls: Mapping[Tiles, Callable[[], None]]) -> dict[Tiles, float]:
    """The best time of each candidate. Candidates take turns, so that a rising clock or another job favours none."""
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for tiles, call in calls.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            call()  # keeps the GPU busy while the host runs ahead
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
            end.synchronize()
            times[tiles] = min(times[tiles], start.elapsed_time(end) / CALLS)
    return times
