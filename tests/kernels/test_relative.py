"""Relative terms on the CPU, in PyTorch and in each build of the C++ kernel, against the reference in float64."""

from itertools import combinations

import pytest
import torch

from megabpdec_kernels.attention.check import AWKWARD, TOLERANCES, Visibility, make_case
from megabpdec_kernels.attention.cpu_attention import cpu_attention
from megabpdec_kernels.attention.reference import RelativeTerms, reference_attention
from tests.kernels.test_cpu_attention import CPU, PATHS, TYPES

TABLES = ("bias", "keys", "queries")
SUBSETS = [subset for count in (1, 2, 3) for subset in combinations(TABLES, count)]


def relative_terms(case, tables=TABLES, num_buckets=75, reach=60, shuffled=False):
    """Positions with gaps and repeats. Unless `shuffled`, they mostly rise, so that a block reaches few buckets."""
    generator = torch.Generator().manual_seed(1)

    def positions(cu_seqlens):
        parts = [torch.randint(0, 3, (n,), generator=generator).cumsum(0) - 9 for n in cu_seqlens.diff().tolist()]
        for part in parts:
            unsorted = part if shuffled else part[len(part) * 7 // 8 :]
            unsorted.copy_(unsorted[torch.randperm(len(unsorted), generator=generator)])
        return torch.cat(parts).int()

    if shuffled:
        buckets = torch.randint(num_buckets, (2 * reach + 1,), generator=generator)
    else:  # neighbouring distances share a bucket, as do the last few at each end
        buckets = torch.linspace(-4, num_buckets + 2, 2 * reach + 1).clamp(0, num_buckets - 1)
    heads, head_size = case.query.shape[1:]
    fused = torch.randn(num_buckets, 3, heads, head_size, generator=generator).to(case.query.dtype)
    views = {"bias": fused[:, 0, :, 0], "keys": fused[:, 1], "queries": fused[:, 2]}
    indices = positions(case.varlen.cu_seqlens_q), positions(case.varlen.cu_seqlens_k), buckets.int()
    return RelativeTerms(*indices, **{name: views[name] for name in tables})


def results(attend, case, relative, scale=None, dtype=None):
    """The output and every gradient, by name."""
    inputs = {"query": case.query, "key": case.key, "value": case.value}
    inputs |= {name: getattr(relative, name) for name in TABLES if getattr(relative, name) is not None}
    leaves = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in inputs.items()}
    relative = relative._replace(**{name: leaves.get(name) for name in TABLES})
    out = attend(leaves["query"], leaves["key"], leaves["value"], case.varlen, case.seeds, scale, relative)
    gradients = torch.autograd.grad(out, list(leaves.values()), case.grad_out.to(dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_right(attend, case, relative, scale=None):
    expected = results(reference_attention, case, relative, scale, torch.float64)
    for name, found in results(attend, case, relative, scale).items():
        assert found.dtype == case.query.dtype
        error = (found - expected[name]).abs().max() / expected[name].abs().max()
        assert error < TOLERANCES[found.dtype] / 2, name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tables", SUBSETS, ids="+".join)
def test_any_subset_of_the_tables(path, tables):
    case = make_case(AWKWARD, 11, TYPES[path], CPU, 0.2)
    assert_right(PATHS[path], case, relative_terms(case, tables), scale=0.17)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("head_size", "num_buckets", "reach"), [(24, 37, 400), (1, 70, 9), (5, 1, 0)], ids=["far", "near", "one bucket"]
)
def test_positions_and_buckets_in_any_order(path, head_size, num_buckets, reach):
    case = make_case(AWKWARD, head_size, TYPES[path], CPU, 0, heads=1)
    tables = TABLES if reach else ["queries"]  # with one bucket, the other two have no effect
    assert_right(PATHS[path], case, relative_terms(case, tables, num_buckets, reach, shuffled=True))


@pytest.mark.parametrize("path", PATHS)
def test_a_window_over_several_segments(path):
    batch = [Visibility(600, [530] * 600), *AWKWARD[1:]]
    case = make_case(batch, 4, TYPES[path], CPU, 0.2, radius=21)
    assert_right(PATHS[path], case, relative_terms(case, reach=200), scale=1.0)


@pytest.mark.parametrize("path", ["PyTorch", "C++"])
def test_half_precision_sums_the_gradients_of_a_bucket_in_fp32(path):
    case = make_case([Visibility(90, [80] * 90)] * 3, 8, torch.bfloat16, CPU, 0)
    assert_right(PATHS.get(path, cpu_attention), case, relative_terms(case, num_buckets=4, reach=8))


@pytest.mark.parametrize("radius", [None, 11])
def test_the_thread_count_changes_no_bit(radius):
    case = make_case(AWKWARD * 3, 16, torch.float32, CPU, 0.1, heads=5, radius=radius)
    threads, found = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        found.append(results(cpu_attention, case, relative_terms(case)))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


def test_a_batch_without_queries_gives_the_tables_no_gradient():
    case = make_case([Visibility(5, [])], 8, torch.float32, CPU, 0)
    assert not any(tensor.any() for tensor in results(cpu_attention, case, relative_terms(case)).values())


def test_the_compiler_is_told_the_right_shapes():
    case = make_case(AWKWARD, 8, torch.float32, CPU, 0.1)
    relative = relative_terms(case, ["bias", "queries"])
    # These modes run the operators on fake tensors too, and compare shapes, strides and dtypes.
    with torch._subclasses.CrossRefFakeMode(only_check_ops_with_meta=False):
        expected = results(cpu_attention, case, relative)
    found = results(torch.compile(cpu_attention, backend="aot_eager", fullgraph=True), case, relative)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("buckets", lambda buckets: buckets + 1, "a bucket must be a row"),
        ("buckets", lambda buckets: buckets - 1, "a bucket must be a row"),
        ("buckets", lambda buckets: buckets[1:], "from -reach to reach"),
        ("key_positions", lambda positions: positions[1:], "a position for each"),
        ("query_positions", lambda positions: positions + 2**30 + 9, "within 2\\^30"),
        ("queries", lambda table: table[1:], "equally many buckets"),
        ("bias", lambda table: table[:, 1:], "the queries' heads"),
        ("keys", lambda table: table[0], "the other tables three"),
    ],
)
def test_terms_that_would_read_out_of_bounds_are_refused(field, change, message):
    case = make_case([Visibility(3, [3, 3])], 8, torch.float32, CPU, 0)
    relative = relative_terms(case)
    with pytest.raises(ValueError, match=message):
        results(cpu_attention, case, relative._replace(**{field: change(getattr(relative, field))}))


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf])
def test_the_softmax_scale_must_be_positive(scale):
    with pytest.raises(ValueError, match="softmax scale"):
        cpu_attention(*make_case([Visibility(3, [3])], 8, torch.float32, CPU, 0)[:5], scale)
