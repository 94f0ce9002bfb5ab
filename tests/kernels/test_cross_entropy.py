import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megabpdec_kernels import cross_entropy
from megabpdec_kernels.cross_entropy import linear_cross_entropy, reference_cross_entropy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_entropy, "MAX_CHUNK_ROWS", 16)
        yield


def problem(rows, words, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rows)
    floats = [torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, 8), (words, 8), (words,))]
    labels = torch.randint(words, (rows,), generator=generator)
    labels[torch.rand(rows, generator=generator) < 0.3] = -100
    return [tensor.to(DEVICE) for tensor in (*floats, labels, labels >= 0)]


def results(function, hidden, weight, bias, labels, counted, **options):
    leaves = [tensor.clone().requires_grad_() for tensor in (hidden, weight, bias)]
    scores = function(*leaves, labels, counted, **options)
    return [scores.total, scores.losses, *torch.autograd.grad(scores.total * 0.377, leaves)]


@given(rows=st.integers(1, 60), words=st.integers(1, 70))
def test_any_shape_equals_pytorchs_own(rows, words):
    hidden, weight, bias, labels, _ = case = problem(rows, words)
    torch.testing.assert_close(results(linear_cross_entropy, *case), results(reference_cross_entropy, *case))
    with torch.no_grad():
        scores = linear_cross_entropy(*case)
    torch.testing.assert_close(scores, reference_cross_entropy(*case))
    torch.testing.assert_close(scores.total, F.cross_entropy(F.linear(hidden, weight, bias), labels, reduction="sum"))


def assert_near_float64(dtype, tolerance, **options):
    case = problem(48, 70, dtype)
    exact = results(reference_cross_entropy, *(tensor.double() for tensor in case[:3]), *case[3:])
    for found, expected in zip(results(linear_cross_entropy, *case, **options), exact, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_padding_in_half_precision_gets_no_probability(dtype, tolerance):
    assert_near_float64(dtype, tolerance)


@pytest.mark.slow
def test_fused_passes_give_the_same():
    assert_near_float64(torch.bfloat16, 2e-2, fused=True)


def test_only_a_chunk_of_logits_ever_exists():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **(options or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Watch():
        results(linear_cross_entropy, *problem(64, 500))
    assert max(sizes) == 16 * 500
