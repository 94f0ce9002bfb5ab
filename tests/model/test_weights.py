"""The weights' sizes and initial values, and the FLOP count."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megabpdec.config import load_config
from megabpdec.model.flops import PASSES, flops_per_token, training_flops
from megabpdec.model.init import in_decoder, random_weights, shapes
from megabpdec.model.layers import Embedding, LayerNorm
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.registry import ObjectiveSpec
from tests.models import architecture_for, model_with, rough_weights
from tests.objectives.cases import CASES, prepared


def architecture_of(preset, vocab_size=30522):
    return architecture_for(load_config(preset), vocab_size, pad_id=1)


@pytest.mark.parametrize(
    ("preset", "vocab_size", "published"),
    [
        ("bpdec-base", 30522, 109_514_298),
        ("bert-base", 30522, 109_514_298),
        ("bpdec-large", 30522, 335_174_458),
        ("roberta-base", 50265, 124_697_433),
        ("modern-base", 50368, 149_655_232),
    ],
)
def test_presets_have_the_released_models_sizes(preset, vocab_size, published):
    encoder = [shape for name, shape in shapes(architecture_of(preset, vocab_size)).items() if not in_decoder(name)]
    assert sum(shape.numel() for shape in encoder) == published


def test_initial_weights_depend_only_on_the_seed_and_the_name():
    tiny, name = architecture_of("tiny"), "encoder.1.mlp.up.weight"
    weight = random_weights(tiny, 0)(name)
    assert torch.equal(weight, random_weights(replace(tiny, decoder_layers=0, vocab_size=9), 0)(name))
    assert not torch.equal(weight, random_weights(tiny, 1)(name))
    assert not torch.equal(weight, random_weights(tiny, 0)("encoder.2.mlp.up.weight"))
    assert weight.std().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("settings", ["model.family=bert", "model.family=modern", CASES["emd"], CASES["cross"]])
def test_the_flop_count_is_the_arithmetic_that_is_done(gapped, settings):
    run = prepared(gapped, f"{settings} data.format=full-sentences")
    batch = run.objective(run.train_data.read(np.arange(32)), Capacity())
    model = model_with(run.architecture, rough_weights(run.architecture), dropout=0.1)
    with FlopCounterMode(display=False) as counter, torch.no_grad():  # or the loss would make its gradients too
        model(batch)
    assert counter.get_total_flops() == pytest.approx(training_flops(run.architecture, batch) / PASSES, rel=0.02)
    if run.architecture.decoder_kind != "cross":  # in samples this short, rounding its spans changes the count
        spec = ObjectiveSpec.of(run.config)
        expected = sum(flops_per_token(run.architecture, spec).values()) * batch.counts["tokens"]
        assert counter.get_total_flops() == pytest.approx(expected, rel=0.05)


def test_gradients_summed_over_many_tokens_lose_nothing_in_bf16():
    table, norm = Embedding(2, 4, dtype=torch.bfloat16), LayerNorm(4, dtype=torch.bfloat16)
    vectors = table(torch.zeros(4096, dtype=torch.int32))
    (vectors + norm(vectors.detach())).sum().backward()
    assert table.weight.grad[0].tolist() == norm.bias.grad.tolist() == [4096] * 4
