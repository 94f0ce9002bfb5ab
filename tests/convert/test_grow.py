"""Growing a model: the larger one starts by computing what the smaller one does, and its new weights can learn."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from megabpdec.config import load_config
from megabpdec.convert.export import export
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.planner.plan import architecture_of
from tests.convert.helpers import PLAIN_MLM, hf_model, initial_weights, odd_model, prepared, slow, write_run
from tests.jobs import PIPELINE_2, TENSOR_2, assert_identical, assert_same_run, overrides
from tests.models import model_with

IDS = torch.arange(5, 65)[None]
TWICE = "model.layers=7 model.hidden=64"  # `odd_model` has 4 layers, a hidden size of 32, and 4 heads
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
# A norm's epsilon counts for more beside padding, and ODD_SETTINGS has large ones.
RMS, LAYER_NORM = {"rms_norm_eps": 1e-9}, {"layer_norm_eps": 1e-9}


def grown_export(manual, tmp_path, small, settings, kind=AutoModelForMaskedLM):
    small.save_pretrained(tmp_path / "small")
    base = [*PLAIN_MLM, f"data.train={manual}/all", "train.validate_rows=1", "model.grow=true"]
    base += [f"model.{name}=null" for name in ("layers", "hidden", "heads")]
    write_run(tmp_path / "run", base, f"model.init_from={tmp_path}/small {settings}")
    export(tmp_path / "run", tmp_path / "large")
    large, loading = kind.from_pretrained(tmp_path / "large", output_loading_info=True)
    assert not any(loading.values())
    architecture = open_model(str(tmp_path / "large")).architecture
    assert set(settings.split()) <= {f"model.{name}={value}" for name, value in architecture.settings().items()}
    return large


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("bert", {}, TWICE),
        ("bert", UNTIED, "model.hidden=96 model.heads=8 model.mlp=57"),
        slow("roberta", {}, "model.layers=13"),
        slow("distilbert", {}, TWICE),
        ("megatron-bert", UNTIED, f"{TWICE} model.heads=4"),
        ("modernbert", {}, "model.layers=9 model.hidden=96"),
        ("modernbert", UNTIED, f"{TWICE} model.heads=4"),
        ("eurobert", RMS | UNTIED, "model.layers=5 model.hidden=48"),
        ("eurobert", RMS | TIED, "model.hidden=80 model.heads=10 model.kv_heads=2"),
        ("ultrabert", RMS | UNTIED, "model.layers=6 model.hidden=96 model.heads=6"),
        ("ultrabert", RMS | TIED, "model.hidden=80"),
        ("albert", LAYER_NORM, "model.hidden=64"),
        ("deberta-v2", {"conv_kernel_size": 0}, f"{TWICE} model.heads=4"),
        ("deberta-v2", {"conv_kernel_size": 0, "share_att_key": False}, "model.hidden=96 model.heads=6"),
        slow("deberta-v2", {}, "model.layers=6 model.mlp=50"),
    ],
)
def test_the_grown_model_gives_the_small_ones_logits_in_transformers(manual, tmp_path, model_type, config, settings):
    small = odd_model(model_type, **config)
    large = grown_export(manual, tmp_path, small, settings)
    torch.testing.assert_close(large(IDS).logits, small(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", slow("megatron-bert"), "modernbert"])
def test_a_width_that_is_no_multiple_nearly_keeps_the_logits(manual, tmp_path, model_type):
    small = hf_model(model_type, hidden_size=192, num_attention_heads=6)
    for weight in small.parameters():  # the size of trained ones
        weight.data *= 0.2 if weight.dim() == 2 else 1
    found, expected = grown_export(manual, tmp_path, small, "model.hidden=256")(IDS).logits, small(IDS).logits
    assert (found - expected).std() < 0.1 * expected.std()


def test_the_pooler_and_the_pair_head_grow_too(manual, tmp_path):
    small = odd_model("bert", AutoModelForPreTraining)
    large = grown_export(manual, tmp_path, small, TWICE, AutoModelForPreTraining)
    torch.testing.assert_close(
        large(IDS).seq_relationship_logits, small(IDS).seq_relationship_logits, rtol=0, atol=1e-4
    )


def test_shared_layers_keep_their_weights_and_run_more_often(manual, tmp_path, caplog):
    small = odd_model("albert", **LAYER_NORM)
    large = grown_export(manual, tmp_path, small, "model.hidden=64 model.layers=12")
    assert "shares its layers" in caplog.text
    small.config.num_hidden_layers = large.config.num_hidden_layers
    torch.testing.assert_close(large(IDS).logits, small(IDS).logits, rtol=0, atol=1e-4)


def test_a_rope_head_size_that_is_no_multiple_gets_a_warning(manual, tmp_path, caplog):
    grown_export(manual, tmp_path, odd_model("modernbert"), "model.hidden=48 model.heads=4")
    assert "head size of 12 than at 8" in caplog.text


def loss_of(run, weights):
    batch = run.objective(run.train_data.with_seed(0).read(np.arange(4)), Capacity())
    model = model_with(run.architecture, weights)
    return model(batch)["loss"], model


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("", 3),
        ("model.family=modern", 3),
        ("model.family=modern model.layer_groups=1 model.export_as=none", 2),
        ("decoder.kind=cross objective.kind=prefix data.format=full-sentences", 3),
    ],
)
def test_a_runs_decoder_grows_with_it(trainings, tmp_path, family, layers):
    small = write_run(tmp_path, trainings.settings, family)
    growing = f"model.init_from={tmp_path} model.init_with=decoder model.grow=true model.layers={layers}"
    large = prepared(*trainings.settings, *overrides(f"{family} {growing} model.hidden=64 model.heads=8"))
    found, expected = loss_of(large, initial_weights(large))[0], loss_of(small.run, small.weights)[0]
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["bert", "modern", "eurobert"])
def test_every_new_feature_learns_and_copies_diverge(trainings, tmp_path, family):
    settings = [*trainings.settings, *PLAIN_MLM, f"model.family={family}"]
    write_run(tmp_path, settings)
    growing = f"model.init_from={tmp_path} model.grow=true model.layers=3 model.hidden=96 model.heads=6 model.mlp=70"
    for sizes in ("", "model.hidden=80 model.heads=5"):
        run = prepared(*settings, *overrides(f"{growing} {sizes}"))
        start = weights = initial_weights(run)
        for _ in range(4):  # a gradient reaches a weight only once the zeros after it have moved
            loss, model = loss_of(run, weights)
            loss.backward()
            weights = {name: (each - 1e-3 * each.grad).detach() for name, each in model.named_weights()}
        for name, weight in model.named_weights():
            if name.startswith("encoder.") and weight.dim() == 2:
                assert len(weight.grad.unique(dim=0)) == len(weight), name
                assert len(weight.grad.unique(dim=1).T) == len(weight.T), name
        change = (weights["encoder.0.mlp.output.weight"] - start["encoder.0.mlp.output.weight"]).double()
        assert (change[:32] - change[32:64]).norm() > 0.01 * change[:32].norm()


def test_a_grown_run_resumes_without_its_source(trainings, tmp_path):
    write_run(tmp_path / "small", trainings.settings)
    settings = (
        f"model.init_from={tmp_path}/small model.grow=true model.layers=3 model.hidden=48 model.heads=6 train.steps=4"
    )
    unbroken = trainings.run(settings)
    trainings.run(f"{settings} run.stop_step=2", folder=tmp_path / "run").outcome.check()
    shutil.rmtree(tmp_path / "small")
    assert_identical(trainings.run(settings, folder=tmp_path / "run"), unbroken)


@pytest.mark.slow
def test_a_grown_run_is_the_same_on_any_layout(trainings, tmp_path):
    write_run(tmp_path, trainings.settings)
    settings = f"model.init_from={tmp_path} model.grow=true model.layers=3 model.hidden=48 model.heads=6 train.steps=3"
    assert_same_run(trainings.run(f"{settings} {TENSOR_2} {PIPELINE_2}", ranks=4), trainings.run(settings))


@pytest.fixture(scope="module")
def small(trainings, tmp_path_factory):
    settings = "model.family=modern model.hidden=128 model.heads=2 model.mlp=200 model.layers=3"
    settings += " model.window=8 model.rope_theta=777"
    return write_run(tmp_path_factory.mktemp("small"), trainings.settings, settings).folder


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("modernbert-large", (28, 1024, 16, 2624)),
        ("modernbert-large model.hidden=256", (28, 256, 4, 400)),
        ("bpdec-base", (12, 768, 12, 1200)),
        ("continue model.layers=16", (16, 128, 2, 200)),
    ],
)
def test_sizes_come_from_the_preset_and_properties_from_the_source(manual, small, config, sizes):
    preset, *settings = config.split()
    config = load_config(preset, [*settings, f"model.init_from={small}", "model.grow=true", f"data.train={manual}/all"])
    large, _ = architecture_of(config, None)
    assert (large.layers, large.hidden, large.heads, large.mlp) == sizes
    assert (large.family, large.window, large.rope_theta) == ("modern", 8, 777)
    assert [large.is_local(layer) for layer in range(12)] == [False, True, True] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.layers=4 model.grow=false", r"set model\.grow=true"),
        ("model.layers=2", "model.layers is 2, and .* has 3"),
        ("model.hidden=64", "model.hidden is 64"),
        ("model.hidden=256 model.mlp=100", "model.mlp is 100"),
        ("model.hidden=256 model.heads=1", "model.heads is 1"),
        ("model.heads=4", "the head size is 32"),
        ("model.hidden=160", "isn't a multiple of 64"),
        ("model.hidden=260 model.heads=3", "can't be divided"),
        ("model.hidden=256 model.kv_heads=1", "model.kv_heads is 1"),
        ("model.hidden=256 model.kv_heads=3", "multiple of model.kv_heads"),
        ("model.hidden=256 model.kv_heads=8", "heads per key head"),
        ("model.layers=4 model.activation=relu", "Remove model.activation"),
        ("model.layers=4 model.init_with=decoder,optimizer", "no optimizer state"),
    ],
)
def test_what_cannot_grow_is_refused(manual, small, settings, message):
    given = [f"model.init_from={small}", "model.grow=true", f"data.train={manual}/all", *settings.split()]
    with pytest.raises(UserError, match=message):
        architecture_of(load_config("continue", given), None)


def test_a_decoder_that_is_part_of_the_encoder_cannot_be_taken_along(trainings, tmp_path):
    write_run(tmp_path, trainings.settings, "decoder.kind=emd")
    settings = [
        *trainings.settings,
        "decoder.kind=emd",
        f"model.init_from={tmp_path}",
        "model.grow=true",
        "model.layers=3",
    ]
    with pytest.raises(UserError, match="can't grow with its encoder"):
        prepared(*settings, "model.init_with=decoder")
    assert "encoder.2.decoder_positions.weight" in initial_weights(prepared(*settings))
