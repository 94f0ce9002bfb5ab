"""On a GPU when there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from itertools import accumulate

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from megabpdec_kernels.attention.check import TOLERANCES, Visibility, check_attention, check_case, make_case, run_case
from megabpdec_kernels.attention.fused import kernels, launch
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, choose_tiling
from megabpdec_kernels.attention.triton_attention import DTYPES, triton_attention, with_tiles
from tests.kernels.test_window import random_case
from tests.kernels.triton_compiler import shifted

DEVICE = torch.device("cpu" if launch.INTERPRETED else "cuda")
RUNNABLE_DTYPES = [dtype for dtype in DTYPES if dtype != torch.bfloat16 or not launch.INTERPRETED]
# Half precision differs only in casts, and the interpreter is slow. gpu-check runs the slow tests too.
DTYPE_CASES = [
    pytest.param(dtype, marks=() if dtype == torch.float32 else pytest.mark.slow) for dtype in RUNNABLE_DTYPES
]
SMALL = [Visibility(9, [0, 3, 3, 7]), Visibility(3, [3, 3, 3])]
PATTERNS = {
    "length 1": [Visibility(1, [1])],
    "uniform": [Visibility(37, [29] * 37)],
    "whole tiles": [Visibility(128, [128] * 128)],
    "causal": [Visibility(131, range(1, 132))],
    "prefix": [Visibility(135, [max(129, index + 1) for index in range(135)])],
    "few queries": [Visibility(141, [130] * 5)],
    "few keys": [Visibility(3, [3] * 133)],
    "empty sequences": [Visibility(0, []), Visibility(4, []), Visibility(0, [0]), Visibility(2, [1, 2])],
    "no queries at all": [Visibility(4, [])],
    "no keys at all": [Visibility(0, [0, 0])],
}


@pytest.fixture(autouse=True)
def unwritten_outputs_are_nan(monkeypatch):
    def poisoned(allocate):
        return lambda *inputs: tuple(tensor.fill_(torch.nan) for tensor in allocate(*inputs))

    for name in ("forward_outputs", "joined_backward_outputs"):
        monkeypatch.setattr(launch, name, poisoned(getattr(launch, name)))


def case_of(sequences, head_size=16, dtype=torch.float32, dropout=0.2, heads=2, radius=None):
    return make_case(sequences, head_size, dtype, DEVICE, dropout, heads, radius)


def assert_matches_reference(case, attend=triton_attention):
    assert check_case(attend, case) <= TOLERANCES[case.query.dtype]


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def with_long_order(case):
    window = case.varlen.window
    return case._replace(varlen=case.varlen._replace(window=window._replace(order=window.order.long())))


def tiled(queries, keys):
    return with_tiles(Tiling(*[Tiles(queries, keys, 4, 2)] * 3))


@pytest.mark.parametrize("dtype", DTYPE_CASES, ids=str)
def test_passes_the_first_use_check(dtype):
    dropout = 0.1 if dtype == torch.float32 else 0.9
    assert check_attention(triton_attention, 128, dtype, DEVICE, dropout, windows=True) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", DTYPE_CASES, ids=str)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_limit_patterns(pattern, dtype):
    assert_matches_reference(case_of(PATTERNS[pattern], dtype=dtype, heads=1))


@pytest.mark.parametrize("dtype", DTYPE_CASES, ids=str)
@pytest.mark.parametrize("head_size", [26, 32, 48, 80, 96, 128])
def test_head_sizes(head_size, dtype):
    assert_matches_reference(case_of(SMALL[:1], head_size, dtype, dropout=0))


@st.composite
def visibilities(draw):
    keys, queries = draw(st.integers(0, 70)), draw(st.integers(0, 70))
    limits = st.integers(draw(st.integers(0, keys)), keys)
    return Visibility(keys, sorted(draw(st.lists(limits, min_size=queries, max_size=queries))))


@settings(max_examples=10)
@given(st.lists(visibilities(), min_size=1, max_size=2), st.sampled_from([(16, 32), (32, 16)]), st.booleans())
def test_random_packings_across_small_tiles(sequences, tile_shape, dropout):
    assert_matches_reference(case_of(sequences, dropout=0.5 * dropout, heads=1), tiled(*tile_shape))


@pytest.mark.parametrize("tile_shape", [(16, 32), (32, 16)], ids=str)
def test_limits_on_and_beside_tile_edges(tile_shape):
    limits = [0] * 3 + [1] * 14 + [31] * 17 + [32] * 32 + [33]
    assert_matches_reference(case_of([Visibility(35, limits)], heads=1), tiled(*tile_shape))


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_random_windows_across_small_tiles(seed):
    case, _ = random_case(seed, 70, 16, torch.float32, 0.5 * (seed % 2))
    case = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), case)
    assert_matches_reference(case, tiled(16, 32) if seed % 3 else tiled(32, 16))


@pytest.mark.parametrize("radius", [0, 1000])
@pytest.mark.parametrize("pattern", ["uniform", "few keys", "empty sequences", "no queries at all", "no keys at all"])
def test_the_narrowest_and_widest_windows(pattern, radius):
    assert_matches_reference(case_of(PATTERNS[pattern], dropout=0, heads=1, radius=radius))


def test_no_kernel_reads_a_tile_far_outside_the_window():
    """A masked NaN would still spread through the matmuls, so only skipping keeps these results finite."""
    case = case_of([Visibility(128, [100] * 128)], dropout=0, heads=1, radius=4)
    queries = case.varlen.window.order
    for tensor, rows in [(case.key, torch.arange(100)), (case.value, torch.arange(100)), (case.grad_out, queries)]:
        tensor[rows[:2]] = tensor[rows[-2:]] = torch.nan
    out, d_query, d_key, d_value = run_case(with_tiles(None, Tiling(*[Tiles(16, 16, 4, 2)] * 3)), case)
    middles = out[queries[48:80]], d_query[queries[48:80]], d_key[48:64], d_value[48:64]
    assert all(middle.isfinite().all() for middle in middles)


@triton.jit
def note_tiles(found, offsets, sequences, tiles_per_sequence, ROWS: tl.constexpr):
    sequence, start = kernels._find_tile(offsets, sequences, tiles_per_sequence, ROWS)
    tl.store(found + 2 * tl.program_id(0), sequence)
    tl.store(found + 2 * tl.program_id(0) + 1, start)


@pytest.mark.parametrize(
    ("lengths", "longest", "programs"),
    [
        ([32] * 3, 32, 6),  # full-length sequences: none is idle
        ([0, 16, 15, 1, 0, 0, 17, 48, 0], 64, 15),
        ([5, 16, 0, 33] * 8 + [7], 512, 60),  # one more sequence than a load of offsets holds
    ],
)
def test_the_grid_follows_the_work_and_holds_each_tile_once(lengths, longest, programs):
    count, tiles_per_sequence = launch._programs(sum(lengths), len(lengths), longest, 16)
    assert count == programs
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    found = offsets.new_empty(count, 2)
    note_tiles[(count,)](found, offsets, len(lengths), tiles_per_sequence, 16)
    working = [(sequence, start) for sequence, start in found.tolist() if start < lengths[sequence]]
    assert working == [(sequence, start) for sequence, length in enumerate(lengths) for start in range(0, length, 16)]


def test_limits_past_the_first_load_of_them_are_counted():
    assert_matches_reference(case_of([Visibility(3, [0] * 520 + [2] * 140)], heads=1))


def test_blind_queries_and_unseen_keys_get_exact_zeros():
    out, d_query, d_key, d_value = run_case(triton_attention, case_of([Visibility(140, [0, 0, 5])]))
    assert not any(part.any() for part in (out[:2], d_query[:2], d_key[5:], d_value[5:]))
    assert out[2].all()


@pytest.mark.parametrize("radius", [None, 2])
def test_a_sequence_reads_nothing_of_its_neighbours(radius):
    case = case_of([Visibility(5, [5] * 5)] * 3, head_size=48, heads=1, radius=radius)
    expected = [result[5:10] for result in run_case(triton_attention, case)]
    for tensor in (case.query, case.key, case.value, case.grad_out):
        tensor[:5] = tensor[10:] = torch.nan
    assert_same([result[5:10] for result in run_case(triton_attention, case)], expected)


def test_scores_far_from_zero_stay_finite():
    case = case_of(SMALL[:1], heads=1)
    for sign in (1, -1):
        extreme = case._replace(query=case.query.abs() * 100 * sign, key=case.key.abs())
        assert all(result.isfinite().all() for result in run_case(triton_attention, extreme))


def test_any_layout_gives_the_same_bits():
    case = case_of(SMALL)
    case = case._replace(grad_out=torch.ones_like(case.grad_out))
    rearranged = case._replace(
        query=case.query.transpose(0, 1).contiguous().transpose(0, 1),
        key=shifted(case.key),
        value=case.value.transpose(1, 2).contiguous().transpose(1, 2),
        varlen=case.varlen._replace(limits=case.varlen.limits.repeat_interleave(2)[::2], max_seqlen_q=200),
        seeds=case.seeds._replace(site_seeds=case.seeds.site_seeds.repeat(1, 3)[:, :20]),
        grad_out=torch.ones((), device=DEVICE).expand_as(case.query),
    )
    assert_same(run_case(triton_attention, rearranged), run_case(triton_attention, case))


@pytest.mark.parametrize(("name", "radius"), [("key", None), ("query", 1)])
def test_offsets_past_32_bits(name, radius):
    case = case_of([Visibility(3, [3] * 3)], dtype=torch.float16, heads=1, radius=radius)
    try:  # 4 GB of addresses, of which three pages are touched
        spread = case.key.new_empty_strided(case.key.shape, (2**30, 16, 1)).copy_(getattr(case, name))
    except RuntimeError:
        pytest.skip("4 GB can't be reserved")
    assert_same(run_case(triton_attention, case._replace(**{name: spread})), run_case(triton_attention, case))


@pytest.mark.parametrize(("dropout", "radius"), [pytest.param(0, None, marks=pytest.mark.slow), (0.2, 2)])
def test_compiles_into_one_graph(dropout, radius):
    case = case_of(SMALL[:1], dropout=dropout, heads=1, radius=radius)
    compiled = torch.compile(triton_attention, fullgraph=True, backend="aot_eager")
    assert_same(run_case(compiled, case), run_case(triton_attention, case))


@pytest.mark.slow
@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter can't run a loop under numpy 2.4 or later",
)
def test_interpreter_can_be_chosen_after_triton_is_imported():
    script = """
import os, sys, torch
from megabpdec_kernels.attention.check import Visibility, check_case, make_case
assert "triton" not in sys.modules, "the check must work where Triton isn't installed"
import triton.language
os.environ["TRITON_INTERPRET"] = "1"
from megabpdec_kernels.attention.triton_attention import triton_attention
print(check_case(triton_attention, make_case([Visibility(3, [1, 3])], 16, torch.float32, "cpu", 0.1)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "0"})
    assert float(printed) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: case_of(SMALL, head_size=15), "head sizes from 16 to 128, not 15"),
        (lambda: case_of(SMALL, head_size=129), "head sizes from 16 to 128, not 129"),
        (lambda: case_of(SMALL, dtype=torch.float64), "not torch.float64"),
        (lambda: case_of(SMALL)._replace(key=case_of(SMALL).key.half()), "key must be torch.float32"),
        (lambda: case_of(SMALL)._replace(value=case_of(SMALL).value[1:]), r"value must be .* \[12, 2, 16\]"),
        (lambda: case_of(SMALL)._replace(varlen=case_of(SMALL[:1]).varlen), r"limits must be .* \[7\]"),
        (lambda: case_of(SMALL)._replace(seeds=case_of(SMALL, heads=1).seeds), "site_seeds must be"),
        (lambda: with_long_order(case_of(SMALL, radius=1)), "order must be torch.int32"),
    ],
)
def test_refuses_what_it_cannot_compute(case, message):
    with pytest.raises(ValueError, match=message):
        run_case(triton_attention, case())


@pytest.mark.parametrize(("interpreted", "message"), [(True, "bf16 wrongly"), (False, "TRITON_INTERPRET=1")])
def test_refuses_bf16_without_a_gpu(monkeypatch, interpreted, message):
    monkeypatch.setattr(launch, "INTERPRETED", interpreted)
    with pytest.raises(ValueError, match=message):
        check_attention(triton_attention, 64, torch.bfloat16, torch.device("cpu"), 0)


def test_refuses_gpus_before_ampere():
    with pytest.raises(ValueError, match="sm_80 or later, not sm_75"):
        choose_tiling(75, torch.float16, 64)
