"""The same run on any layout: real ranks, the real DeepSpeed, dropout on and clipping active."""

import pytest

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.preprocess.writer import write_dataset
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, allow_fp16, assert_same_run


def test_the_toy_run_is_a_fair_test(trainings):
    alone = trainings.once()
    assert min(alone.column("grad_norm")) > 0.1, "clipping must be active"
    assert alone.column("loss") != trainings.once("model.dropout=0").column("loss")
    moved = (
        alone.tensors()["encoder.0.attention.qkv.weight"]
        - trainings.once("optimizer.lr=0").tensors()["encoder.0.attention.qkv.weight"]
    )
    assert moved.abs().max() > 2e-3, "weights must move far more than the tolerance"


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "train.micro_batch=1"),
        (1, "train.micro_batch=3 parallel.zero=3"),
        (2, "train.micro_batch=4"),
        (2, "train.micro_batch=1"),
        (2, "train.micro_batch=4 parallel.zero=2"),
        (2, "train.micro_batch=3 parallel.zero=2"),
        (2, "train.micro_batch=4 parallel.zero=3"),
        (2, "train.micro_batch=1 parallel.zero=3 train.recompute=true"),
        (3, "train.micro_batch=1 parallel.zero=3"),
        (2, TENSOR_2),
        (2, f"{TENSOR_2} {SEQUENCE} train.recompute=true"),
        (4, "parallel.tensor=4"),
        pytest.param(4, f"parallel.tensor=4 {SEQUENCE} train.micro_batch=3", marks=pytest.mark.slow),
        (2, f"{PIPELINE_2} train.micro_batch=3"),
        (4, "parallel.pipeline=4 train.micro_batch=1 train.recompute=true"),
        (4, f"{TENSOR_2} parallel.zero=2 train.micro_batch=2"),
        (4, f"{TENSOR_2} {SEQUENCE} parallel.zero=3 train.micro_batch=2"),
        (8, f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.micro_batch=2"),
        (6, f"{PIPELINE_2} train.micro_batch=2"),
        (2, "parallel.offload=true train.micro_batch=2"),
        (4, f"parallel.offload=true parallel.zero=2 {TENSOR_2} {SEQUENCE} train.micro_batch=2"),
        pytest.param(
            4, f"parallel.offload=true parallel.zero=3 {TENSOR_2} train.micro_batch=2", marks=pytest.mark.slow
        ),
        (4, f"parallel.offload=true {PIPELINE_2} train.micro_batch=2"),
    ],
)
def test_a_layout_gives_the_run_of_one_process(trainings, ranks, layout):
    assert_same_run(trainings.run(layout, ranks), trainings.once())


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("model.family=modern", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4"),
        ("model.family=modern", 4, f"{TENSOR_2} parallel.zero=3"),
        ("model.family=megatron decoder.mix_by=blend", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        ("decoder.layers=0 objective.hide=none", 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        ("model.dropout=0.5", 2, f"{TENSOR_2} {SEQUENCE} train.recompute=true"),
        # Rows hold one target or none, so whole micro-batches and ranks have none.
        ("objective.rate=0.02 train.global_batch=5", 2, "train.micro_batch=1 parallel.zero=3"),
        ("train.global_batch=1", 2, "parallel.zero=2"),
    ],
)
def test_other_models_and_batches(trainings, model, ranks, layout):
    assert_same_run(trainings.run(f"{model} {layout}", ranks), trainings.once(model))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(3, "parallel.zero=2"), (4, f"{TENSOR_2} parallel.zero=3"), (8, f"{TENSOR_2} {PIPELINE_2} train.micro_batch=2")],
)
def test_lamb_on_shards_is_lamb(trainings, ranks, layout):
    lamb = "optimizer.name=lamb optimizer.lr=0.01"
    assert_same_run(trainings.run(f"{lamb} {layout}", ranks), trainings.once(lamb))


def test_a_stage_can_end_inside_the_decoder(trainings):
    model = "model.family=megatron model.layers=1 decoder.layers=3"
    run = trainings.run(f"{model} {TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4", 4)
    assert "embeddings to decoder.0 | decoder.1 to head" in run.outcome.stderr
    assert_same_run(run, trainings.run(model))


def test_rows_of_one_and_of_sixty_targets_weigh_by_their_targets(trainings, manual, tokenizer, tmp_path):
    text = open_dataset(manual / "all").tokens[: 8 * 407].reshape(8, 407).tolist()
    write_dataset(tmp_path / "data", [[part] for row in text for part in (row[:7], row[7:])], tokenizer)
    write_dataset(tmp_path / "valid", [[part[::-1]] for row in text for part in (row[:7], row[7:])], tokenizer)
    data = f"data.train={tmp_path}/data data.valid={tmp_path}/valid data.split=null"
    settings = f"{data} data.seq_len=402 model.max_positions=402 train.steps=3"
    alone = trainings.run(settings)
    assert "16 rows" in alone.outcome.stderr
    for ranks, micro_batch in [(1, 1), (2, 2)]:
        assert_same_run(trainings.run(f"{settings} train.micro_batch={micro_batch}", ranks), alone)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (2, "parallel.zero=2"),
        (2, "parallel.zero=3"),
        (4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2}"),
        (2, f"{PIPELINE_2} parallel.offload=true"),
        (6, "parallel.pipeline=3"),
    ],
)
def test_half_precision_tracks_fp32(trainings, precision, ranks, layout):
    run = trainings.run(f"train.precision={precision} train.micro_batch=2 {layout}", ranks, before=allow_fp16)
    alone, tolerance = trainings.once(), {"bf16": 1, "fp16": 0.15}[precision]
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-3 * tolerance)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=2e-2 * tolerance)
    moved, expected = (r.tensors("exp_avg")["embeddings.words.weight"] for r in (run, alone))
    assert (moved - expected).norm() < 0.05 * expected.norm(), "both ends' gradients must reach the tied weight"
    assert f"precision   {precision}" in run.outcome.stderr


def test_a_step_with_nothing_to_predict_leaves_finite_weights(trainings):
    run = trainings.run(f"objective.rate=0 train.steps=2 {PIPELINE_2} {TENSOR_2}", 4)
    assert run.column("loss") == run.column("grad_norm") == [0, 0]
    assert run.column("valid_loss") == [None]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
