"""Engines on real ranks, without a trainer: steps of varying size, and one engine after another in a process."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from megabpdec.config.schema import OptimizerConfig, ParallelConfig
from megabpdec.distributed.context import init_distributed
from megabpdec.distributed.parallel_dims import build_mesh
from megabpdec.engine import memory
from megabpdec.engine.engine import Engine
from megabpdec.model.flops import flops_per_token
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec_kernels.attention.torch_attention import torch_attention
from tests.jobs import command, slow
from tests.models import model_with
from tests.objectives.cases import prepared

BUILT_FOR, MICRO_BATCHES = 3, [1, 2, 3, 1]  # in each step
LR, CLIP = 1e-3, 0.1


def micro_batches(run, step, dp_index, dp_size):
    first = 100 * step + 2 * dp_index
    samples = [range(first + 2 * dp_size * index, first + 2 * dp_size * index + 2) for index in range(BUILT_FOR)]
    capacity = Capacity(multiple=2)
    return [run.objective(run.train_data.read(each), capacity, 1) for each in samples[: MICRO_BATCHES[step]]]


def train_without_the_engine(run, dp_size):
    shapes = Model(run.architecture, torch_attention).full_shapes
    model = model_with(run.architecture, {name: run.start.weights(name).double() for name in shapes})
    optimizer, norms = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.98), 1e-6, weight_decay=0), []
    for step in range(len(MICRO_BATCHES)):
        batches = [batch for index in range(dp_size) for batch in micro_batches(run, step, index, dp_size)]
        model.zero_grad()
        (sum(model(batch)["loss"] for batch in batches) / sum(batch.counts["targets"] for batch in batches)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
    return norms, {name: weight.data.float() for name, weight in model.named_weights()}


def train_and_close(run, dist_ctx, parallel):
    """Returns the gradient norms, this rank's share of the weights, and weak references to what the engine held."""
    dims, model = build_mesh(dist_ctx, parallel), Model(run.architecture, torch_attention)
    optimizer = OptimizerConfig(clip=CLIP, weight_decay=0)
    flops = flops_per_token(run.architecture, ObjectiveSpec.of(run.config))
    engine, norms = Engine(model, flops, dims, parallel, optimizer, torch.float32, BUILT_FOR), []
    engine.load_weights(run.start.weights)
    for step in range(len(MICRO_BATCHES)):
        batches = micro_batches(run, step, dims.data.index, dims.data.size)
        engine.forward_backward(batches, engine.all_reduce_counts(batches)())
        engine.reduce_gradients()
        norms.append(engine.optimizer_step(LR).item())
        engine.evaluate(batches[:1], ["loss"])
    weights = engine.gather_weights()

    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
    for shard, state in engine.backend.optimizer.state.items():
        tensors += [shard, *state.values()]
    objects = [weakref.ref(each) for each in (engine, engine.backend, engine.backend.module, model)]
    engine.close()
    return norms, weights, objects, [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def one_engine_after_another(trainings, layouts):
    memory.PERSISTENCE_THRESHOLD = 2000  # so that ZeRO 3 gathers and frees some weights
    run = prepared(trainings, "model.layers=1 decoder.layers=1")
    with init_distributed() as dist_ctx:
        for layout in layouts:
            parallel = ParallelConfig(**layout)
            norms, weights, objects, storages = train_and_close(run, dist_ctx, parallel)
            gc.collect()
            assert [each() for each in objects] == [None] * len(objects), layout
            assert all(storage.expired() for storage in storages), layout
            expected_norms, expected = train_without_the_engine(run, dist_ctx.world_size // parallel.tensor)
            assert norms == pytest.approx(expected_norms, rel=1e-4), layout
            assert weights
            torch.testing.assert_close(weights, {name: expected[name] for name in weights}, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "layouts",
    [
        [{"zero": 3}, {"zero": 1}, {"zero": 3, "offload": True}],
        slow([{"zero": 3, "tensor": 2, "sequence": True}, {"zero": 2, "offload": True}, {"zero": 3}]),
    ],
)
def test_each_engine_takes_steps_of_any_size_and_is_freed(trainings, layouts):
    command("--help", ranks=2, before=partial(one_engine_after_another, trainings, layouts)).check()
