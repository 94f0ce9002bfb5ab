"""Autotunes the attention kernels: times a few tile sizes for each on the current GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
import triton

from megabpdec_kernels.attention.check import Visibility, make_case
from megabpdec_kernels.attention.fused.launch import ALIGNMENT, Launch, default_tiling
from megabpdec_kernels.attention.fused.offline import launches
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, field_of, tile_candidates

BATCH = [Visibility(512, [435] * 512)] * 32  # 15% of the keys hidden, as in BPDec's encoder
HEADS = 12
BIAS_REACH, CONTENT_REACH = 64, 512  # which give about as many buckets as T5 and DeBERTa have
ROUNDS, CALLS = 7, 10
CLEARLY_FASTER = 0.95  # of the default tiles' time. A smaller gain could be noise


def tune(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    dropout: bool,
    radius: int | None = None,
    terms: Sequence[str] = (),
) -> Tiling:
    """The fastest tiles of each kernel, with this window and these relative terms. The caller must check them."""
    padded_size = head_size + -head_size % ALIGNMENT  # as `triton_attention` pads it
    reach = BIAS_REACH if list(terms) == ["bias"] else CONTENT_REACH
    case = make_case(BATCH, padded_size, dtype, device, 0.1 * dropout, HEADS, radius, terms, reach)
    features = radius is not None, bool(terms)
    defaults, fastest = default_tiling(device, dtype, padded_size, *features), []
    with torch.cuda.device_of(case.query):
        steps = launches(case)
        for step in steps:  # each reads what those before it write
            step.run(defaults.of(step.name))
        for field, default in defaults._asdict().items():
            users = [step for step in steps if field_of(step.name) == field]
            fastest.append(_fastest(users, default, tile_candidates(field, dtype, *features)))
    return Tiling(*fastest)


def _fastest(steps: list[Launch], default: Tiles, candidates: tuple[Tiles, ...]) -> Tiles:
    def run(tiles: Tiles) -> None:
        for step in steps:
            step.run(tiles)

    calls = {default: partial(run, default)}
    for tiles in candidates:
        with suppress(triton.OutOfResources):
            run(tiles)  # which compiles it
            calls[tiles] = partial(run, tiles)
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
