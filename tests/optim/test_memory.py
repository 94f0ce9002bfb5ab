"""The memory estimate against real ranks, with a batch so small that the optimizer's update is the peak."""

import json
from functools import partial

import pytest

from megabpdec.config import load_config
from megabpdec.engine import memory
from megabpdec.training.out_of_memory import stages_of
from tests.jobs import TENSOR_2, slow
from tests.models import architecture_for
from tests.planner import meter

WIDE = "model.hidden=128 model.mlp=512 train.steps=1 train.global_batch=2 train.micro_batch=1 train.validate_every=0"
BUCKETS = {"REDUCE_BUCKET_ELEMENTS": 30_000}


def measure(folder):
    meter.COLLECTIVES["alltoall_base_"] = (1, 1)
    meter.measure_steps(folder, BUCKETS, is_pipeline=False)


@pytest.mark.parametrize(("name", "layout"), [slow("stable_adamw", ""), slow("muon", ""), slow("muon", TENSOR_2)])
def test_the_estimate_covers_the_state_and_the_temporaries(trainings, tokenizer, tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(memory, "REDUCE_BUCKET_ELEMENTS", BUCKETS["REDUCE_BUCKET_ELEMENTS"])
    settings = f"{WIDE} optimizer.name={name} {layout}"
    trainings.run(settings, 2, before=partial(measure, tmp_path)).outcome.check()
    config = load_config("tiny", [*trainings.settings, *settings.split()])
    (stage,) = stages_of(config, architecture_for(config, tokenizer.vocab_size), 2, "fp32", False)
    planned, measured = memory.footprint(stage, 1), json.loads((tmp_path / "0.json").read_text())
    print(f"\npeak {planned.peak / measured['peak'] - 1:+.1%}")
    assert planned.update > planned.activations
    assert 0.98 < planned.peak / measured["peak"] < 1.2
