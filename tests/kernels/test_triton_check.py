"""The check that guards the kernel's first use, tried on attentions with known faults."""

from functools import partial

import pytest
import torch

from megabpdec_kernels.attention.check import TABLES, TOLERANCES, Case, KernelMismatch, check_attention
from megabpdec_kernels.attention.reference import reference_attention

CPU = torch.device("cpu")


def rounded_once(query, key, value, varlen, seeds, scale=None, relative=None):
    exact = Case(query, key, value, varlen, seeds, None, scale, relative).with_tensors(torch.Tensor.double)
    return reference_attention(*exact[:5], scale, exact.relative).to(query.dtype)


def one_key_too_many(query, key, value, varlen, seeds, *_):
    limits = varlen.limits + (varlen.limits > 128)
    return rounded_once(query, key, value, varlen._replace(limits=limits), seeds)


def heads_share_dropout(query, key, value, varlen, seeds, *_):
    return rounded_once(query, key, value, varlen, seeds._replace(site_seeds=seeds.site_seeds[:1]))


def halved_key_gradient(query, key, value, varlen, seeds, *_):
    return rounded_once(query, (key + key.detach()) / 2, value, varlen, seeds)


def nan_for_blind_queries(query, key, value, varlen, seeds, *_):
    return rounded_once(query, key, value, varlen, seeds) / (varlen.limits > 0)[:, None, None]


def window_one_key_short(query, key, value, varlen, seeds, *_):
    if window := varlen.window:
        varlen = varlen._replace(window=window._replace(starts=window.starts + (window.starts > 0)))
    return rounded_once(query, key, value, varlen, seeds)


def queries_in_batch_order(query, key, value, varlen, seeds, *_):
    if window := varlen.window:
        varlen = varlen._replace(window=window._replace(order=window.order.sort().values))
    return rounded_once(query, key, value, varlen, seeds)


def default_scale(*arguments):
    return rounded_once(*arguments[:5], None, arguments[6])


def one_bucket_too_few(*arguments):
    relative = arguments[6]
    return rounded_once(*arguments[:6], relative._replace(buckets=relative.buckets[3:-3]))


def positions_in_batch_order(*arguments):
    slots = torch.arange(len(arguments[0]), dtype=torch.int32)
    return rounded_once(*arguments[:6], arguments[6]._replace(query_positions=slots))


def one_bucket_without_gradient(field, *arguments):
    table = getattr(arguments[6], field)
    table = torch.cat([table[:9], table[9:10].detach(), table[10:]])
    return rounded_once(*arguments[:6], arguments[6]._replace(**{field: table}))


def ten_bit_queries(query, *rest):
    return rounded_once(query.half().to(query.dtype), *rest)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_accepts_rounding(dtype):
    assert check_attention(rounded_once, 32, dtype, CPU, 0.1) <= torch.finfo(dtype).eps


@pytest.mark.parametrize("attend", [one_key_too_many, heads_share_dropout, halved_key_gradient, nan_for_blind_queries])
def test_catches_faults_at_the_loosest_tolerance(attend):
    with pytest.raises(KernelMismatch, match="is off by"):
        check_attention(attend, 32, torch.bfloat16, CPU, 0.1)


@pytest.mark.parametrize("attend", [window_one_key_short, queries_in_batch_order])
def test_catches_faults_that_only_a_window_shows(attend):
    with pytest.raises(KernelMismatch, match="sliding window"):
        check_attention(attend, 32, torch.bfloat16, CPU, 0.1, windows=True)


@pytest.mark.parametrize("attend", [default_scale, one_bucket_too_few, positions_in_batch_order])
def test_catches_faults_in_relative_terms(attend):
    with pytest.raises(KernelMismatch, match="relative terms bias"):
        check_attention(attend, 16, torch.bfloat16, CPU, 0, terms=["bias"])


@pytest.mark.parametrize("term", TABLES)
def test_catches_a_fault_in_one_row_of_a_tables_gradient(term):
    with pytest.raises(KernelMismatch, match=f"{term} table's gradient"):
        check_attention(partial(one_bucket_without_gradient, TABLES[term]), 16, torch.bfloat16, CPU, 0, terms=[term])


def test_catches_tf32_precision_in_fp32():
    with pytest.raises(KernelMismatch, match=r"torch\.float32 on cpu, head size 32"):
        check_attention(ten_bit_queries, 32, torch.float32, CPU, 0)


def test_names_the_result_that_is_wrong():
    with pytest.raises(KernelMismatch, match="key gradient"):
        check_attention(halved_key_gradient, 32, torch.float32, CPU, 0)


def test_neither_reads_nor_changes_the_callers_state():
    expected = check_attention(reference_attention, 16, torch.float32, CPU, 0.1)
    state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert check_attention(reference_attention, 16, torch.float32, CPU, 0.1) == expected
    assert torch.equal(torch.get_rng_state(), state)
