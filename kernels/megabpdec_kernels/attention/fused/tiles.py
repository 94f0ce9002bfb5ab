"""Tile sizes. They are looked up, never timed during a run: tiles set the order of sums, so a choice that
varied between ranks or restarts would change the rounding. `benchmarks/kernel_report.py --tune` times others.
"""

from functools import cache
from typing import NamedTuple

import torch

WIDTHS = (32, 64, 128)  # a head is padded, in registers, to the first of these that holds it
AMPERE, HOPPER = 80, 90


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    forward: Tiles
    query_backward: Tiles
    key_backward: Tiles


# One warp group for each program, where it fits, lets a multiprocessor run one program's softmax during
# another's multiplications.
_HALF_ON_HOPPER = {
    32: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    64: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: Tiling(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(32, 128, 8, 3)),
}
# These and the fp32 tiles fit the 99 KB of shared memory on consumer cards.
_HALF = {
    32: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3)),
    64: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3)),
    128: Tiling(Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)),
}
# IEEE fp32 has no tensor-core instruction, and its unrolled multiply-adds need small tiles.
_SINGLE = Tiling(Tiles(32, 16, 8, 2), Tiles(32, 16, 8, 2), Tiles(16, 32, 8, 2))
# The interpreter's time goes by the number of tiles, whatever their size.
_INTERPRETED = Tiling(Tiles(128, 128, 4, 1), Tiles(128, 128, 4, 1), Tiles(128, 128, 4, 1))


@cache
def padded_width(head_size: int) -> int:
    return next(width for width in WIDTHS if width >= head_size)


def choose_tiling(architecture: int | None, dtype: torch.dtype, head_size: int) -> Tiling:
    """`architecture` is a compute capability, such as 90, or None for the interpreter."""
    if architecture is None:
        return _INTERPRETED
    if architecture < AMPERE:
        raise ValueError(f"Triton attention needs a GPU of sm_{AMPERE} or later, not sm_{architecture}")
    if dtype == torch.float32:
        return _SINGLE
    return (_HALF_ON_HOPPER if architecture == HOPPER else _HALF)[padded_width(head_size)]
