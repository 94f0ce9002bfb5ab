"""The pass inside the compiler, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from megabpdec.model.layers import RotaryEmbedding, split_parts
from megabpdec_kernels import concatenation
from megabpdec_kernels.fusion import fuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_the_gradients_of_fused_projections_are_those_of_eager_pytorch(monkeypatch):
    torch.manual_seed(0)
    rope = RotaryEmbedding.build(torch.arange(24, device=DEVICE), 16, 100.0, torch.float64)
    shapes = [(24, 8), (4 * 32, 8), (4 * 32,), (2 * 20, 8)]
    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in shapes]

    def outputs(hidden, qkv_weight, qkv_bias, up_weight):
        parts = split_parts(F.linear(hidden, qkv_weight, qkv_bias), (2, 1, 1), -1)
        query, key, value = (part.unflatten(-1, (-1, 16)) for part in parts)
        wide, gate = F.linear(hidden, up_weight).chunk(2, -1)
        return rope.apply(query), rope.apply(key), value.tanh(), F.gelu(wide) * gate

    widths, create = [], concatenation.ir.ConcatKernel.create

    def spy(parts, dim):
        widths.append([list(part.get_size()[1:]) for part in parts])
        return create(parts, dim)

    monkeypatch.setattr(concatenation.ir.ConcatKernel, "create", spy)
    expected, compiled = outputs(*inputs), fuse(outputs)(*inputs)
    upstream = [torch.randn_like(output) for output in expected]
    torch.testing.assert_close(compiled, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (compiled, expected)))
    assert [[4, 2, 8], [2, 2, 8], [2, 2, 8]] in widths, "RoPE's halves must keep their own axis"
