import numpy as np
import pytest
import torch

from megabpdec import _native
from megabpdec_kernels.dropout import DropoutSeeds, dropout, reference_dropout


def make_seeds(site, *shape):
    return torch.from_numpy(_native.site_seeds(0, site, 1, int(np.prod(shape)))).view(shape)


@pytest.mark.parametrize("shape", [(7, 33), (1, 1), (3, 5, 19), (2, 4, 0)])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_cpp_equals_the_rule_in_whole_numbers(shape, rate):
    seeds = DropoutSeeds(rate, make_seeds(1, shape[-2]), make_seeds(2, *shape[:-2], 40))
    products = seeds.token_seeds.long()[:, None] * seeds.site_seeds.long()[..., None, : shape[-1]]
    kept = (products + 2**31) % 2**32 >= round(rate * 2**32)
    values = torch.randn(shape, requires_grad=True)
    result = dropout(values, seeds)
    torch.testing.assert_close(result, values * kept / (1 - rate))
    assert torch.equal(result, reference_dropout(values, seeds))
    torch.testing.assert_close(torch.autograd.grad(result.sum(), values)[0], kept / (1 - rate))


def test_bf16_is_rounded_as_pytorch_rounds_it():
    every_number = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    seeds = DropoutSeeds(0.1, make_seeds(1, 256), make_seeds(2, 256))
    expected = dropout(every_number.float(), seeds).bfloat16()
    torch.testing.assert_close(dropout(every_number, seeds), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_look_independent(rate):
    size = 1000

    def standardised(site):
        kept = (
            dropout(torch.ones(size, size), DropoutSeeds(rate, make_seeds(0, size), make_seeds(site, size))).double()
            > 0
        )
        return (kept.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5

    mask = standardised(1)
    assert abs(mask.mean()) * size < 4
    assert abs((mask * standardised(2)).mean()) * size < 4, "two sites"
    assert abs((mask[1:, 1:] * mask[:-1, 1:] * mask[1:, :-1] * mask[:-1, :-1]).mean()) * size < 4, "rectangles"
    for lines in (mask, mask.T):
        assert (lines.sum(1) / size**0.5).std().item() == pytest.approx(1, abs=0.1)
        correlations = (lines @ lines.T / size**0.5)[~torch.eye(size, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.02)
        assert correlations.abs().max() < 7
