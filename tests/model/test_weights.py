"""The weights' sizes and initial values, and the FLOP count."""

from dataclasses import replace

import pytest
import torch

from megabpdec.config import load_config
from megabpdec.model.init import in_decoder, random_weights, shapes
from megabpdec.model.layers import Embedding, LayerNorm
from tests.models import architecture_for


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


@pytest.mark.parametrize(
    ("family", "name", "std"),
    [
        ("eurobert", "embeddings.words", 0.2),
        ("megatron", "embeddings.words", 0.02),
        ("ultrabert", "head.dense", 0.125),
        ("ultrabert", "head.second_dense", 0.125),
        ("modern", "head.dense", 0.02),
    ],
)
def test_weights_that_no_norm_follows_start_larger_unless_tied(family, name, std):
    read = random_weights(architecture_for(load_config("tiny", [f"model.family={family}"]), 500), 0)
    assert read(f"{name}.weight").std().item() == pytest.approx(std, rel=0.05)


def test_gradients_summed_over_many_tokens_lose_nothing_in_bf16():
    table, norm = Embedding(2, 4, dtype=torch.bfloat16), LayerNorm(4, dtype=torch.bfloat16)
    vectors = table(torch.zeros(4096, dtype=torch.int32))
    (vectors + norm(vectors.detach())).sum().backward()
    assert table.weight.grad[0].tolist() == norm.bias.grad.tolist() == [4096] * 4


def test_a_relative_bias_starts_local_only_if_nothing_else_gives_positions():
    def bias_of(family):
        architecture = architecture_for(load_config("tiny", [f"model.family={family}"]))
        return random_weights(architecture, 0)("encoder.0.attention.relative.head_bias.weight")

    slopes = torch.tensor([1, 1 / 4, 1 / 16, 1 / 64])  # the first 8 buckets hold the distances 0 to 7
    torch.testing.assert_close(bias_of("t5")[:8], -torch.arange(8)[:, None] * slopes, rtol=0, atol=0.1)
    assert bias_of("t5").min() > -8.1 and bias_of("mpnet").abs().max() < 0.1
