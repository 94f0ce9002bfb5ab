"""The attention wrapper's direct launches, the kernels' registers, and a real run's tiles."""

import json
import os
import shutil
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from megabpdec.training.run_dir import TILES_FILE
from megabpdec_kernels.attention.fused.offline import Variant
from tests.cuda.mirror import mirror
from tests.cuda.probes import report
from tests.cuda.standin import start_trace, stop_trace
from tests.kernels.test_triton_compilation import (
    assert_relative_kernels_hardly_spill,
    assert_windowed_kernels_spill_nothing,
)
from tests.kernels.triton_compiler import compilers, shifted

KERNELS = ["forward", "query_backward", "key_backward"]
DEBERTA = ("c2p", "p2c")


def in_a_process(function):
    """This one must not start CUDA."""
    with compilers(1) as pool:
        return pool.submit(function).result()


def launches_and_lookups():
    from megabpdec_kernels.attention.check import Visibility, make_case, run_case
    from megabpdec_kernels.attention.fused import launch
    from megabpdec_kernels.attention.triton_attention import triton_attention
    from megabpdec_kernels.fusion import fuse

    run, agreements = launch.Launch.run, []

    def compared(step, tiles):
        run(step, tiles)
        with torch.cuda.device_of(step.inputs.query):
            agreements.append(launch._COMPILED[step.key(tiles)] is step.compile(tiles))

    launch.Launch.run = compared
    for lengths, heads, rate, device, radius, terms in [
        ([1], 1, 0.1, 0, None, ()),
        ([16, 3, 99], 3, 0.5, 0, None, ()),
        ([5], 2, 0.1, 1, None, ()),
        ([1], 1, 0.1, 0, None, DEBERTA),
        ([16, 3, 99], 3, 0.5, 0, None, DEBERTA),
        ([5], 2, 0.1, 0, None, ("bias",)),
        ([16, 3, 99], 3, 0.5, 0, 1, ()),
        ([64], 2, 0.1, 0, 16, ()),
    ]:
        sequences = [Visibility(length, [length] * length) for length in lengths]
        case = make_case(sequences, 64, torch.bfloat16, torch.device("cuda", device), rate, heads, radius, terms)
        varlen, relative = tree_map_only(torch.Tensor, shifted, (case.varlen, case.relative))
        run_case(triton_attention, case._replace(query=shifted(case.query), varlen=varlen, relative=relative))
    launch.Launch.run = run

    @fuse
    def block(hidden, weight):
        parts = (part.unflatten(1, (2, 64)) for part in (hidden @ weight).chunk(3, 1))
        return triton_attention(*parts, case.varlen, case.seeds)

    inputs = [case.query.new_empty(shape).requires_grad_() for shape in [(64, 128), (128, 384)]]
    for _ in range(2):
        start_trace()
        torch.autograd.grad(block(*inputs), inputs, case.grad_out)
        events = stop_trace()
    return agreements, [event for event in events if event.kind not in ("product", "allocation")]


def test_a_call_launches_the_kernel_that_triton_would_and_nothing_else():
    agreements, events = in_a_process(launches_and_lookups)
    assert len(agreements) >= 27 and all(agreements)
    assert [event.name for event in events] == KERNELS


def test_windowed_kernels_spill_nothing():
    with compilers(1) as pool:
        for architecture in (80, 90, 100):
            assert_windowed_kernels_spill_nothing(pool, architecture, torch.bfloat16, 64, dropout=False)


def test_debertas_kernels_hardly_spill():
    with compilers(1) as pool:
        for architecture in (80, 90, 100):
            assert_relative_kernels_hardly_spill(pool, Variant(architecture, torch.bfloat16, 64, True, terms=DEBERTA))


def with_a_winner(cache):
    """Every timing is alike here, so `forward`'s one candidate is made to win. What it launches is reported."""
    from megabpdec_kernels.attention import check
    from megabpdec_kernels.attention.fused import launch, tuning
    from megabpdec_kernels.attention.fused.tiles import Tiles

    os.environ["XDG_CACHE_HOME"] = str(cache)
    candidate, timed, run = Tiles(32, 32, 4, 2), tuning._milliseconds, launch.Launch.run
    tuning.BATCH = tuning.BATCH[:1]
    tuning.tile_candidates = lambda kernel, *_: (candidate,) if kernel == "forward" else ()
    tuning._milliseconds = lambda calls: {
        tiles: time / (1 + (tiles == candidate)) for tiles, time in timed(calls).items()
    }
    check.check_case = lambda *_: 0.0  # the mirror gives values only to the default tiles

    def reported(step, tiles):
        if step.name == "forward":
            report(tiles=tiles)
        run(step, tiles)

    launch.Launch.run = reported


def test_ranks_train_with_the_timed_tiles_and_resume_with_them(toy, tmp_path):
    cache, folder = tmp_path / "cache", tmp_path / "run"
    probes = (mirror, partial(with_a_winner, cache))
    for stop, origin in [(1, "timed now"), (2, "the run's")]:
        run = toy.on_cuda(f"train.precision=bf16 run.stop_step={stop}", 2, folder, probes=probes)
        assert run.reports == [{"tiles": [32, 32, 4, 2]}] * 2
        assert "tiles       forward 32x32 w4 s2" in run.outcome.stderr and origin in run.outcome.stderr
        shutil.rmtree(cache / "megabpdec", ignore_errors=True)
    [tiling] = json.loads((folder / TILES_FILE).read_text())["tilings"].values()
    assert tiling["forward"] == [32, 32, 4, 2]
