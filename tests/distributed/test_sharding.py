"""How tensors, samples and layers are split among the ranks, tested without starting any."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.config.schema import ParallelConfig
from megabpdec.distributed.parallel_dims import ParallelGroup, check_parallel_dims
from megabpdec.distributed.pipeline import partition_layers
from megabpdec.distributed.tensor_parallel import (
    RowParallelLinear,
    Sharding,
    apply_tensor_parallel,
    take_shard,
    tensor_shardings,
)
from megabpdec.errors import UserError
from megabpdec.model import decoders
from megabpdec.model.attention import MLP
from megabpdec.model.decoders import TransformerLayer
from megabpdec.model.flops import flops_per_token
from megabpdec.model.layers import DropoutSite, Linear
from megabpdec.model.model import Model
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.training.dataloader import MicroBatchSampler
from megabpdec_kernels.attention.torch_attention import torch_attention
from tests.models import architecture_for

BASE = load_config("bpdec-base")
ARCHITECTURE = architecture_for(BASE)


@given(unit=st.integers(1, 40), parts=st.sampled_from([(1,), (1, 1), (1, 1, 1), (3, 1, 1)]), ranks=st.integers(1, 8))
def test_shards_tile_each_part_in_order(unit, parts, ranks):
    whole = torch.arange(sum(parts) * unit)
    shards = [
        take_shard(whole, Sharding(0, parts), ParallelGroup(rank, list(range(ranks)), None)) for rank in range(ranks)
    ]
    assert all(torch.equal(shard, shard.sort().values) for shard in shards)
    for part in whole.split([size * unit for size in parts]):
        pieces = [shard[torch.isin(shard, part)] for shard in shards]
        assert torch.equal(torch.cat(pieces), part)
        assert max(map(len, pieces)) - min(map(len, pieces)) <= 1


def test_the_plan_goes_by_a_modules_class_and_not_by_its_name(monkeypatch):
    class LargerLayer(TransformerLayer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.second_feed_forward, self.output = MLP(ARCHITECTURE, DropoutSite("new", 0, 0)), Linear(768, 768)

    monkeypatch.setattr(decoders, "TransformerLayer", LargerLayer)
    model = Model(ARCHITECTURE, torch_attention)
    layer = model.encoder["0"]
    shardings = tensor_shardings(model)
    assert (
        shardings["encoder.0.second_feed_forward.up.weight"] == Sharding(0)
        and "encoder.0.output.weight" not in shardings
    )

    apply_tensor_parallel(model, ParallelGroup(1, [0, 1], None), sequence_parallel=True)
    assert isinstance(layer.second_feed_forward.output, RowParallelLinear) and type(layer.output) is Linear
    assert layer.second_feed_forward.output.weight.shape == (768, 1536)
    assert model.head.vocabulary.weight is model.embeddings.words.weight and len(model.head.vocabulary.weight) == 15261


def test_a_module_with_maths_of_its_own_is_never_replaced_in_silence():
    class Doubling(Linear):
        def forward(self, values):
            return 2 * super().forward(values)

    model = Model(ARCHITECTURE, torch_attention)
    model.encoder["0"].mlp.up = Doubling(768, 3072, device="meta")
    with pytest.raises(TypeError, match="can't replace a Doubling"):
        apply_tensor_parallel(model, ParallelGroup(0, [0, 1], None), sequence_parallel=False)


@given(batch_size=st.integers(1, 100), ranks=st.integers(1, 9), max_size=st.integers(1, 20))
def test_every_sample_goes_to_one_rank_and_all_have_equally_many_micro_batches(batch_size, ranks, max_size):
    samples = range(1000, 1000 + batch_size)
    shares = [
        MicroBatchSampler.evenly(batch_size, rank, ranks, max_size, 1, False).split(samples) for rank in range(ranks)
    ]
    assert sorted(sample for share in shares for part in share for sample in part) == list(samples)
    assert {len(share) for share in shares} == {-(-batch_size // (ranks * max_size))}
    assert all(len(part) <= max_size for share in shares for part in share)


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
    costs = flops_per_token(ARCHITECTURE, ObjectiveSpec.of(BASE))
    assert partition_layers(costs, 14)[-2:] == [["decoder.0"], ["decoder.1", "head"]]


@pytest.mark.parametrize(
    ("settings", "ranks", "cause"),
    [
        ({"tensor": 8}, 8, "12 heads"),
        ({"tensor": 6}, 6, "kv_heads=2 times the head size of 64"),
        ({"pipeline": 16}, 16, "more stages than the model's 14 layers"),
        ({"tensor": 2, "pipeline": 2}, 2, "multiple of 4 ranks, but the job has 2"),
        ({"tensor": 2}, 1, "the job has 1"),
        ({"pipeline": 2, "zero": 2}, 4, "parallel.zero=2"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(settings, ranks, cause):
    architecture = replace(ARCHITECTURE, kv_heads=2)
    with pytest.raises(UserError, match=cause) as refusal:
        check_parallel_dims(ParallelConfig(**settings), architecture, ranks)
    suggested = str(refusal.value).rpartition(": ")[2].split()
    check_parallel_dims(load_config("bpdec-base", suggested).parallel, architecture, ranks)
