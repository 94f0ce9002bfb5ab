"""An Inductor pass that has kernels write the parts of a concatenation straight into its result.

The gradient of a fused projection is a concatenation: of a gated MLP's two halves, or of dQ, dK and dV after RoPE.
On a GPU, Inductor would compute every part for every element, and then select one.
"""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import view
from torch.fx import Graph, Node

aten = torch.ops.aten


def concatenate_in_place(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        result = node.meta["val"]
        if result.ndim != 2 or node.args[1:] != (1,) or not result.numel():
            continue
        # Each part keeps the shape in which it is computed. Flattened, its indices would defeat vectorised loads.
        parts = [_before_reshapes(part) for part in node.args[0]]
        inner = max((part.meta["val"].shape for part in parts), key=len)[2:]
        if any(part.meta["val"].numel() % (len(result) * inner.numel()) for part in parts):
            continue
        with graph.inserting_before(node):
            lowered = graph.call_function(_lower, (parts, [len(result), -1, *inner]))
        lowered.meta.update(node.meta)
        node.replace_all_uses_with(lowered)
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _before_reshapes(node: Node) -> Node:
    while node.target in (aten.view.default, aten.reshape.default):
        node = node.all_input_nodes[0]
    return node


def _lower(parts: list[ir.TensorBox], shape: list[int]) -> Any:
    joined = ir.ConcatKernel.create([view(part, shape) for part in parts], 1)
    return view(ir.TensorBox(joined), shape[:2])


vars(_lower)["_inductor_lowering_function"] = True  # Inductor calls it with its own buffers, instead of looking it up
