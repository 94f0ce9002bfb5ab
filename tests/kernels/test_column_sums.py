"""The pass alone, on traced graphs. tests/distributed/test_compiled.py has it inside the compiler."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from megabpdec_kernels.column_sums import join_column_sums


def gradients(narrow, wide, short):
    reused = narrow.sum([0])
    vectors = narrow.sum([0], keepdim=True).view(-1), (wide * 2).sum([0]), short.sum([0]), reused, reused * 2
    return *vectors, narrow.sum([1]), torch.ops.prims.convert_element_type(wide.double().sum([0]), wide.dtype), None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [7, 24, 256])
def test_joined_sums_are_the_same_sums(rows, dtype):
    inputs = [torch.randint(-9, 10, shape).to(dtype) for shape in [(rows, 3), (rows, 5), (2, 4)]]
    traced = make_fx(gradients, tracing_mode="fake")(*inputs)
    join_column_sums(traced.graph)
    traced.recompile()
    (joined,) = traced.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    assert len(joined.args[0]) == 3
    torch.testing.assert_close(traced(*inputs), gradients(*inputs), rtol=0, atol=0)
