"""The PyTorch path, and the C++ kernel for each instruction set that this CPU has, against the reference."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megabpdec_kernels.attention.check import AWKWARD, TOLERANCES, Visibility, check_case, make_case, run_case
from megabpdec_kernels.attention.cpu_attention import KERNELS, cpu_attention
from megabpdec_kernels.attention.torch_attention import torch_attention
from megabpdec_kernels.instruction_sets import INSTRUCTION_SETS

CPU = torch.device("cpu")
PATHS = {"PyTorch": torch_attention} | {name: partial(cpu_attention, kernel=name) for name in INSTRUCTION_SETS}
TYPES = {"PyTorch": torch.float32} | INSTRUCTION_SETS

sequences = st.integers(0, 70).flatmap(
    lambda keys: st.builds(Visibility, st.just(keys), st.lists(st.integers(0, keys), max_size=15).map(sorted))
)


@pytest.mark.parametrize("path", PATHS)
@given(batch=st.lists(sequences, min_size=1, max_size=4), head_size=st.integers(1, 70), rate=st.sampled_from([0, 0.3]))
def test_any_small_batch(path, batch, head_size, rate):
    case = make_case(batch, head_size, TYPES[path], CPU, rate)
    assert check_case(PATHS[path], case) < TOLERANCES[TYPES[path]]
    assert not run_case(PATHS[path], case)[0][case.varlen.limits == 0].any()


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        (path, dtype)
        for path in PATHS
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        if TYPES[path] in (torch.float32, dtype)
    ],
)
@pytest.mark.parametrize("rate", [0, 0.1])
def test_several_blocks_of_queries(path, dtype, rate):
    assert check_case(PATHS[path], make_case(AWKWARD, 32, dtype, CPU, rate)) < TOLERANCES[dtype]


@pytest.mark.parametrize("kernel", KERNELS)
def test_large_scores_stay_right_and_a_nan_stays_in_its_own_sequence(kernel):
    case = make_case([Visibility(40, [33] * 7)] * 2, 16, torch.float32, CPU, 0)
    case.query.mul_(30)
    expected = run_case(torch_attention, case)
    torch.testing.assert_close(run_case(PATHS[kernel], case), expected, rtol=1e-3, atol=1e-3)
    case.key[0, 0, 0] = torch.nan
    out, grad_query, *_ = run_case(PATHS[kernel], case)
    assert out[:7, 0].isnan().all() and out[7:].isfinite().all() and grad_query[7:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("radius", [None, 11])
def test_the_thread_count_changes_no_bit(dtype, radius):
    case = make_case(AWKWARD, 64, dtype, CPU, 0.1, heads=5, radius=radius)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(run_case(cpu_attention, case))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


@pytest.mark.parametrize("limits", [[4], [2, 1], [-1]])
def test_limits_that_would_read_out_of_bounds_are_refused(limits):
    with pytest.raises(ValueError, match="limits"):
        run_case(cpu_attention, make_case([Visibility(3, limits)], 8, torch.float32, CPU, 0))
