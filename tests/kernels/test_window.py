"""Sliding windows: the ranges against a dense mask made from positions, and the CPU kernels against the reference."""

import random
from itertools import pairwise

import pytest
import torch

from megabpdec_kernels.attention import with_window
from megabpdec_kernels.attention.check import TOLERANCES, Visibility, check_case, make_case
from megabpdec_kernels.attention.cpu_attention import cpu_attention
from megabpdec_kernels.attention.reference import reference_attention
from tests.kernels.test_cpu_attention import CPU, PATHS, TYPES


def random_sequence(rng, max_length):
    """The positions of a sequence's keys, and each query's position and key limit, in one of the batch's layouts."""
    length = rng.choice([0, 1, 2, *rng.choices(range(max_length), k=6)])
    positions = list(range(length))
    layout = rng.choice(["hidden", "hidden", "prefix", "backward", "padding"])
    if layout == "hidden":
        hidden = rng.sample(positions, rng.randint(0, length))
        positions, limits = sorted(set(positions) - set(hidden)) + hidden, [length - len(hidden)] * length
    elif layout == "padding":
        positions, limits = [0] * length, [0] * length
    else:
        prefix = rng.choice([0, rng.randint(0, length)])
        limits = [max(prefix, slot + 1) for slot in range(length)]
        positions = positions[::-1] if layout == "backward" else positions
    share = rng.choice([1, 1, 0.3])  # below 1, only the targets are queries
    return positions, [query for query in zip(positions, limits, strict=True) if rng.random() < share]


def random_case(seed, max_length, head_size=1, dtype=torch.float64, dropout=0):
    """A batch with a window, and the dense mask that it stands for."""
    rng = random.Random(seed)
    sequences = [random_sequence(rng, max_length) for _ in range(rng.randint(1, 5))]
    radius = rng.choice([0, 1, 3, 11, 64, 10**12])
    visibilities = [Visibility(len(keys), [limit for _, limit in queries]) for keys, queries in sequences]
    case = make_case(visibilities, head_size, dtype, CPU, dropout)
    query_positions = torch.tensor([position for _, queries in sequences for position, _ in queries]).int()
    key_positions = torch.tensor([position for keys, _ in sequences for position in keys]).int()
    under_limit = torch.block_diag(
        *(torch.arange(keys) < torch.tensor(limits)[:, None] for keys, limits in visibilities)
    )
    mask = under_limit & ((query_positions[:, None] - key_positions).abs() <= min(radius, max_length))
    return case._replace(varlen=with_window(case.varlen, query_positions, key_positions, radius)), mask


def test_the_ranges_are_the_dense_mask():
    for seed in range(300):
        case, mask = random_case(seed, max_length=30)
        varlen, window = case.varlen, case.varlen.window
        assert all(tensor.dtype == torch.int32 for tensor in window)
        bounds = zip(pairwise(varlen.cu_seqlens_q.tolist()), pairwise(varlen.cu_seqlens_k.tolist()), strict=True)
        for queries, keys in ((slice(*queries), slice(*keys)) for queries, keys in bounds):
            order = window.order[queries]
            assert sorted(order.tolist()) == list(range(queries.start, queries.stop)), seed
            assert (window.ends[queries] <= varlen.limits[order]).all(), seed
            assert_ranges_match(window.starts[queries], window.ends[queries], mask[order, keys], seed)
            assert_ranges_match(window.query_starts[keys], window.query_ends[keys], mask[order, keys].T, seed)


def assert_ranges_match(starts, ends, mask, seed):
    columns = torch.arange(mask.shape[1])
    assert torch.equal((starts[:, None] <= columns) & (columns < ends[:, None]), mask), seed
    assert ((starts >= 0) & (starts <= ends) & (ends <= len(columns))).all(), seed
    assert (starts.diff() >= 0).all() and (ends.diff() >= 0).all(), seed


def test_the_reference_attends_under_the_dense_mask():
    for seed in range(20):
        (query, key, value, varlen, *_), mask = random_case(seed, max_length=30)
        probs = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
        expected = torch.einsum("hqk,khd->qhd", probs, value)
        torch.testing.assert_close(reference_attention(query, key, value, varlen, None), expected)


@pytest.mark.parametrize("path", PATHS)
def test_kernels_match_the_reference(path):
    for seed in range(16):
        rate = [0, 0.3][seed // 4 % 2]
        case, _ = random_case(seed, [20, 20, 330, 1300][seed % 4], [7, 16, 40][seed % 3], TYPES[path], rate)
        assert check_case(PATHS[path], case) < TOLERANCES[TYPES[path]]


@pytest.mark.parametrize("radius", [0, 40, 700])
def test_gradients_carry_over_between_the_segments_of_a_long_sequence(radius):
    case = make_case([Visibility(1200, [1200] * 1100)], 8, torch.float32, CPU, 0.1)
    query_positions = torch.cat([torch.arange(50, 562), torch.arange(612, 1200)])  # with a gap after the first segment
    varlen = with_window(case.varlen, query_positions, torch.arange(1200), radius)
    assert check_case(cpu_attention, case._replace(varlen=varlen)) < TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    ("field", "values"), [("order", [0, 2]), ("starts", [-1, 0]), ("starts", [1, 0]), ("starts", [0, 3])]
)
def test_a_window_that_would_read_out_of_bounds_is_refused(field, values):
    case = make_case([Visibility(2, [2, 2])], 8, torch.float32, CPU, 0)
    varlen = with_window(case.varlen, torch.arange(2), torch.arange(2), radius=1)
    window = varlen.window._replace(**{field: torch.tensor(values).int()})
    with pytest.raises(ValueError, match="window"):
        cpu_attention(*case[:3], varlen._replace(window=window), None)
