"""An Inductor pass that has kernels write the parts of a concatenation straight into its result.

The gradient of a fused projection is a concatenation: of a gated MLP's two halves, or of dQ, dK and dV after RoPE.
On a GPU, Inductor would compute every part for every element, and then select one.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import view
from torch.fx import Graph, Node

aten = torch.ops.aten


def concatenate_in_place(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = [_before_reshapes(part) for part in node.args[0]]
        shape = _common_shape([part.meta["val"] for part in parts], node.meta["val"])
        if node.args[1:] != (1,) or shape is None:
            continue
        with graph.inserting_before(node):
            lowered = graph.call_function(_lower, (parts, shape))
        lowered.meta.update(node.meta)
        node.replace_all_uses_with(lowered)
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _common_shape(parts: list[Tensor], result: Tensor) -> list[int] | None:
    """The shape in which to write each part, or None to leave this concatenation to Inductor.

    It is the shape in which the parts are computed. Flattened, their indices would defeat vectorised loads.
    """
    # Given an axis of size 1, as with one key head, Inductor would make the result channels-last.
    is_plain = all(isinstance(size, int) and size > 1 for part in parts for size in part.shape)
    if not is_plain or result.ndim != 2 or any(part.dtype != result.dtype for part in parts):
        return None
    inner = max((part.shape for part in parts), key=len)[2:]
    return None if any(part.numel() % (len(result) * inner.numel()) for part in parts) else [len(result), -1, *inner]


def _before_reshapes(node: Node) -> Node:
    while node.target in (aten.view.default, aten.reshape.default):
        node = node.all_input_nodes[0]
    return node


def _lower(parts: list[ir.TensorBox], shape: list[int]) -> Any:
    joined = ir.ConcatKernel.create([view(part, shape) for part in parts], 1)
    return view(ir.TensorBox(joined), shape[:2])


vars(_lower)["_inductor_lowering_function"] = True  # Inductor calls it with its own buffers, instead of looking it up
