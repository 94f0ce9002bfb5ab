"""The pass inside the compiler, against eager PyTorch."""

from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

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

    written, lower = [], concatenation._lower
    monkeypatch.setattr(
        concatenation, "_lower", wraps(lower)(lambda parts, shape: written.append(shape) or lower(parts, shape))
    )
    expected, compiled = outputs(*inputs), fuse(outputs)(*inputs)
    upstream = [torch.randn_like(output) for output in expected]
    torch.testing.assert_close(compiled, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (compiled, expected)))
    assert sorted(written) == [[24, -1], [24, -1, 2, 8]], "the gated MLP's, and one that keeps RoPE's halves"


@pytest.mark.parametrize(
    "concatenate",
    [
        pytest.param(lambda a: torch.cat([a.flatten(1), a.flatten(1).double()], 1), id="mixed types"),
        pytest.param(lambda a: torch.cat([a.flatten(1), (a[:, :1] * 2).flatten(1)], 1), id="one key head"),
        pytest.param(lambda a: torch.cat([a.flatten(1), a[:, :, 0, 0] * 2], 1), id="no common shape"),
        pytest.param(lambda a: torch.cat([a.flatten(1), a.flatten(1)], 0), id="rows"),
    ],
)
def test_other_concatenations_are_left_to_inductor(concatenate):
    graph = make_fx(concatenate, tracing_mode="fake")(torch.ones(4, 3, 2, 8)).graph
    concatenation.concatenate_in_place(graph)
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
