"""An optimizer is added in one place, `OPTIMIZERS`, and then trains, saves and resumes on any parallel layout."""

import json

import pytest
import torch

from megabpdec.model.init import shapes
from megabpdec.objectives.batch import Capacity
from megabpdec.optim.build import OPTIMIZERS, OptimizerSpec
from tests.jobs import TENSOR_2
from tests.models import model_with
from tests.objectives.cases import prepared

COMMON = "optimizer.lr=1 train.steps=4 train.validate_every=0"
MOMENTUM = "momentum_buffer"


def build_sgd(groups, config, device):
    for group in groups:
        group["momentum"] = 0.9 if group["is_matrix"] else 0
    return torch.optim.SGD(groups, lr=config.lr)


def add_sgd():
    """With momentum only for matrices, so that the parameter groups differ in their state."""
    OPTIMIZERS["sgd"] = OptimizerSpec("toy SGD", build_sgd, state=lambda name, ndim: (MOMENTUM,) if ndim > 1 else ())


def train_without_the_engine(trainings, learning_rates):
    """The final weights and momenta, from full tensors in float64."""
    run = prepared(trainings, COMMON)
    initial = {name: run.start.weights(name).double() for name in shapes(run.architecture)}
    model = model_with(run.architecture, initial, dropout=0.1)
    weights = dict(model.named_weights())
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items() if weight.ndim > 1}
    for step, lr in enumerate(learning_rates, 1):
        batch = run.objective(run.train_data.read(run.samples(step)), Capacity(), step)
        model.zero_grad(set_to_none=False)
        (model(batch)["loss"] / batch.counts["targets"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for name, weight in weights.items():
            update = momenta[name].mul_(0.9).add_(weight.grad + 0.01 * weight.data) if name in momenta else weight.grad
            weight.data -= lr * update
    return {name: weight.data for name, weight in weights.items()}, momenta


@pytest.mark.parametrize(
    "layout",
    ["parallel.zero=1", *(pytest.param(each, marks=pytest.mark.slow) for each in (TENSOR_2, "parallel.zero=3"))],
)
def test_a_toy_optimizer_matches_its_reference_and_resumes_to_the_bit(trainings, layout):
    settings = f"{COMMON} optimizer.name=sgd {layout}"
    unbroken = trainings.run(settings, 2, before=add_sgd)
    weights, momenta = train_without_the_engine(trainings, unbroken.column("lr"))
    torch.testing.assert_close(unbroken.tensors(), weights, rtol=0, atol=1e-6, check_dtype=False)
    torch.testing.assert_close(unbroken.tensors(MOMENTUM), momenta, rtol=0, atol=1e-6, check_dtype=False)

    stopped = trainings.run(f"{settings} run.stop_step=2", 2, before=add_sgd)
    assert list(json.loads((stopped.checkpoint(2) / "checkpoint.json").read_text())["optimizer_state"]) == [MOMENTUM]
    resumed = trainings.run(settings, 2, stopped.folder, before=add_sgd)
    assert resumed.results == unbroken.results
    for kind in ("weights", MOMENTUM):
        torch.testing.assert_close(resumed.tensors(kind), unbroken.tensors(kind), rtol=0, atol=0)

    adamw = trainings.run(f"model.init_from={unbroken.folder} model.init_with=decoder,optimizer", before=add_sgd)
    assert "exp_avg" in adamw.outcome.error()
