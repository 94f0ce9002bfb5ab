"""Relative terms in the Triton kernels: on a GPU when there is one, and otherwise in Triton's interpreter."""

from itertools import combinations

import pytest
import torch

from megabpdec_kernels.attention.check import TABLES, TOLERANCES, Visibility, check_attention, make_case, run_case
from megabpdec_kernels.attention.fused import launch
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling
from megabpdec_kernels.attention.triton_attention import triton_attention, with_tiles
from tests.jobs import rare
from tests.kernels.test_triton_attention import (
    DEVICE,
    PATTERNS,
    RUNNABLE_DTYPES,
    SMALL,
    assert_matches_reference,
    assert_same,
)

SUBSETS = [subset for count in (1, 2, 3) for subset in combinations(TABLES, count)]
IN_SMALL_TILES = with_tiles(None, None, Tiling(Tiles(16, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 32, 4, 2)))


def case_of(sequences, head_size=16, dtype=torch.float32, dropout=0.2, heads=2, radius=None, terms=TABLES, reach=4):
    return make_case(sequences, head_size, dtype, DEVICE, dropout, heads, radius, terms, reach)


def with_relative(case, **changes):
    return case._replace(relative=case.relative._replace(**changes))


@pytest.mark.parametrize("dtype", [rare(dtype) for dtype in RUNNABLE_DTYPES], ids=str)
def test_passes_the_first_use_check(dtype):
    windows = not launch.INTERPRETED  # which is slow
    assert check_attention(triton_attention, 64, dtype, DEVICE, 0.1, windows, TABLES) <= TOLERANCES[dtype]


@pytest.mark.parametrize("terms", SUBSETS, ids="+".join)
def test_any_subset_of_the_terms(terms):
    assert_matches_reference(case_of(SMALL[:1], terms=terms))


@pytest.mark.parametrize(("dtype", "radius", "reach"), [(torch.float32, None, 9), (torch.float16, 11, 60)], ids=str)
def test_repeated_positions_and_buckets_in_any_order_across_small_tiles(dtype, radius, reach):
    batch = [Visibility(2, [1, 2]), Visibility(37, [33] * 35) if radius else Visibility(37, range(35))]
    case, generator = case_of(batch, 24, dtype, heads=1, radius=radius, reach=12), torch.Generator().manual_seed(1)

    def integers(low, high, count):
        return torch.randint(low, high, (count,), generator=generator, dtype=torch.int32).to(DEVICE)

    case = with_relative(
        case,
        query_positions=integers(-5, 30, len(case.query)),
        key_positions=integers(-5, 30, len(case.key)),
        buckets=integers(0, len(case.relative.bias), 2 * reach + 1),
    )
    assert_matches_reference(case.with_tensors(lambda tensor: torch.stack([tensor] * 2, 1)[:, 1]), IN_SMALL_TILES)


@pytest.mark.parametrize("pattern", ["empty sequences", "no queries at all", "no keys at all"])
def test_empty_sequences(pattern):
    assert_matches_reference(case_of(PATTERNS[pattern], heads=1))


def test_unscaled_scores_and_a_bias_that_would_overflow_an_exponential():
    case = case_of(SMALL[:1], heads=1, terms=["bias"])._replace(softmax_scale=1.0)
    expected = run_case(triton_attention, case)
    assert_matches_reference(case)
    shifted = run_case(triton_attention, with_relative(case, bias=case.relative.bias + 200))
    torch.testing.assert_close(shifted, expected, rtol=1e-3, atol=1e-3)


def test_the_fixed_point_sums_follow_any_loss_scale():
    case = case_of(SMALL[:1], heads=1)
    _, *expected = run_case(triton_attention, case)
    for scale in (2.0**-50, 2.0**60):
        _, *gradients = run_case(triton_attention, case._replace(grad_out=case.grad_out * scale))
        assert_same([gradient / scale for gradient in gradients], expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in the interpreter
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_reaches_every_table(value):
    case = case_of(SMALL[:1], dtype=torch.float16, heads=1)
    case.grad_out[-1, 0, 0] = value
    assert not any(gradient.isfinite().all() for gradient in run_case(triton_attention, case)[-len(TABLES) :])


@pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter runs its programs in one order")
def test_the_order_of_the_atomics_changes_no_bit():
    case = case_of([Visibility(512, [435] * 512)] * 8, 64, torch.bfloat16, heads=12, reach=128)
    expected = run_case(triton_attention, case)
    for _ in range(5):
        assert_same(run_case(triton_attention, case), expected)


@pytest.mark.slow
def test_compiles_into_one_graph():
    case = case_of(SMALL[:1], 24, heads=1)
    compiled = torch.compile(triton_attention, fullgraph=True, backend="aot_eager")
    assert_same(run_case(compiled, case), run_case(triton_attention, case))


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("buckets", lambda buckets: buckets[1:], r"buckets must be torch.int32 \[9\]"),
        ("key_positions", lambda positions: positions[1:], r"key_positions must be .* \[12\]"),
        ("query_positions", torch.Tensor.long, "query_positions must be torch.int32"),
        ("queries", lambda table: table[1:], "relative.queries must be"),
        ("keys", torch.Tensor.half, "relative.keys must be torch.float32"),
        ("bias", lambda table: table[:, 1:], "relative.bias must be"),
        ("bias", lambda table: table[:1].expand(2**27, -1), "to be below 2\\^31"),
    ],
)
def test_refuses_terms_that_would_be_read_out_of_bounds(field, change, message):
    case = case_of(SMALL)
    with pytest.raises(ValueError, match=message):
        run_case(triton_attention, with_relative(case, **{field: change(getattr(case.relative, field))}))


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_refuses_a_softmax_scale_that_is_not_positive_and_finite(scale):
    with pytest.raises(ValueError, match="softmax scale"):
        run_case(triton_attention, case_of(SMALL)._replace(softmax_scale=scale))
