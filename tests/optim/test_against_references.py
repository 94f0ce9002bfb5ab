"""StableAdamW and Muon, in the real command on real ranks, against whole-tensor references."""

from functools import cache

import pytest

from megabpdec.engine import memory
from megabpdec.optim import muon, whole_matrices
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, allow_fp16, assert_identical, slow
from tests.optim import reference
from tests.sabotage import STEP, at, each

SKIPPED, STOP = 3, 5  # of 11 steps, so that there are 10 updates
COMMON = (
    "train.steps=11 train.validate_every=0 decoder.layers=1 model.export_as=none model.mlp=51 "
    "optimizer.lr=0.004 optimizer.final_lr=0.001 optimizer.weight_decay=0.1"
)
# Q, K and V differ in size, two ranks split the one key head, and no number of ranks here divides the MLP.
FUSED = f"{COMMON} model.family=eurobert model.kv_heads=1 model.tie_embeddings=true"
# Both pipeline stages hold both layers. Muon's settings aren't the defaults.
SHARED = (
    f"{COMMON} model.family=albert model.layers=4 model.layers_per_group=2 model.embedding_size=10 "
    "optimizer.muon_rms=0.3 optimizer.muon_momentum=0.8 optimizer.muon_iterations=4"
)
ZERO_2, ZERO_3 = "parallel.zero=2 train.micro_batch=2", "parallel.zero=3"
OFFLOAD = "parallel.offload=true"
both = pytest.mark.parametrize("name", ["stable_adamw", "muon"])


def shrink():
    """So that a toy model has several buckets and several batches of matrices, as a real one does."""
    memory.REDUCE_BUCKET_ELEMENTS, whole_matrices.BATCH_ELEMENTS = 5000, 2100


def overflow_once(engine, *_):
    def overflow(stage, inputs, output):
        hook.remove()
        return output * float("inf")

    hook = engine._stage.register_forward_hook(overflow)


def orthogonalize_in_bf16():
    muon.has_fast_bf16 = lambda device: True


WITH_A_SKIPPED_STEP = each(shrink, at(STEP, overflow_once, call=SKIPPED))


@cache
def _expected(trainings, model, optimizer, rates):
    return reference.train(trainings, model, dict(rates), optimizer)


def updates(run):
    applied = [line for line in run.metrics if line["grad_norm"] is not None]
    assert [line["step"] for line in applied] == [step for step in range(1, 12) if step != SKIPPED]
    return applied


def expected_of(trainings, run, model, optimizer):
    return _expected(trainings, model, optimizer, tuple((line["step"], line["lr"]) for line in updates(run)))


def assert_matches_float64(trainings, run, model, name):
    expected = expected_of(trainings, run, model, name)
    assert min(expected.norms) > 0.1, "gradient clipping is active in every step"
    assert [line["loss"] for line in updates(run)] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in updates(run)] == pytest.approx(expected.norms, rel=1e-4)
    assert run.tensor_kinds == expected.tensors.keys()
    errors = {}
    for kind, tensors in expected.tensors.items():
        found = run.tensors(kind)
        assert found.keys() == tensors.keys()
        scale = 1 if kind == "weights" else max(tensor.abs().max() for tensor in tensors.values())
        errors[kind] = max(float((found[key] - tensor).abs().max() / scale) for key, tensor in tensors.items())
    print(f"\n{name}: distance {expected.distance(run.tensors()):.1e}", {k: f"{e:.1e}" for k, e in errors.items()})
    assert errors.pop("weights") < 1e-5 and max(errors.values()) < 1e-4


def alone(trainings, name):
    return trainings.once(f"{FUSED} optimizer.name={name}", before=WITH_A_SKIPPED_STEP)


@both
def test_one_rank(trainings, name):
    assert_matches_float64(trainings, alone(trainings, name), FUSED, name)


def test_update_clipping_is_active_and_matters(trainings):
    run = alone(trainings, "stable_adamw")
    all_rms = expected_of(trainings, run, FUSED, "stable_adamw").optimizers[0].all_rms
    without = expected_of(trainings, run, FUSED, "adamw").distance(run.tensors())
    print(f"\n{sum(r > 1.001 for r in all_rms)} of {len(all_rms)}, up to {max(all_rms):.2f}. AdamW: {without:.1e}")
    assert sum(rms > 1.05 for rms in all_rms) > 20 and sum(rms < 0.95 for rms in all_rms) > 20
    assert without > 0.02


def assert_matches_torch_muon(trainings, run):
    """PyTorch's iterates in bf16, so the test is that we are as close to it as exact arithmetic is."""
    theirs, exact = (expected_of(trainings, run, FUSED, name) for name in ("torch_muon", "muon"))
    ours, rounding = theirs.distance(run.tensors()), theirs.distance(exact.tensors["weights"])
    print(f"\nfrom torch.optim.Muon: ours {ours:.4f}, float64 {rounding:.4f}")
    assert ours < min(1.01 * rounding, 0.05)


@both
def test_a_resume_on_another_layout(trainings, name):
    settings = f"{FUSED} optimizer.name={name}"
    stopped = trainings.run(f"{settings} {TENSOR_2} {ZERO_2} run.stop_step={STOP}", 4, before=WITH_A_SKIPPED_STEP)
    assert stopped.column("step")[-1] == STOP
    run = trainings.run(f"{settings} {ZERO_3}", 3, stopped.folder, before=shrink)
    assert_matches_float64(trainings, run, FUSED, name)
    if name == "muon":
        assert_matches_torch_muon(trainings, run)


@both
@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        slow(FUSED, 3, OFFLOAD),
        slow(FUSED, 4, f"{TENSOR_2} {SEQUENCE} {ZERO_3} {OFFLOAD}"),
        slow(SHARED, 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4"),
    ],
    ids=["offload", "zero3-sequence", "shared-layers"],
)
def test_a_layout(trainings, name, model, ranks, layout):
    run = trainings.run(f"{model} optimizer.name={name} {layout}", ranks, before=WITH_A_SKIPPED_STEP)
    assert_matches_float64(trainings, run, model, name)
    if name == "muon" and model == FUSED:
        assert_matches_torch_muon(trainings, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "layout"),
    [("muon", "bf16", TENSOR_2), ("muon", "fp16", ZERO_3), ("stable_adamw", "fp16", ZERO_2)],
)
def test_half_precision_tracks_float64(trainings, name, precision, layout):
    before = each(WITH_A_SKIPPED_STEP, allow_fp16, orthogonalize_in_bf16)
    run = trainings.run(f"{FUSED} optimizer.name={name} train.precision={precision} {layout}", 2, before=before)
    expected = expected_of(trainings, run, FUSED, name)
    print(f"\n{name} in {precision}: distance {expected.distance(run.tensors()):.3f}")
    assert [line["loss"] for line in updates(run)] == pytest.approx(expected.losses, rel=2e-3)
    assert expected.distance(run.tensors()) < {"muon": 0.07, "stable_adamw": 0.01}[name]


def test_muon_resumes_to_the_bit(trainings):
    settings = f"{FUSED} optimizer.name=muon"
    stopped = trainings.run(f"{settings} run.stop_step={STOP}", before=WITH_A_SKIPPED_STEP)
    assert_identical(trainings.run(settings, folder=stopped.folder, before=shrink), alone(trainings, "muon"))


def test_adamw_refuses_the_state_of_muon(trainings):
    """The checkpoint has Adam's moments, but only for some weights."""
    source = f"model.init_from={alone(trainings, 'muon').folder} model.init_with=decoder,optimizer"
    assert "optimizer.name=adamw needs the state `exp_avg`" in trainings.run(f"{FUSED} {source}").outcome.error()
