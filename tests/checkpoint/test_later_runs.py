"""A later run starts from a kept step of an earlier run."""

import shutil
import signal

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.convert.export import export
from megabpdec.errors import UserError
from megabpdec.model.init import in_decoder
from megabpdec.training.preview import sequences_of
from tests.jobs import Trained, command
from tests.objectives.cases import prepared
from tests.sabotage import STEP, at, send

STEADY = "optimizer.schedule=wsd optimizer.warmup=0 optimizer.cooldown=0 objective.handover=0 train.validate_every=0"


@pytest.fixture(scope="module")
def earlier(trainings):
    return trainings.once(f"{STEADY} checkpoint.milestones=6")


def later(trainings, earlier, settings, **options):
    return trainings.run(
        f"{STEADY} model.init_from={earlier.folder} model.init_step=6 train.steps=4 {settings}", **options
    )


def test_with_decoder_optimizer_and_data_it_goes_on_as_the_first_would(trainings, earlier):
    everything = "model.init_with=decoder,optimizer,data"
    first_half = later(trainings, earlier, f"{everything} run.stop_step=2")
    run = later(trainings, earlier, everything, folder=first_half.folder)
    assert run.column("step") == [1, 2, 3, 4]
    assert run.column("loss") == earlier.column("loss")[6:]


def first_samples(trainings, *settings):
    """Of step 1, with their masks and without."""
    run = prepared(trainings, " ".join(settings))
    return sequences_of(run, 1), run.train_data.read(run.samples(1)).ids.tolist()


def share_in_common(samples, others):
    """In so small a dataset, two unrelated orders may share a sample or two. A replay has them all."""
    return np.mean([sample in others for sample in samples])


def test_by_default_it_goes_on_through_the_same_data(trainings, earlier):
    found, _ = first_samples(trainings, f"model.init_from={earlier.folder}")
    assert found == sequences_of(prepared(trainings, "train.steps=100"), 11)


@pytest.mark.parametrize("change", ["data.split=94,6", "data.format=full-sentences"])
def test_where_it_cannot_go_on_it_has_another_order(trainings, earlier, change):
    _, anew = first_samples(trainings, change)
    _, found = first_samples(trainings, change, f"model.init_from={earlier.folder}")
    assert share_in_common(found, anew) <= 0.5


def test_a_phase_that_starts_from_an_export_has_another_order(trainings, earlier, tmp_path):
    export(earlier.folder, tmp_path / "model")
    _, found = first_samples(trainings, f"model.init_from={tmp_path}/model")
    assert share_in_common(found, first_samples(trainings)[1]) <= 0.5


def test_an_unfinished_run_is_a_source_only_by_its_step(trainings):
    stopped = trainings.run("checkpoint.every=2", before=at(STEP, send(signal.SIGTERM), call=3))
    step = stopped.status["step"]
    with pytest.raises(UserError, match=f"unfinished, at step {step} of 10.*model.init_step={step}"):
        prepared(trainings, f"model.init_from={stopped.folder}")
    assert prepared(trainings, f"model.init_from={stopped.folder} model.init_step={step}").samples(1).start == 8 * step


def test_by_default_it_takes_the_encoder_under_a_decoder_that_adds_nothing(trainings, earlier):
    tensors, source = (later(trainings, earlier, "optimizer.lr=0 decoder.layers=3").tensors(), earlier.tensors(step=6))
    assert all(torch.equal(tensors[name], source[name]) for name in source if not in_decoder(name))
    assert not tensors["decoder.2.attention.output.weight"].any() and not tensors["decoder.0.mlp.output.bias"].any()
    assert torch.equal(tensors["decoder.2.mlp_norm.weight"], source["encoder.1.mlp_norm.weight"])


def test_longer_samples_of_plain_mlm_on_another_layout(trainings, earlier, tmp_path, monkeypatch):
    source = shutil.copytree(earlier.folder / "checkpoints/step-00000006", tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    settings = "model.init_from=./source model.init_with=optimizer data.seq_len=40 decoder.layers=0 objective.hide=none"
    first = trainings.run(f"{settings} run.stop_step=1 parallel.tensor=2", ranks=2)
    assert not any(map(in_decoder, first.tensors()))
    assert first.column("loss")[0] < earlier.column("loss")[0] - 0.02
    shutil.rmtree(source)  # a run that has begun no longer needs it
    assert len(trainings.run(settings, folder=first.folder).metrics) == 10


@pytest.fixture(scope="module")
def windowed(trainings):
    return trainings.once(f"{STEADY} model.family=modern model.window=8 train.steps=2")


@pytest.mark.slow
def test_a_phase_at_8192_tokens_keeps_all_but_the_global_theta(manual, windowed, tmp_path):
    paths = [f"data.train={manual}/all", f"model.init_from={windowed.folder}", f"run.dir={tmp_path}/run"]
    outcome = command(
        "train", "modernbert-base-8192", *paths, "train.steps=1", "train.global_batch=1", "optimizer.lr=0"
    )
    run = Trained(tmp_path / "run", outcome.check())
    assert run.column("tokens")[0] > 8000 and "higher model.rope_theta" not in outcome.stderr
    assert "theta 160,000; 1 local, seeing 4 tokens on each side, with RoPE theta 10,000" in outcome.stderr
    torch.testing.assert_close(run.tensors(), windowed.tensors(), rtol=0, atol=0)
    assert Checkpoint(run.checkpoint()).metadata.progress.updates == 3
    export(run.folder, tmp_path / "model")
    config = AutoConfig.from_pretrained(tmp_path / "model")
    thetas = {kind: rope["rope_theta"] for kind, rope in config.rope_parameters.items()}
    assert thetas == {"full_attention": 160_000, "sliding_attention": 10_000}
    assert (config.max_position_embeddings, config.local_attention) == (8192, 8)


@pytest.mark.parametrize(
    ("settings", "hints"),
    [
        ("", 0),
        ("data.seq_len=40", 1),
        ("data.seq_len=40 model.rope_theta=1e4", 1),
        ("data.seq_len=40 model.rope_theta=2e4", 0),
    ],
)
def test_longer_samples_with_the_same_theta_get_a_hint(trainings, windowed, caplog, settings, hints):
    prepared(trainings, f"model.family=modern model.init_from={windowed.folder} {settings}")
    assert caplog.text.count("higher model.rope_theta") == hints


@pytest.mark.parametrize(("seq_len", "hints"), [(8192, 0), (8200, 1)])
def test_modernberts_theta_is_high_enough_for_its_length(trainings, caplog, seq_len, hints):
    earlier = trainings.once("model.family=modern model.rope_theta=160000 train.steps=1")
    lengths = f"data.seq_len={seq_len} model.max_positions={seq_len} data.split=null"
    prepared(trainings, f"model.family=modern model.init_from={earlier.folder} {lengths}")
    assert caplog.text.count("higher model.rope_theta") == hints


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.init_step=5", "hasn't kept step 5. It has 6, 10"),
        ("model.layers=3", "model.layers is 3"),
        ("model.norm=rms_norm", "model.norm is rms_norm"),
        ("data.seq_len=64", "more than the model's 40 positions"),
        ("model.init_with=decoder decoder.layers=1", "has 2 layers"),
        ("model.init_with=optimizer", "Add `decoder`"),
        ("model.init_with=data run.seed=1", "run.seed changed"),
        ("model.init_with=data data.split=9,1", "data.split changed"),
    ],
)
def test_what_cannot_carry_over_is_refused(trainings, earlier, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(trainings, f"{STEADY} model.init_from={earlier.folder} model.init_step=6 {settings}")
