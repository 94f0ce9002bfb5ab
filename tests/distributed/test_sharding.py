import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.config.schema import ParallelConfig
from megabpdec.distributed.parallel_dims import ParallelGroup, check_parallel_dims
from megabpdec.distributed.pipeline import partition_layers
from megabpdec.distributed.tensor_parallel import Sharding, take_shard
from megabpdec.errors import UserError
from megabpdec.model.architecture import new_architecture
from megabpdec.model.flops import forward_flops
from megabpdec.training.dataloader import MicroBatchSampler

BASE = load_config("bpdec-base")
ARCHITECTURE = new_architecture(BASE, 30522, 0)


@given(size=st.integers(1, 40), parts=st.integers(1, 3), ranks=st.integers(1, 8))
def test_shards_tile_each_part_in_order(size, parts, ranks):
    whole = torch.arange(parts * size)
    shards = [
        take_shard(whole, Sharding(0, parts), ParallelGroup(rank, list(range(ranks)), None)) for rank in range(ranks)
    ]
    assert torch.equal(torch.cat([shard.view(parts, len(shard) // parts) for shard in shards], 1).flatten(), whole)
    assert max(map(len, shards)) - min(map(len, shards)) <= parts


@given(rows=st.integers(1, 100), ranks=st.integers(1, 9), most=st.integers(1, 20))
def test_every_row_is_dealt_once_and_ranks_take_equally_many_turns(rows, ranks, most):
    samples = range(1000, 1000 + rows)
    hands = [MicroBatchSampler.evenly(rows, rank, ranks, most, 1, False).share(samples) for rank in range(ranks)]
    assert sorted(sample for hand in hands for part in hand for sample in part) == list(samples)
    assert {len(hand) for hand in hands} == {-(-rows // (ranks * most))}
    assert all(len(part) <= most for hand in hands for part in hand)


@given(costs=st.lists(st.integers(1, 20), min_size=4, max_size=9), stages=st.integers(1, 4))
def test_no_other_cut_has_a_faster_slowest_stage(costs, stages):
    named = {str(index): cost for index, cost in enumerate(costs)}
    layers = partition_layers(named, stages)
    assert [name for stage in layers for name in stage] == ["embeddings", *named]
    best = min(
        max(sum(costs[start:end]) for start, end in itertools.pairwise([0, *cuts, len(costs)]))
        for cuts in itertools.combinations(range(1, len(costs)), stages - 1)
    )
    assert max(sum(named.get(name, 0) for name in stage) for stage in layers) == best


def test_a_cut_can_fall_inside_the_decoder():
    assert partition_layers(forward_flops(ARCHITECTURE, BASE), 14)[-2:] == [["decoder.0"], ["decoder.1", "head"]]


@pytest.mark.parametrize(
    ("settings", "ranks", "cause"),
    [
        ({"tensor": 8}, 8, "12 heads"),
        ({"pipeline": 16}, 16, "more stages than the model's 14 layers"),
        ({"tensor": 2, "pipeline": 2}, 2, "multiple of 4 ranks, but the job has 2"),
        ({"tensor": 2}, 1, "the job has 1"),
        ({"pipeline": 2, "zero": 2}, 4, "parallel.zero=2"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(settings, ranks, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        check_parallel_dims(ParallelConfig(**settings), ARCHITECTURE, ranks)
    suggested = str(refusal.value).rpartition(": ")[2].split()
    check_parallel_dims(load_config("bpdec-base", suggested).parallel, ARCHITECTURE, ranks)
