"""Compiled runs against eager ones. `make test-cuda` runs these again on the oldest PyTorch that we accept."""

import pytest
import torch
import torch.distributed as dist

from megabpdec.distributed import collectives
from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.distributed.tensor_parallel import apply_tensor_parallel
from megabpdec.objectives.batch import Capacity
from megabpdec_kernels.attention.cpu_attention import cpu_attention
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_same_run, rare
from tests.models import model_with, rough_weights
from tests.objectives.cases import prepared

SHORT = "model.layers=1 decoder.layers=1 train.steps=3 train.validate_every=0"


@pytest.fixture(scope="module")
def lone_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield ParallelGroup(0, [0], dist.new_group([0]))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (collectives.all_reduce, collectives.identity),
        (collectives.identity, collectives.all_reduce),
        (collectives.all_gather, collectives.reduce_scatter),
        (collectives.reduce_scatter, collectives.all_gather),
    ],
)
def test_a_gradient_passes_through_a_compiled_collective(lone_rank, forward, backward):
    """Among one rank, every collective is the identity."""

    def sine(values):
        return collectives.differentiable(2 * values, lone_rank, forward, backward).sin()

    values = torch.arange(4.0, requires_grad=True)
    torch.compile(sine, backend="aot_eager", fullgraph=True)(values).sum().backward()
    torch.testing.assert_close(values.grad, 2 * (2 * values).cos())


@pytest.mark.slow
def test_tensor_parallel_blocks_share_their_compiled_code(trainings, lone_rank):
    run, graphs = prepared(trainings, "model.layers=3 decoder.layers=0 objective.hide=none"), []
    model = model_with(run.architecture, rough_weights(run.architecture, torch.float32), cpu_attention, dropout=0.1)
    apply_tensor_parallel(model, lone_rank._replace(ranks=[0, 1]), sequence_parallel=False)  # as the first of two

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for block in model.encoder.values():
        block.compile(backend=counting_backend, fullgraph=True, dynamic=False)
    model.run_layers(run.objective(run.train_data.read(range(2)), Capacity(), 1))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        rare("model.family=bert model.kv_heads=1 model.export_as=none", 2, TENSOR_2),
        ("model.family=modern", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4"),
    ],
)
def test_a_compiled_layout_gives_the_eager_run_of_one_process(trainings, model, ranks, layout):
    model = f"{SHORT} {model}"
    compiled = trainings.run(f"{model} {layout} train.compile=true", ranks, timeout=900)
    assert_same_run(compiled, trainings.run(model))
    assert "torch.compile" in compiled.outcome.stderr
