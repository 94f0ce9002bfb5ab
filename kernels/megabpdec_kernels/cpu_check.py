"""Compares the linear layer and LayerNorm, as this CPU computes them, with PyTorch's in float64."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.attention.check import TOLERANCES, KernelMismatch
from megabpdec_kernels.instruction_sets import CUSTOM_MATMULS, CUSTOM_NORMS
from megabpdec_kernels.layer_norm import layer_norm
from megabpdec_kernels.linear import linear

ROWS, WIDTH, OUTPUTS = 70, 1601, 203  # more than one block of each, and a multiple of nothing
EPSILON = 1e-5


def check_cpu_layers(dtype: torch.dtype) -> list[str]:
    """Checks the C++ layers that are used for this dtype, both ways. Returns their names or raises `KernelMismatch`."""
    layers: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor], tuple[int, ...]]] = {}
    if dtype in CUSTOM_MATMULS:
        layers["matrix product"] = linear, F.linear, (OUTPUTS, WIDTH)
    if dtype in CUSTOM_NORMS:
        layers["LayerNorm"] = partial(layer_norm, eps=EPSILON), _reference_norm, (WIDTH,)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for name, (custom, reference, weight) in layers.items():
        inputs = [draw(shape).to(dtype) for shape in ((ROWS, WIDTH), weight, weight[:1], (ROWS, weight[0]))]
        exact = _results(reference, [tensor.double() for tensor in inputs])
        for found, expected in zip(_results(custom, inputs), exact, strict=True):
            error = ((found - expected).abs().max() / expected.abs().max()).item()
            if not error < TOLERANCES[dtype]:
                raise KernelMismatch(f"its {name} is {error:.0e} from the reference")
    return list(layers)


def _reference_norm(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(values, weight.shape, weight, bias, EPSILON)


@torch.enable_grad()
def _results(layer: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
    out = layer(*leaves)
    return [out, *torch.autograd.grad(out, leaves, inputs[-1])]
