"""Relative terms on the CPU, in PyTorch and in each build of the C++ kernel, against the reference in float64."""

from itertools import combinations

import pytest
import torch

from megabpdec_kernels.attention.check import AWKWARD, TABLES, TOLERANCES, Visibility, check_case, make_case, run_case
from megabpdec_kernels.attention.cpu_attention import cpu_attention
from megabpdec_kernels.attention.torch_attention import torch_attention
from tests.kernels.test_cpu_attention import CPU, PATHS, TYPES

SUBSETS = [subset for count in (1, 2, 3) for subset in combinations(TABLES, count)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("terms", SUBSETS, ids="+".join)
def test_any_subset_of_the_terms(path, terms):
    case = make_case(AWKWARD, 11, TYPES[path], CPU, 0.2, terms=terms)
    assert check_case(PATHS[path], case) < TOLERANCES[TYPES[path]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("head_size", "reach"), [(24, 400), (1, 9), (5, 0)])
def test_repeated_positions_and_buckets_in_any_order_with_strided_tables(path, head_size, reach):
    case = make_case(AWKWARD, head_size, TYPES[path], CPU, 0, terms=TABLES)
    generator, relative = torch.Generator().manual_seed(1), case.relative

    def integers(low, high, count):
        return torch.randint(low, high, (count,), generator=generator, dtype=torch.int32)

    relative = relative._replace(
        query_positions=integers(-20, 200, len(case.query)),
        key_positions=integers(-20, 200, len(case.key)),
        buckets=integers(0, len(relative.bias), 2 * reach + 1),
    )
    case = case._replace(relative=relative).with_tensors(lambda tensor: torch.stack([tensor] * 2, 1)[:, 1])
    assert check_case(PATHS[path], case) < TOLERANCES[TYPES[path]]


@pytest.mark.parametrize("path", PATHS)
def test_a_window_over_several_segments_with_unscaled_scores(path):
    batch = [Visibility(600, [530] * 600), *AWKWARD[1:]]
    case = make_case(batch, 4, TYPES[path], CPU, 0.2, radius=21, terms=TABLES)._replace(softmax_scale=1.0)
    assert check_case(PATHS[path], case) < TOLERANCES[TYPES[path]]


@pytest.mark.parametrize("attend", [torch_attention, cpu_attention])
def test_half_precision_sums_the_gradients_of_a_bucket_in_fp32(attend):
    case = make_case([Visibility(90, [80] * 90)] * 3, 8, torch.bfloat16, CPU, 0, terms=TABLES, reach=4)
    assert check_case(attend, case) < TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("radius", [None, 11])
def test_the_thread_count_changes_no_bit(radius):
    case = make_case(AWKWARD * 3, 16, torch.float32, CPU, 0.1, heads=5, radius=radius, terms=TABLES)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(run_case(cpu_attention, case))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


def test_a_batch_without_queries_gives_the_tables_no_gradient():
    case = make_case([Visibility(5, [])], 8, torch.float32, CPU, 0, terms=TABLES)
    assert not any(tensor.any() for tensor in run_case(cpu_attention, case))


def test_the_compiler_is_told_the_right_shapes():
    case = make_case(AWKWARD, 8, torch.float32, CPU, 0.1, terms=["bias", "p2c"])
    # This mode runs the operators on fake tensors too, and compares shapes, strides and dtypes.
    with torch._subclasses.CrossRefFakeMode(only_check_ops_with_meta=False):
        expected = run_case(cpu_attention, case)
    found = run_case(torch.compile(cpu_attention, backend="aot_eager", fullgraph=True), case)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("buckets", lambda buckets: buckets + 1, "a bucket must be a row"),
        ("buckets", lambda buckets: buckets - 1, "a bucket must be a row"),
        ("buckets", lambda buckets: buckets[1:], "from -reach to reach"),
        ("key_positions", lambda positions: positions[1:], "a position for each"),
        ("query_positions", lambda positions: positions + 2**30, "within 2\\^30"),
        ("queries", lambda table: table[1:], "equally many buckets"),
        ("bias", lambda table: table[:, 1:], "the queries' heads"),
        ("keys", lambda table: table[0], "the other tables three"),
    ],
)
def test_terms_that_would_read_out_of_bounds_are_refused(field, change, message):
    case = make_case([Visibility(3, [3, 3])], 8, torch.float32, CPU, 0, terms=TABLES)
    relative = case.relative._replace(**{field: change(getattr(case.relative, field))})
    with pytest.raises(ValueError, match=message):
        run_case(cpu_attention, case._replace(relative=relative))


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf])
def test_the_softmax_scale_must_be_positive(scale):
    with pytest.raises(ValueError, match="softmax scale"):
        cpu_attention(*make_case([Visibility(3, [3])], 8, torch.float32, CPU, 0)[:5], scale)
