"""What a run reports of its own speed."""

import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.model.flops import training_flops
from megabpdec.objectives.batch import Capacity
from megabpdec.training.setup import prepare
from megabpdec.utils.resources import find_gpu
from tests.models import model_with, rough_weights


@pytest.mark.parametrize("settings", ["model.family=bert", "model.family=modern", "decoder.layers=0"])
def test_needed_flops_are_those_that_pytorch_counts(trainings, settings):
    run = prepare(load_config("tiny", [*trainings.settings, settings]), DistContext())
    samples = run.train_data.read(np.arange(4))
    batch = run.objective(samples, Capacity())
    model = model_with(run.architecture, rough_weights(run.architecture), dropout=0.1)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(batch)["loss"].backward()
    assert training_flops(run.architecture, batch) == counter.get_total_flops()
    assert training_flops(run.architecture, run.objective(samples, Capacity(9, 8))) == counter.get_total_flops()


def test_chosen_steps_are_traced_and_the_run_is_unchanged(trainings):
    run = trainings.run("train.profile=3-4 run.stop_step=5")
    assert run.results == trainings.once().results[:5]
    (trace,) = (run.folder / "profile").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "steps-3-4.rank-0.json"
    assert names.count("Optimizer.step#AdamW.step") == 2
    shares = np.array(run.column("mfu")) / run.column("tflops")
    assert shares == pytest.approx(shares[0]) and f"{1 / shares[0]:.3g} TFLOP/s" in run.outcome.stderr


def test_a_gpu_is_known_by_its_whole_name():
    assert find_gpu("NVIDIA H100 80GB HBM3").tflops > find_gpu("NVIDIA H100 PCIe").tflops
    assert find_gpu("NVIDIA GeForce RTX 4090 Laptop GPU") is None
