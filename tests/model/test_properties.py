"""Every family and property, and sliding windows under every objective, against the dense float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megabpdec.config import load_config
from megabpdec.config.schema import SHAPE_SETTINGS
from megabpdec.errors import UserError
from megabpdec.model.architecture import continued_encoder
from megabpdec.model.families import PROPERTIES
from megabpdec.model.init import in_decoder, shapes, with_fresh_decoder
from megabpdec.model.relative import distance_buckets
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import BatchBuilder
from megabpdec.objectives.custom import Example
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec_kernels.attention.cpu_attention import cpu_attention
from megabpdec_kernels.attention.reference import RelativeTerms, pair_buckets, reference_attention
from tests.model.dense import DESIGNS, Dense, Design, deberta_buckets, t5_buckets
from tests.model.test_objectives import first_step, loss_of
from tests.models import architecture_for, model_with, rough_weights
from tests.objectives.cases import CASES, prepared

LOCAL = "model.family=modern model.layers=3 model.window=7 model.layer_types=local,global model.local_rope_theta=33"
LOCAL_DESIGN = DESIGNS["modern"]._replace(local_theta=33, radii=(3, None, 3))
NO_BIASES = " ".join(f"model.{part}_bias=false" for part in ("attention", "mlp", "norm", "lm_head", "logit"))
# Rows are longer than these distances, so they have buckets of every kind: exact, logarithmic and last.
DEBERTA = "model.family=deberta model.relative_buckets=6 model.relative_distance=12"
DEBERTA_DESIGN = DESIGNS["deberta"]._replace(bucket=deberta_buckets(6, 12))
T5 = "model.family=t5 model.relative_buckets=8 model.relative_distance=12"
T5_DESIGN = DESIGNS["t5"]._replace(bucket=t5_buckets(8, 12))
MODELS = {
    "deberta-v3": (f"{DEBERTA} model.export_as=none", DEBERTA_DESIGN),
    "deberta-v2": (
        f"{DEBERTA} model.relative_buckets=0 model.relative_terms=p2c model.share_relative_projections=false "
        "model.relative_norm=false model.positions=learned model.conv_kernel=3 model.conv_activation=tanh "
        "model.export_as=none",
        Design(terms=("p2c",), bucket=deberta_buckets(0, 12), conv_activation=torch.tanh),
    ),
    "mpnet": ("model.family=mpnet model.export_as=none", DESIGNS["mpnet"]),
    "t5-encoder": (f"{T5} model.head_dim=6 model.export_as=none", T5_DESIGN),
    "modernbert": (
        "model.family=modern model.layers=4 model.window=22 model.layer_types=global,local model.rope_theta=777",
        DESIGNS["modern"]._replace(theta=777, local_theta=777, radii=(None, 11, None, 11)),
    ),
    "eurobert": (
        "model.family=eurobert model.kv_heads=2 model.rope_theta=777",
        DESIGNS["eurobert"]._replace(theta=777),
    ),
    "ultrabert": (
        "model.family=ultrabert model.layers=3 model.kv_heads=1 model.window=10 model.lm_head_size=21",
        DESIGNS["ultrabert"]._replace(radii=(5, 5, None)),
    ),
    "distilbert": ("model.family=distilbert", Design()),
    "camembert": ("model.export_as=camembert", Design()),
    "albert": ("model.family=albert model.layers=3 model.embedding_size=12", DESIGNS["albert"]),
    "albert-groups": (
        "model.family=albert model.layers=6 model.layer_groups=2 model.layers_per_group=2 model.embedding_size=12",
        DESIGNS["albert"]._replace(weights_of=(0, 1, 0, 1, 4, 5)),
    ),
    "post-rms-relu": (
        f"model.export_as=none model.norm=rms_norm model.activation=relu model.window=2 {NO_BIASES}",
        Design(rms_norm=True, activation=F.relu, head_activation=F.relu, radii=(None, 1)),
    ),
    "shared-but-not-alike": (
        f"{LOCAL} model.export_as=none model.first_attention_norm=true model.layer_groups=1 model.embedding_size=12 "
        "model.tie_embeddings=false model.lm_head=none model.kv_heads=2",
        LOCAL_DESIGN._replace(weights_of=(0, 0, 0)),
    ),
}


def assert_as_dense(run, design):
    batch, weights = first_step(run), rough_weights(run.architecture)
    ours, dense = model_with(run.architecture, weights), Dense(run.architecture, run.tokenizer, weights, design)
    loss, expected = loss_of(ours, batch), dense.step_loss(unpack_sequences(batch), run.config.objective.components)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-9, rel=0)

    loss.backward()
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_weights()}
    torch.testing.assert_close(gradients, {name: w.grad for name, w in dense.weights.items()}, rtol=0, atol=1e-9)


@pytest.mark.parametrize("hide", ["targets", "none"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_every_gradient(gapped, name, hide):
    settings, design = MODELS[name]
    assert_as_dense(prepared(gapped, f"{settings} objective.hide={hide} objective.rate=0.3"), design)


@pytest.mark.parametrize(
    "settings",
    [
        "objective.hide=mask objective.rate=0.5",
        "objective.unit=span objective.rate=0.6 data.format=full-sentences",  # some queries see no key at all
        CASES["mixture"].replace("3,permutation", "4"),
        *(CASES[case] for case in CASES if case not in ("permutation", "mixture")),
    ],
)
def test_windows_under_every_objective_and_decoder(gapped, settings):
    assert_as_dense(prepared(gapped, f"{LOCAL} model.export_as=none {settings}"), LOCAL_DESIGN)


@pytest.mark.parametrize("case", ["emd", "cross", "permutation", "nsp"])
def test_grouped_queries_and_shared_layers_under_other_objectives_and_decoders(gapped, case):
    settings = "model.family=albert model.export_as=none model.embedding_size=12 model.kv_heads=2"
    assert_as_dense(prepared(gapped, f"{settings} {CASES[case]}"), DESIGNS["albert"])


@pytest.mark.parametrize("case", ["emd", "cross", "permutation", "backward", "span", "nsp"])
def test_every_relative_term_and_the_convolution_under_other_objectives_and_decoders(gapped, case):
    settings = f"{DEBERTA} model.relative_terms=bias,c2p,p2c model.conv_kernel=3 model.kv_heads=2 model.export_as=none"
    run = prepared(gapped, f"{settings} {CASES[case]}")
    assert_as_dense(run, DEBERTA_DESIGN._replace(terms=("bias", "c2p", "p2c")))


def test_t5_has_causal_buckets_in_its_decoder_and_none_in_cross_attention(gapped):
    assert_as_dense(prepared(gapped, f"{T5} model.export_as=none {CASES['cross']}"), T5_DESIGN)


@pytest.mark.parametrize(
    ("family", "buckets", "distance"),
    [("t5", 32, 128), ("t5", 5, 3), ("deberta", 256, 512), ("deberta", 5, 9), ("deberta", 2, 3), ("deberta", 0, 2000)],
)
def test_buckets_are_those_of_transformers(family, buckets, distance):
    sizes = f"model.relative_buckets={buckets} model.relative_distance={distance} model.max_positions=1500"
    encoder, distances = encoder_of(f"model.family={family}", *sizes.split()), torch.arange(-1499, 1500)
    for is_causal in (False, True):
        ours = distance_buckets(encoder, is_causal)
        expected = (t5_buckets if family == "t5" else deberta_buckets)(buckets, distance)(distances, is_causal)
        found = pair_buckets(RelativeTerms(distances, torch.zeros(1, dtype=torch.int64), ours))
        assert torch.equal(found[:, 0], expected) and expected.max() < encoder.relative_rows


@pytest.mark.parametrize("kernel", ["cpu", "triton"])
def test_the_kernels_agree_with_the_reference_under_dropout(gapped, kernel):
    from megabpdec_kernels.attention.triton_attention import triton_attention

    shape = "model.layers=2 model.heads=2 model.kv_heads=1 model.window=6 model.layer_types=local,global"
    run = prepared(gapped, f"model.family=ultrabert {shape} decoder.layers=1 objective.rate=0.3")
    batch = run.objective(run.train_data.read(np.arange(2)), Capacity(multiple=8))
    weights, results = rough_weights(run.architecture, torch.float32), []
    for attend in (reference_attention, {"cpu": cpu_attention, "triton": triton_attention}[kernel]):
        model = model_with(run.architecture, weights, attend, dropout=0.1)
        loss = loss_of(model, batch)
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_windows_refuse_keys_that_are_out_of_order(gapped):
    for objective in ("objective.kind=permutation", "objective.mixture={a: {kind: mlm}, b: {kind: permutation}}"):
        with pytest.raises(UserError, match=r"permutation.*model\.window=0"):
            encoder_of(*LOCAL.split(), objective)
    run, ids = prepared(gapped, LOCAL), [100, 101, 102, 103]
    builder = BatchBuilder(replace(ObjectiveSpec.of(run.config), has_windows=True), run.tokenizer, 0)
    assert builder.from_example(Example(ids, ids, [0, 0, 1, 2])).positions.tolist() == [0, 1, 2, 3]
    assert builder.from_example(Example(ids, ids, [3, 2, 1, 0])).positions.tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="sliding windows"):
        builder.from_example(Example(ids, ids, [0, 2, 1, 3]))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_fresh_decoder_over_a_trained_encoder_changes_no_output(gapped, name):
    run = prepared(gapped, MODELS[name][0])
    read = with_fresh_decoder(rough_weights(run.architecture, torch.float32).get, run.architecture, seed=0)
    weights = {name: read(name) for name in shapes(run.architecture)}
    outputs = model_with(run.architecture, weights).run_layers(first_step(run))
    change = (outputs["decoded"] - outputs["encoded"]).norm() / outputs["encoded"].norm()
    assert any(map(in_decoder, weights)) and change <= (0 if run.architecture.pre_norm else 0.06)


def encoder_of(*settings):
    return architecture_for(load_config("tiny", settings))


def test_every_property_is_a_setting():
    assert set(PROPERTIES) < set(SHAPE_SETTINGS)


@pytest.mark.parametrize("name", MODELS)
def test_an_encoders_settings_give_the_same_encoder(name):
    config = load_config("tiny", MODELS[name][0].split())
    encoder = architecture_for(config)
    assert architecture_for(config.updated("model", **encoder.settings())) == encoder


def test_only_settings_without_weights_may_differ_from_init_from():
    source = encoder_of("model.window=8")

    def continued(*settings):
        return continued_encoder(load_config("tiny", ["model.init_from=x", *settings]).model, 8192, source)

    longer = continued("model.rope_theta=160000", "model.kv_heads=4", "model.head_activation=gelu")
    assert [longer.attention_spec(layer)[:2] for layer in range(4)] == [
        (None, 160_000),
        (4, 10_000),
        (4, 10_000),
        (None, 160_000),
    ]
    assert longer.max_positions == 8192
    all_global = continued("model.window=0", "model.rope_theta=160000")
    assert {all_global.attention_spec(layer)[:2] for layer in range(4)} == {(None, 160_000)}
    for setting in ("model.kv_heads=2", "model.norm=rms_norm", "model.tie_embeddings=false", "model.layer_groups=2"):
        with pytest.raises(UserError, match=f"{setting.replace('=', ' is ')}, but x has .*Remove"):
            continued(setting)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.kv_heads=3", "multiple of model.kv_heads=3"),
        ("model.positions=none", "order of tokens"),
        ("model.family=t5 model.relative_distance=16", "distance of at least 17"),
        ("model.family=deberta model.relative_buckets=1", "at least 2 buckets"),
        ("model.conv_kernel=2", "must be odd"),
        ("model.layer_groups=3 model.layers_per_group=2", "model.layers of at least 6"),
        ("model.layer_groups=1 model.layers_per_group=3", "multiple of model.layers_per_group"),
        ("model.embedding_size=8 model.lm_head=none", "model.tie_embeddings=false"),
    ],
)
def test_properties_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        encoder_of(*settings.split())
