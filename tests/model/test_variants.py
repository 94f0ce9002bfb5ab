"""A new family and a new decoder kind, each added as one table entry."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from megabpdec.cli import app
from megabpdec.model.attention import TransformerBlock
from megabpdec.model.decoders import DECODERS, BlockPass, Decoder, Layer
from megabpdec.model.families import FAMILIES, Family
from megabpdec.model.flops import PASSES, training_flops
from megabpdec.model.init import shapes
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.training.out_of_memory import stages_of
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_same_run
from tests.model.dense import Dense, Design
from tests.models import model_with, rough_weights
from tests.objectives.cases import prepared
from tests.planner.test_flops import counted_flops

# Post-LN like BERT, but with GeGLU and RoPE, and a window in every second layer.
TOY_FAMILY = Family(
    name="toy",
    gated_mlp=True,
    mlp_ratio=2.5,
    mlp_bias=False,
    positions="rope",
    local_rope_theta=7.0,
    window=6,
    layer_types=("global", "local"),
    usual_vocab_size=777,
)
TOY_DESIGN = Design(gated=True, theta=10_000, local_theta=7, radii=(None, 3))


class ToyLayer(TransformerBlock, Layer):
    def advance(self, activations, contexts):
        context = contexts.for_targets(self.attention.spec)._replace(query_indices=None)
        return activations | {"decoded": self.run(activations["decoded"], context, activations["tokens"])}


class ToyDecoder(Decoder):
    """The targets' input embeddings skip the encoder, and then attend to its output."""

    def embed(self, embeddings, batch):
        tokens = super().embed(embeddings, batch)["tokens"]
        return {"tokens": tokens, "decoded": tokens.index_select(0, batch.target_indices)}

    def build_layer(self, index, site, attend):
        return ToyLayer(self.architecture, site, attend)

    def stage_inputs(self, part):
        return super().stage_inputs(part) | {"decoded": "targets"}

    def decoder_passes(self, index):
        return [BlockPass(queries="targets")]


def add_toys():
    FAMILIES["toy"] = TOY_FAMILY
    DECODERS["toy"] = ToyDecoder


@pytest.fixture(autouse=True)
def toys():
    """For this process. The ranks of a run call `add_toys` themselves."""
    add_toys()
    yield
    del FAMILIES["toy"], DECODERS["toy"]


def first_batch(run):
    return run.objective(run.train_data.read(np.arange(8)), Capacity())


def planned(*words):
    result = CliRunner().invoke(app, ["plan", *words, "--gpus", "1", "--gpu", "h100", "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_a_new_family_trains_under_tensor_parallelism_as_its_definition_says(trainings):
    settings = "model.family=toy model.export_as=none model.mlp=null model.dropout=0 objective.handover=0"
    settings += " train.steps=1 train.validate_every=0"
    trained = trainings.run(f"{settings} {TENSOR_2} {SEQUENCE}", 2, before=add_toys)
    run = prepared(trainings, settings)
    weights = {name: run.start.weights(name).double() for name in shapes(run.architecture)}
    dense = Dense(run.architecture, run.tokenizer, weights, TOY_DESIGN)
    expected = dense.step_loss(unpack_sequences(first_batch(run)), run.config.objective.components)
    expected.backward()
    norm = torch.cat([weight.grad.flatten() for weight in dense.weights.values()]).norm()
    assert trained.column("loss") + trained.column("grad_norm") == pytest.approx(
        [expected.item(), norm.item()], rel=1e-5
    )

    saved = trained.tensors()
    assert saved["encoder.0.mlp.up.weight"].shape == (2 * 80, 32) and "encoder.0.mlp.up.bias" not in saved
    assert "embeddings.types.weight" in saved and "embeddings.positions.weight" not in saved
    assert planned("tiny", *trainings.settings, *settings.split())["parameters"] == sum(
        map(torch.numel, saved.values())
    )
    assert planned("tiny", "model.family=toy", "model.export_as=none")["vocab_size"] == 777


def test_a_new_decoder_kind_trains_across_pipeline_stages_as_in_one_process(trainings):
    settings = "decoder.kind=toy decoder.layers=3 model.layers=1 train.steps=2 train.validate_rows=2"
    alone = trainings.run(settings, before=add_toys)
    assert_same_run(trainings.run(f"{settings} {PIPELINE_2} train.micro_batch=4", 2, before=add_toys), alone)

    parameters = sum(map(torch.numel, alone.tensors().values()))
    assert planned("tiny", *trainings.settings, *settings.split())["parameters"] == parameters
    run = prepared(trainings, f"{settings} {PIPELINE_2}")
    first, second = stages_of(run.config, run.architecture, 2, "fp32", on_gpu=False)
    model = model_with(run.architecture, rough_weights(run.architecture, torch.float32))
    model.keep_layers(first.layers)
    sent = model(run.objective(run.train_data.read(np.arange(4)), Capacity(4))).activations
    assert len(sent) == 3 and second.boundary_bytes(4) == sum(tensor.nbytes for tensor in sent)


@pytest.mark.parametrize("settings", ["model.family=toy model.export_as=none", "decoder.kind=toy"])
def test_the_flop_count_follows_a_new_variant(trainings, settings):
    run = prepared(trainings, f"{settings} data.format=full-sentences")
    batch = first_batch(run)
    assert training_flops(run.architecture, batch) == pytest.approx(PASSES * counted_flops(run.architecture, batch))
