"""The choice among tiles, with the clock replaced."""

import pytest
import torch
import triton

from megabpdec_kernels.attention.check import Visibility
from megabpdec_kernels.attention.fused import launch, tuning
from megabpdec_kernels.attention.fused.tiles import Tiles

DEVICE = torch.device("cpu" if launch.INTERPRETED else "cuda")
SLOW, FAST, TOO_LARGE = Tiles(16, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(256, 256, 4, 8)


@pytest.mark.parametrize(
    ("time", "wins", "radius", "terms"),
    [(0.9, True, None, ()), (0.97, False, None, ()), (0.9, True, 0, ()), (0.9, True, None, ("p2c",))],
)
def test_a_candidate_that_fits_wins_only_if_clearly_faster(monkeypatch, time, wins, radius, terms):
    run, table = launch.Launch.run, launch.default_tiling(DEVICE, torch.float16, 24, radius is not None, bool(terms))

    def run_if_it_fits(step, tiles):
        assert (step.inputs.varlen.window is None) == (radius is None)
        assert (step.inputs.relative is None) == (not terms)
        if tiles == TOO_LARGE:
            raise triton.OutOfResources(2, 1, "shared memory")
        run(step, tiles)

    times = {SLOW: 2, FAST: time, TOO_LARGE: 0}
    monkeypatch.setattr(launch.Launch, "run", run_if_it_fits)
    monkeypatch.setattr(tuning, "BATCH", [Visibility(3, [2, 3])])
    monkeypatch.setattr(tuning, "HEADS", 1)
    monkeypatch.setattr(
        tuning, "tile_candidates", lambda kernel, *_: (SLOW, TOO_LARGE, FAST) if kernel == "forward" else (SLOW,)
    )
    monkeypatch.setattr(tuning, "_milliseconds", lambda calls: {tiles: times.get(tiles, 1) for tiles in calls})
    tiling = tuning.tune(DEVICE, torch.float16, 24, True, radius, terms)
    assert tiling == (table._replace(forward=FAST) if wins else table)
