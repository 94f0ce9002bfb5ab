"""An Inductor pass that finishes the gradients of all of a block's biases and norms in one launch.

Each is a sum over all tokens, which a GPU takes in two stages. Inductor would launch every second stage separately.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

MAX_SPLITS = 128  # the first stage sums up to this many groups of rows


def join_column_sums(graph: Graph) -> None:
    (output,) = graph.find_nodes(op="output")
    groups: dict[tuple[int, torch.dtype], dict[Node, Node]] = defaultdict(dict)
    for result in output.all_input_nodes:
        if total := _column_sum_behind(result):
            splits = math.gcd(len(_fake_tensor(total.args[0])), MAX_SPLITS)
            groups[splits, _fake_tensor(result).dtype][result] = total
    for (splits, dtype), sums in groups.items():
        if len(sums) > 1:
            _join(graph, output, sums, splits, dtype)


def _column_sum_behind(node: Node) -> Node | None:
    """The `sum(0)` that this vector comes from through reshapes and casts alone, if it has no other user."""
    if not isinstance(result := node.meta.get("val"), torch.Tensor) or result.ndim != 1:
        return None
    while len(node.users) == 1 and node.target in (aten.view.default, aten.reshape.default, convert):
        node = node.all_input_nodes[0]
    if len(node.users) != 1 or node.target != aten.sum.dim_IntList or node.args[1] != [0]:
        return None
    matrix = _fake_tensor(node.args[0])
    is_fixed = matrix.ndim == 2 and all(isinstance(size, int) and size > 0 for size in matrix.shape)
    return node if is_fixed and matrix.is_floating_point() else None


def _join(graph: Graph, output: Node, sums: dict[Node, Node], splits: int, dtype: torch.dtype) -> None:
    def call(operator: Any, *arguments: Any, **options: Any) -> Node:
        node = graph.call_function(operator, arguments, options)
        node.meta["val"] = operator(*torch.fx.map_arg(arguments, _fake_tensor), **options)
        return node

    partial_sums, acc_dtype = [], torch.promote_types(dtype, torch.float32)
    for total in sums.values():
        with graph.inserting_before(total):  # there, so that the matrix is freed no later than it was
            split_rows = call(aten.reshape.default, total.args[0], [splits, -1, _fake_tensor(total).numel()])
            partial_sums.append(call(aten.sum.dim_IntList, split_rows, [1], dtype=acc_dtype))
    with graph.inserting_before(output):
        joined = call(convert, call(aten.sum.dim_IntList, call(aten.cat.default, partial_sums, 1), [0]), dtype)
        start = 0
        for result in sums:
            end = start + len(_fake_tensor(result))
            output.replace_input_with(result, call(aten.slice.Tensor, joined, 0, start, end))
            start = end
    graph.eliminate_dead_code()


def _fake_tensor(node: Any) -> torch.Tensor:
    return node.meta["val"]
