import pytest
import torch
import torch.nn.functional as F

from megabpdec_kernels.layer_norm import layer_norm, rms_norm


def results(function, values, weight, bias, grad_out):
    leaves = [None if tensor is None else tensor.clone().requires_grad_() for tensor in (values, weight, bias)]
    out = function(*leaves, 1e-5)
    return [out, *torch.autograd.grad(out, [leaf for leaf in leaves if leaf is not None], grad_out)]


LAYER_NORM = layer_norm, lambda values, weight, bias, eps: F.layer_norm(values, weight.shape, weight, bias, eps)
RMS_NORM = (
    lambda values, weight, _, eps: rms_norm(values, weight, eps),
    lambda values, weight, _, eps: values * weight / (values.square().mean(-1, keepdim=True) + eps).sqrt(),
)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 7), (64, 32), (700, 83)])
@pytest.mark.parametrize(
    ("norm", "reference", "has_bias"), [(*LAYER_NORM, False), (*LAYER_NORM, True), (*RMS_NORM, False)]
)
def test_bf16_is_float64_rounded_once(rows, width, norm, reference, has_bias):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, width), (width,), (width,), (rows, width)
    values, weight, bias, grad_out = (torch.randn(shape, generator=generator).bfloat16() for shape in shapes)
    inputs = [values + 20, weight, bias if has_bias else None, grad_out]
    exact = results(reference, *(None if tensor is None else tensor.double() for tensor in inputs))
    torch.testing.assert_close(results(norm, *inputs), exact, rtol=2**-8, atol=1e-3, check_dtype=False)
