"""Tile sizes: a table that was chosen from compiled figures, and the candidates that `tuning.py` times against it."""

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

    def are_possible(self) -> bool:
        sides = (16, 32, 64, 128, 256)
        choices = zip(self, (sides, sides, (1, 2, 4, 8, 16), range(1, 9)), strict=True)
        return all(type(number) is int and number in allowed for number, allowed in choices)

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} w{self.warps} s{self.stages}"


class Tiling(NamedTuple):
    forward: Tiles
    query_backward: Tiles
    key_backward: Tiles

    def of(self, kernel: str) -> Tiles:
        return getattr(self, field_of(kernel))

    def __str__(self) -> str:
        return ", ".join(f"{name} {tiles}" for name, tiles in self._asdict().items())


def field_of(kernel: str) -> str:
    """The field of a `Tiling` that has a kernel's tiles. `terms_backward` repeats the loop of `query_backward`."""
    return "query_backward" if kernel == "terms_backward" else kernel


# One warp group for each program, where it fits, lets a multiprocessor run one program's softmax during
# another's matmuls.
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
_FP32 = Tiling(Tiles(32, 16, 8, 2), Tiles(32, 16, 8, 2), Tiles(16, 32, 8, 2))
# With a window, ptxas spills a few bytes of most fp32 tiles. These spill none under Triton 3.6 and 3.7.
_LOCAL_FP32 = {
    32: Tiling(Tiles(16, 16, 4, 2), Tiles(32, 16, 8, 2), Tiles(16, 16, 4, 3)),
    64: Tiling(Tiles(16, 16, 4, 2), Tiles(16, 16, 8, 2), Tiles(16, 32, 8, 3)),
    128: Tiling(Tiles(16, 16, 8, 2), Tiles(16, 16, 4, 2), Tiles(16, 32, 8, 3)),
}
# Looking up relative terms takes several registers for each score, so a tile holds fewer scores.
_RELATIVE_HALF = Tiling(Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2), Tiles(16, 64, 4, 2))
_RELATIVE_HALF_ON_HOPPER = _RELATIVE_HALF._replace(query_backward=Tiles(64, 32, 4, 2))
_WIDEST_RELATIVE_HALF = Tiling(Tiles(64, 16, 4, 2), Tiles(64, 16, 4, 2), Tiles(16, 64, 8, 2))
_RELATIVE_FP32 = Tiling(*[Tiles(16, 16, 8, 2)] * 3)
# The interpreter's time goes by the number of tiles, whatever their size.
_INTERPRETED = Tiling(Tiles(128, 128, 4, 1), Tiles(128, 128, 4, 1), Tiles(128, 128, 4, 1))

# Few, because each takes seconds to compile: larger tiles load less, and smaller ones let more programs run at once.
_HALF_CANDIDATES = {
    "forward": (Tiles(128, 32, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3)),
    "query_backward": (Tiles(128, 32, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3)),
    "key_backward": (Tiles(32, 128, 8, 3), Tiles(64, 128, 8, 3), Tiles(32, 64, 4, 3)),
}
# A local layer's loops take only a few turns. Larger tiles would add work outside the window.
_LOCAL_HALF_CANDIDATES = {
    "forward": (Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 2)),
    "query_backward": (Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 2)),
    "key_backward": (Tiles(32, 64, 4, 3), Tiles(64, 64, 4, 3)),
}
# A bias alone leaves room for larger tiles, and 8 warps wait for more lookups at once.
_RELATIVE_HALF_CANDIDATES = {
    "forward": (Tiles(64, 16, 4, 2), Tiles(64, 32, 8, 2), Tiles(64, 64, 4, 2)),
    "query_backward": (Tiles(64, 16, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)),
    "key_backward": (Tiles(32, 64, 4, 2), Tiles(32, 64, 8, 2)),
}
_FP32_CANDIDATES = (Tiles(32, 32, 8, 2),)


@cache
def padded_width(head_size: int) -> int:
    return next(width for width in WIDTHS if width >= head_size)


def choose_tiling(
    architecture: int | None, dtype: torch.dtype, head_size: int, local: bool = False, relative: bool = False
) -> Tiling:
    """`architecture` is a compute capability, such as 90, or None for the interpreter. `local` means with a window."""
    if architecture is None:
        return _INTERPRETED
    if architecture < AMPERE:
        raise ValueError(f"Triton attention needs a GPU of sm_{AMPERE} or later, not sm_{architecture}")
    width = padded_width(head_size)
    if relative:
        if dtype == torch.float32:
            return _RELATIVE_FP32
        if width == WIDTHS[-1]:
            return _WIDEST_RELATIVE_HALF
        return _RELATIVE_HALF_ON_HOPPER if architecture == HOPPER else _RELATIVE_HALF
    if dtype == torch.float32:
        return _LOCAL_FP32[width] if local else _FP32
    tiling = (_HALF_ON_HOPPER if architecture == HOPPER else _HALF)[width]
    if not local:
        return tiling
    # This kernel loads the queries' indices and then the queries. Triton splits the stages between the two loads.
    tiles = tiling.key_backward._replace(stages=2 * tiling.key_backward.stages - 1)
    if architecture < HOPPER and width == WIDTHS[-1]:
        tiles = tiles._replace(warps=8)  # 4 would spill
    return tiling._replace(key_backward=tiles)


def tile_candidates(kernel: str, dtype: torch.dtype, local: bool, relative: bool) -> tuple[Tiles, ...]:
    if dtype == torch.float32:
        return _FP32_CANDIDATES
    if relative:
        return _RELATIVE_HALF_CANDIDATES[kernel]
    return (_LOCAL_HALF_CANDIDATES if local else _HALF_CANDIDATES)[kernel]
