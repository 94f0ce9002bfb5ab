import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megabpdec_kernels import cross_entropy
from megabpdec_kernels.cross_entropy import SoftTargets, linear_cross_entropy, reference_cross_entropy
from tests.jobs import slow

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


def soft_targets(rows, words, dtype=torch.float64, kl_weight=0.3, temperature=2.5):
    """A teacher of another width. With several words, it gives the last third no probability."""
    generator = torch.Generator().manual_seed(words)
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in ((rows, 12), (words, 12), (words,)))
    bias[words - words // 3 :] = -torch.inf
    return SoftTargets(*(tensor.to(DEVICE, dtype) for tensor in (hidden, weight, bias)), kl_weight, temperature)


def dense_distillation(hidden, weight, bias, labels, counted, soft):
    scores, temperature = reference_cross_entropy(hidden, weight, bias, labels, counted), soft.temperature
    teacher = (F.linear(*(tensor.double() for tensor in soft[:3])) / temperature).softmax(1)
    student = (F.linear(hidden, weight, bias) / temperature).log_softmax(1)
    divergence = (F.kl_div(student, teacher, reduction="none").sum(1) * counted).sum()
    return scores._replace(total=(1 - soft.kl_weight) * scores.total + soft.kl_weight * temperature**2 * divergence)


@given(
    rows=st.integers(1, 60),
    words=st.integers(1, 70),
    kl_weight=st.sampled_from([0, 0.3, 1]),
    temperature=st.sampled_from([0.5, 1, 4]),
)
def test_distillation_equals_pytorchs_own(rows, words, kl_weight, temperature):
    *case, counted = problem(rows, words)
    case.append(counted * torch.linspace(0.5, 2, rows, device=DEVICE))
    soft = soft_targets(rows, words, torch.float64, kl_weight, temperature)
    expected = results(dense_distillation, *case, soft=soft)
    torch.testing.assert_close(results(linear_cross_entropy, *case, soft=soft), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "fused"),
    [(torch.bfloat16, 2e-2, False), (torch.float16, 3e-3, False), slow(torch.bfloat16, 2e-2, True)],
)
def test_distillation_in_half_precision(dtype, tolerance, fused):
    case, soft = problem(48, 70, dtype), soft_targets(48, 70, dtype)
    exact = results(dense_distillation, *(tensor.double() for tensor in case[:3]), *case[3:], soft=soft)
    for found, expected in zip(results(linear_cross_entropy, *case, soft=soft, fused=fused), exact, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("soft", [None, soft_targets(64, 500)], ids=["labels", "teacher"])
def test_only_a_chunk_of_logits_ever_exists(soft):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **(options or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Watch():
        results(linear_cross_entropy, *problem(64, 500), soft=soft)
    assert max(sizes) == 16 * 500


def test_a_cpu_takes_the_log_sum_exp_in_pieces_to_the_same_bits(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_LSE_ELEMENTS", 1000)
    logits = torch.randn(37, 301, generator=torch.Generator().manual_seed(0))
    assert torch.equal(cross_entropy._logsumexp(logits), logits.logsumexp(1))
