"""Shared layers, untied heads and the other properties of a family give the same run on any parallel layout."""

import pytest

from megabpdec.engine import memory
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_same_run, slow

SHORT = "train.steps=3 train.validate_every=3 train.validate_rows=4 decoder.layers=1 model.export_as=none"
# Layers 0 to 3 are A B A B, and layers 4 to 7 are C D C D. Of three stages, the second begins at layer 3.
# So it shares only B with the first, and other layers with the last, which also has the first's word embeddings.
SHARED = "model.family=albert model.layers=8 model.layer_groups=2 model.layers_per_group=2 model.embedding_size=10"
# A B A B and so on. With a cut after an A, the stages come to the same two layers in different orders.
ALTERNATING = "model.family=albert model.layers=8 model.layers_per_group=2 model.tie_embeddings=false model.window=6"
UNTIED = "model.family=ultrabert model.layers=3 model.window=6 model.kv_heads=2 model.lm_head_size=13"
ONE_KEY_HEAD = "model.family=eurobert model.kv_heads=1 model.attention_bias=true"
LAMB = "optimizer.name=lamb optimizer.lr=0.01"
PIPELINE_3, ZERO_3 = "parallel.pipeline=3 train.micro_batch=2", "parallel.zero=3 train.micro_batch=2"


def shard_small_weights():
    """So that ZeRO 3 gathers and frees a toy model's matrices at each use, as it does a real one's."""
    memory.PERSISTENCE_THRESHOLD, memory.BUCKET_ELEMENTS = 100, 2000


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        (ALTERNATING, 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4 train.recompute=true"),
        slow(ALTERNATING, 8, f"{TENSOR_2} {PIPELINE_2} train.micro_batch=2"),
        slow(ALTERNATING, 2, "parallel.zero=2 train.micro_batch=2"),
        slow(f"{SHARED} {LAMB}", 6, f"{PIPELINE_3} parallel.offload=true"),
        slow(f"{UNTIED} model.layer_groups=1", 4, f"{TENSOR_2} {SEQUENCE} {ZERO_3} train.recompute=true"),
        (ONE_KEY_HEAD, 2, f"{TENSOR_2} {SEQUENCE}"),
        slow(f"{ONE_KEY_HEAD} model.kv_heads=2 {LAMB}", 4, "parallel.tensor=4"),
    ],
)
def test_a_layout_gives_the_run_of_one_process(trainings, model, ranks, layout):
    run = trainings.run(f"{SHORT} {model} {layout}", ranks, before=shard_small_weights)
    assert_same_run(run, trainings.once(f"{SHORT} {model}"))


def test_shared_layers_are_saved_once_and_resume_on_other_stages(trainings):
    settings = f"{SHORT} {SHARED}"
    stopped = trainings.run(f"{settings} {PIPELINE_3} run.stop_step=2", 3)
    assert "embeddings to encoder.2 | encoder.3 to" in stopped.outcome.check().stderr
    assert {name.split(".")[1] for name in stopped.tensors() if name.startswith("encoder.")} == {"0", "1", "4", "5"}
    assert_same_run(trainings.run(f"{settings} {PIPELINE_2}", 2, stopped.folder), trainings.once(settings))


@pytest.mark.slow
def test_shared_layers_in_fp16_track_fp32(trainings):
    settings = f"{SHORT} {ALTERNATING}"
    run, alone = trainings.run(f"{settings} {PIPELINE_3} train.precision=fp16", 3), trainings.once(settings)
    assert "encoder.2 | encoder.3" in run.outcome.check().stderr
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=2e-4)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=3e-3)
