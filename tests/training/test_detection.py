"""Runs of replaced-token detection: on any layout, resumed, in phases, and continued with or without a generator."""

import pytest
import torch

from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from tests.distributed.test_properties import ZERO_3, shard_small_weights
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_identical, assert_same_run, rare, slow
from tests.objectives.cases import prepared
from tests.sabotage import first_loss_scale

RTD = "objective.kind=rtd train.steps=4 train.validate_every=4 train.validate_rows=4 model.layers=4"
# With every relative term and the convolution, so that their tables cross the stages and the ranks too.
DEBERTA = (
    f"{RTD} model.family=deberta model.relative_buckets=6 model.relative_distance=12 model.conv_kernel=3 "
    "model.relative_terms=bias,c2p,p2c model.export_as=none decoder.kind=emd"
)
ELECTRA = f"{RTD} model.family=electra generator.hidden=16 generator.sharing=plain"
ODD = f"{DEBERTA} model.share_relative_projections=false objective.hide=targets optimizer.name=muon"
WORDS = "embeddings.words.weight"


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        (DEBERTA, 4, f"{TENSOR_2} {PIPELINE_2} train.micro_batch=3"),
        slow(ODD, 4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.micro_batch=4 train.recompute=true"),
        slow(DEBERTA, 2, ZERO_3),
        rare(f"{DEBERTA} model.kv_heads=1", 4, f"{TENSOR_2} {SEQUENCE} {ZERO_3}"),
        rare(ELECTRA, 3, "parallel.pipeline=3 train.micro_batch=2"),
        rare(ELECTRA, 4, f"{TENSOR_2} parallel.zero=2 train.micro_batch=2"),
    ],
)
def test_a_layout_gives_the_run_of_one_process(trainings, model, ranks, layout):
    run = trainings.run(f"{model} {layout}", ranks, before=shard_small_weights)
    assert_same_run(run, trainings.once(model))
    last = run.metrics[-1]
    assert last["loss"] == pytest.approx(last["loss_generator"] + 10 * last["loss_discriminator"])
    assert 0.1 < last["valid_replaced_share"] < 0.2


@pytest.mark.slow
@pytest.mark.rare
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_in_a_pipeline_tracks_fp32(trainings, precision):
    """The discriminator's weighted loss overflows the usual first scale, and fp32 has no skipped steps to match."""
    run = trainings.run(f"{DEBERTA} {PIPELINE_2} train.precision={precision}", 2, before=first_loss_scale(2.0**12))
    alone = trainings.once(DEBERTA)
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=5e-3)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=5e-2)


def test_a_resumed_run_is_bit_identical(trainings):
    stopped = trainings.run(f"{DEBERTA} run.stop_step=2")
    assert_identical(trainings.run(DEBERTA, folder=stopped.folder), trainings.once(DEBERTA))


@pytest.mark.slow
def test_phases_that_change_nothing_give_the_same_run(trainings):
    settings = f"{ELECTRA} optimizer.schedule=constant"
    phases = "phases.first.train.steps=2 phases.second.train.steps=2"
    phased, unbroken = trainings.run(f"{settings} {phases}"), trainings.run(settings)
    torch.testing.assert_close(phased.tensors(), unbroken.tensors(), rtol=0, atol=0)


def start_of(trainings, settings):
    """The stored weights that a run starts from."""
    run = prepared(trainings, settings)
    return {name: run.start.weights(name) for name in shapes(run.architecture)}


def test_continuing_a_run_keeps_its_generator_and_its_detector(trainings, caplog):
    source = trainings.once(DEBERTA)
    start = start_of(trainings, f"{DEBERTA} model.init_from={source.folder} model.init_with=decoder,optimizer")
    torch.testing.assert_close(start, source.tensors(), rtol=0, atol=1e-7)
    assert not caplog.text
    prepared(trainings, f"{RTD} model.family=null model.init_from={source.folder}")
    assert "set decoder.kind=emd decoder.layers=2 model.init_with=decoder" in caplog.text


def test_a_masked_lm_continues_the_discriminator_with_its_summed_embeddings(trainings):
    source = trainings.once(DEBERTA)
    start, saved = (
        start_of(trainings, f"model.family=null model.layers=4 model.init_from={source.folder}"),
        source.tensors(),
    )
    assert torch.equal(start[WORDS], saved[f"generator.{WORDS}"] + saved["embeddings.words.delta"])
    assert saved["embeddings.words.delta"].any() and not any("generator" in name for name in start)
    assert not prepared(
        trainings, f"model.family=null model.layers=4 model.init_from={source.folder}"
    ).start.passthrough


@pytest.mark.parametrize("sharing", ["gdes", "plain"])
def test_a_model_without_a_generator_gets_one_from_its_own_layers(trainings, caplog, sharing):
    source = trainings.once()
    with caplog.at_level("INFO"):
        start = start_of(trainings, f"objective.kind=rtd generator.sharing={sharing} model.init_from={source.folder}")
    assert "its embeddings and first 1 layer, with its masked-LM head" in caplog.text
    saved = source.tensors()
    for name, weight in start.items():
        if name.endswith(".delta"):
            assert not weight.any()
        elif not name.startswith("detector."):
            assert torch.equal(weight, saved[name.removeprefix("generator.")])


def test_a_generator_can_come_from_another_model(trainings):
    encoder, generator = trainings.once(), trainings.once("model.layers=1 run.seed=1 train.steps=2")
    settings = f"objective.kind=rtd model.init_from={encoder.folder} generator.init_from={generator.folder}"
    start, theirs = start_of(trainings, settings), generator.tensors()
    assert all(
        torch.equal(w, theirs[name.removeprefix("generator.")]) for name, w in start.items() if "generator" in name
    )
    summed = start[f"generator.{WORDS}"] + start["embeddings.words.delta"]
    torch.testing.assert_close(summed, encoder.tensors()[WORDS], rtol=0, atol=1e-7)
    with pytest.raises(UserError, match=r"Remove generator.layers"):
        prepared(trainings, f"{settings} generator.layers=2")
    with pytest.raises(UserError, match="can't share its embeddings"):
        prepared(trainings, f"{settings} generator.init_from={trainings.once(DEBERTA).folder}")


def test_optimizer_state_is_refused_for_other_networks(trainings):
    source = f"model.init_from={trainings.once(DEBERTA).folder} model.init_with=decoder,optimizer"
    with pytest.raises(UserError, match=r"sharing=gdes, and this run has a generator with generator.sharing=plain"):
        prepared(trainings, f"{DEBERTA} {source} generator.sharing=plain")
