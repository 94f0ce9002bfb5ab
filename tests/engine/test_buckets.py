"""Flat buffers, for any sizes and any number of ranks."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.engine.grad_reducer import Bucket


@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6), ranks=st.integers(1, 7))
def test_each_element_has_one_owner_who_finds_its_weight_and_its_gradient(sizes, ranks):
    values, found = torch.arange(1.0, sum(sizes) + 1).split(sizes), [torch.zeros(size) for size in sizes]
    for rank in range(ranks):
        parameters = [nn.Parameter(torch.empty(size)) for size in sizes]
        bucket = Bucket(parameters, ParallelGroup(rank, list(range(ranks)), None), torch.float32, torch.device("cpu"))
        for parameter, value in zip(parameters, values, strict=True):
            assert parameter.data_ptr() % 16 == 0
            parameter.data.copy_(value)
            parameter.grad = -value
        assert torch.equal(bucket.take_gradients(), -bucket.weights)
        for whole, shard_range in zip(found, bucket.shard_ranges(offset=0), strict=True):
            whole[shard_range.in_parameter] += bucket.weight_shard[shard_range.in_shard]
    assert torch.equal(torch.cat(found), torch.cat(values))
