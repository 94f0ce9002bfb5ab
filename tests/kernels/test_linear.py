"""The C++ matmul for each instruction set that this CPU has, and the linear layer on top of it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megabpdec_kernels.instruction_sets import CUSTOM_MATMULS, INSTRUCTION_SETS
from megabpdec_kernels.linear import cpu_matmul, linear, matmul_into

LAYOUTS = {
    "by rows": lambda matrix: matrix,
    "by columns": lambda matrix: matrix.T.contiguous().T,
    "among NaNs": lambda matrix: F.pad(matrix, (1, 2, 1, 2), value=torch.nan)[1:-2, 1:-2],
    "by columns among NaNs": lambda matrix: LAYOUTS["among NaNs"](matrix.T.contiguous()).T,
    "with gaps": lambda matrix: torch.stack([matrix, matrix], -1)[..., 0],
    "one row repeated": lambda matrix: matrix[:1].expand(matrix.shape),
}
layouts, sizes = st.sampled_from(list(LAYOUTS)), st.integers(1, 70)


def whole_numbers(dtype, *shapes):
    """Their sums are exact in fp32, so a result must be float64's, rounded once."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-9, 10, shape, generator=generator).to(dtype) for shape in shapes]


@pytest.fixture(params=INSTRUCTION_SETS)
def dtype(request, monkeypatch):
    """One that the layer gives to C++, whoever made this CPU."""
    monkeypatch.setitem(CUSTOM_MATMULS, INSTRUCTION_SETS[request.param], request.param)
    return INSTRUCTION_SETS[request.param]


@pytest.mark.parametrize("kernel", INSTRUCTION_SETS)
@given(rows=sizes, depth=sizes, columns=sizes, of_left=layouts, of_right=layouts, has_bias=st.booleans())
def test_any_small_matmul_in_any_layout(kernel, rows, depth, columns, of_left, of_right, has_bias):
    left, right, bias = whole_numbers(INSTRUCTION_SETS[kernel], (rows, depth), (depth, columns), (columns,))
    left, right, frame = LAYOUTS[of_left](left), LAYOUTS[of_right](right), left.new_zeros(rows + 1, columns + 1)
    cpu_matmul(kernel, frame[:-1, :-1], left, right, bias if has_bias else None)
    expected = left.double() @ right.double() + bias * has_bias
    assert torch.equal(frame, F.pad(expected, (0, 1, 0, 1)).to(frame.dtype))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(4200, 1600, 3), (3, 3201, 3300), (37, 5, 401)])
def test_several_blocks_add_up(dtype, rows, depth, columns):
    left, right, out = whole_numbers(dtype, (rows, depth), (depth, columns), (rows, columns))
    expected = out.float() + left.float() @ right.float()
    matmul_into(out, left, right, accumulate=True)
    assert torch.equal(out, expected.to(dtype))


def test_the_thread_count_changes_no_bit(dtype):
    left, right = torch.randn(70, 1601).to(dtype), torch.randn(1601, 90).to(dtype)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3, 4, threads):
        torch.set_num_threads(count)
        results.append(linear(left, right.T))
    assert all(torch.equal(result, results[0]) for result in results)


def results_of(function, *inputs):
    *leaves, grad_out = inputs
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad_out)]


@pytest.mark.parametrize("rows", [0, 1, 19])
@pytest.mark.parametrize("bias", [[], [(7,)]])
def test_the_layer_and_its_gradients_equal_pytorchs(dtype, rows, bias):
    inputs = whole_numbers(dtype, (rows, 33), (7, 33), *bias, (rows, 7))
    expected = results_of(F.linear, *(tensor.double() for tensor in inputs))
    torch.testing.assert_close(results_of(linear, *inputs), [each.to(dtype) for each in expected], rtol=0, atol=0)


@pytest.mark.slow
def test_the_layer_is_one_graph(monkeypatch):
    monkeypatch.setitem(CUSTOM_MATMULS, torch.float32, "portable")
    inputs = whole_numbers(torch.float32, (19, 33), (7, 33), (7,), (19, 7))
    compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results_of(compiled, *inputs), results_of(F.linear, *inputs), rtol=0, atol=0)


def test_matrices_that_would_be_read_out_of_bounds_are_refused():
    square = torch.ones(4, 4)
    with pytest.raises(ValueError, match="shapes"):
        cpu_matmul("portable", square.clone(), square, square[:3], None)
    with pytest.raises(ValueError, match="type"):
        cpu_matmul("portable", square.clone(), square, square.bfloat16(), None)
