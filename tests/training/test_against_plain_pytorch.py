"""The trainer's steps against a plain PyTorch loop, written out in float64."""

import numpy as np
import pytest
import torch

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.model.init import shapes
from megabpdec.objectives.batch import Capacity
from megabpdec.training.setup import prepare
from tests.models import model_with


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_losses_norms_and_weights(trainings, name):
    settings = {"adamw": "", "lamb": "optimizer.name=lamb optimizer.lr=0.01"}[name]
    trained = trainings.once(settings) if settings else trainings.once()
    run = prepare(load_config("tiny", [*trainings.settings, *settings.split()]), DistContext())
    model = model_with(
        run.architecture, {n: run.start.weights(n).double() for n in shapes(run.architecture)}, dropout=0.1
    )
    weights = dict(model.named_weights())
    moments = {n: (torch.zeros_like(weight), torch.zeros_like(weight)) for n, weight in weights.items()}

    for step, logged in enumerate(trained.metrics, 1):
        batch = run.objective(run.train_data.read(np.arange(8 * step - 8, 8 * step)), Capacity(), step)
        model.zero_grad()
        loss = model(batch)["loss"] / batch.counts["targets"]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for key, weight in weights.items():
            mean, square = moments[key]
            mean.mul_(0.9).add_(0.1 * weight.grad)
            square.mul_(0.98).add_(0.02 * weight.grad**2)
            update = mean / (1 - 0.9**step) / ((square / (1 - 0.98**step)).sqrt() + 1e-6)
            if weight.ndim > 1:
                update += 0.01 * weight.data
                update *= weight.data.norm() / update.norm() if name == "lamb" else 1
            weight.data -= logged["lr"] * update
    expected = {key: weight.data.float() for key, weight in weights.items()}
    torch.testing.assert_close(trained.tensors(), expected, rtol=0, atol=1e-5)
