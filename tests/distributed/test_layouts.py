"""The same run on any parallel layout: real ranks, the real DeepSpeed, dropout on and clipping active."""

import re

import pytest

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.preprocess.writer import write_dataset
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, allow_fp16, assert_same_run, slow

# Five steps: the warm-up, the decay and the hand-over, with a validation before and after.
SHORT = "train.steps=5"
ZERO_3 = "parallel.zero=3"  # five times as slow as the others here, because of DeepSpeed's hooks on every module


def assert_same_as_one_process(trainings, model, layout, ranks):
    run = trainings.run(f"{SHORT} {model} {layout}", ranks)
    assert_same_run(run, trainings.once(f"{SHORT} {model}"))
    return run


def test_the_toy_run_is_a_fair_test(trainings):
    alone, name = trainings.once(SHORT), "encoder.0.attention.qkv.weight"
    assert min(alone.column("grad_norm")) > 0.1, "clipping must be active"
    untrained = trainings.run("train.steps=1 optimizer.lr=0 model.dropout=0 objective.handover=0")
    assert alone.column("loss")[0] != untrained.column("loss")[0], "dropout must be on"
    moved = alone.tensors()[name] - untrained.tensors()[name]
    assert moved.abs().max() > 2e-3, "weights must move far more than the tolerance"


# The quick cases of this file hold every allowed pair of: data, tensor, sequence and pipeline parallelism, each ZeRO
# stage, offloading, gradient accumulation and activation checkpointing.
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "train.micro_batch=1"),
        slow(1, f"train.micro_batch=3 {ZERO_3}"),
        (2, "train.micro_batch=4"),
        slow(2, "train.micro_batch=3 parallel.zero=2"),
        slow(2, f"train.micro_batch=1 {ZERO_3} train.recompute=true"),
        (3, f"train.micro_batch=2 {ZERO_3} parallel.offload=true train.recompute=true"),
        (2, f"{TENSOR_2} {SEQUENCE} {ZERO_3}"),
        slow(2, f"{TENSOR_2} {SEQUENCE} train.recompute=true"),
        (4, "parallel.tensor=4"),
        slow(4, f"parallel.tensor=4 {SEQUENCE} train.micro_batch=3"),
        slow(2, f"{PIPELINE_2} train.micro_batch=3"),
        slow(4, "parallel.pipeline=4 train.micro_batch=1 train.recompute=true"),
        slow(4, f"{TENSOR_2} parallel.zero=2 train.micro_batch=2"),
        slow(4, f"{TENSOR_2} {SEQUENCE} {ZERO_3} train.micro_batch=2"),
        (8, f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.micro_batch=2"),
        slow(6, f"{PIPELINE_2} train.micro_batch=2"),
        slow(2, "parallel.offload=true train.micro_batch=2"),
        (4, f"parallel.offload=true parallel.zero=2 {TENSOR_2} {SEQUENCE} train.micro_batch=2 train.recompute=true"),
        slow(4, f"parallel.offload=true {ZERO_3} {TENSOR_2} train.micro_batch=2"),
        (4, f"parallel.offload=true {PIPELINE_2} train.micro_batch=2 train.recompute=true"),
    ],
)
def test_a_layout_gives_the_run_of_one_process(trainings, ranks, layout):
    assert_same_as_one_process(trainings, "", layout, ranks)


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        slow("model.family=modern", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4"),
        slow("model.family=modern", 4, f"{TENSOR_2} {ZERO_3}"),
        slow("model.family=megatron decoder.mix_by=blend", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        slow("decoder.layers=0 objective.hide=none", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        slow("model.dropout=0.5", 2, f"{TENSOR_2} {SEQUENCE} train.recompute=true"),
        # A sample has one target or none, so whole micro-batches and ranks have none.
        slow("objective.rate=0.02 train.global_batch=5", 2, f"train.micro_batch=1 {ZERO_3}"),
        ("train.global_batch=1", 2, "parallel.zero=2"),
    ],
)
def test_other_models_and_batches(trainings, model, ranks, layout):
    assert_same_as_one_process(trainings, model, layout, ranks)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{TENSOR_2} parallel.zero=2"),
        slow(3, "parallel.zero=2"),
        slow(4, f"{TENSOR_2} {ZERO_3}"),
        slow(8, f"{TENSOR_2} {PIPELINE_2} train.micro_batch=2"),
    ],
)
def test_lamb_on_shards_is_lamb(trainings, ranks, layout):
    assert_same_as_one_process(trainings, "optimizer.name=lamb optimizer.lr=0.01", layout, ranks)


@pytest.mark.slow
def test_a_stage_can_end_inside_the_decoder(trainings):
    model = "model.family=megatron model.layers=1 decoder.layers=3"
    run = assert_same_as_one_process(trainings, model, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4", 4)
    assert "embeddings to decoder.0 | decoder.1 to head" in run.outcome.stderr


@pytest.mark.slow
def test_samples_of_one_and_of_sixty_targets_weigh_by_their_targets(trainings, manual, tokenizer, tmp_path):
    texts = open_dataset(manual / "all").tokens[: 8 * 407].reshape(8, 407).tolist()
    write_dataset(tmp_path / "data", [[part] for text in texts for part in (text[:7], text[7:])], tokenizer)
    write_dataset(tmp_path / "valid", [[part[::-1]] for text in texts for part in (text[:7], text[7:])], tokenizer)
    data = f"data.train={tmp_path}/data data.valid={tmp_path}/valid data.split=null"
    settings = f"{data} data.seq_len=402 model.max_positions=402 train.steps=3"
    alone = trainings.run(settings)
    assert "16 samples" in alone.outcome.stderr
    for ranks, micro_batch in [(1, 1), (2, 2)]:
        assert_same_run(trainings.run(f"{settings} train.micro_batch={micro_batch}", ranks), alone)


QUICK_HALF = [("bf16", 2, "parallel.zero=2"), ("fp16", 2, f"{PIPELINE_2} parallel.offload=true")]
HALF = [
    (precision, ranks, layout)
    for precision in ("bf16", "fp16")
    for ranks, layout in [
        (1, ""),
        (2, "parallel.zero=2"),
        (2, ZERO_3),
        (4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        (2, f"{PIPELINE_2} parallel.offload=true"),
        (6, "parallel.pipeline=3"),
    ]
]


@pytest.mark.parametrize(
    ("precision", "ranks", "layout"), [case if case in QUICK_HALF else slow(*case) for case in HALF]
)
def test_half_precision_tracks_fp32(trainings, precision, ranks, layout):
    settings = f"{SHORT} train.precision={precision} train.micro_batch=2 {layout}"
    run = trainings.run(settings, ranks, before=allow_fp16)
    alone, tolerance = trainings.once(SHORT), {"bf16": 1, "fp16": 0.15}[precision]
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-3 * tolerance)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=2e-2 * tolerance)
    moved, expected = (each.tensors("exp_avg")["embeddings.words.weight"] for each in (run, alone))
    assert (moved - expected).norm() < 0.05 * expected.norm(), "both ends' gradients must reach the tied weight"
    assert re.search(f"precision +{precision}", run.outcome.stderr)


def test_a_step_with_nothing_to_predict_leaves_finite_weights(trainings):
    run = trainings.run(f"objective.rate=0 train.steps=2 {PIPELINE_2} {TENSOR_2}", 4)
    assert run.column("loss") == run.column("grad_norm") == [0, 0]
    assert run.column("valid_loss") == [None]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
