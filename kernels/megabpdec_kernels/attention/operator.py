"""Wraps an attention kernel as a PyTorch operator, which `torch.compile` keeps in its graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels.attention.reference import RelativeTerms, VarlenMetadata, WindowMetadata
from megabpdec_kernels.dropout import DropoutSeeds

# An operator takes no tuples, so `AttentionInputs` are passed flattened, in the order that `_unflatten` reads.
_INPUTS_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor limits, "
    "Tensor? token_seeds, Tensor? site_seeds, "
    "Tensor? order, Tensor? starts, Tensor? ends, Tensor? query_starts, Tensor? query_ends, "
    "Tensor? query_positions, Tensor? key_positions, Tensor? buckets, Tensor? bias, Tensor? keys, Tensor? queries, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, float rate, float softmax_scale"
)
_NUM_INPUT_TENSORS = 19
_TABLES = slice(16, 19)  # the relative tables, which get gradients as the query, the key and the value do
_NO_WINDOW = (None,) * len(WindowMetadata._fields)
_NOT_RELATIVE = (None,) * len(RelativeTerms._fields)

_LIBRARY = torch.library.Library("megabpdec", "FRAGMENT")


class AttentionInputs(NamedTuple):
    """The inputs of one attention call."""

    query: Tensor
    key: Tensor
    value: Tensor
    varlen: VarlenMetadata
    seeds: DropoutSeeds | None
    softmax_scale: float
    relative: RelativeTerms | None = None


def forward_outputs(query: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates the output, and each query's log-sum-exp as [heads, queries]."""
    rows, heads, head_size = query.shape
    return query.new_empty(rows, heads, head_size), query.new_empty(heads, rows, dtype=torch.float32)


def backward_outputs(query: Tensor, key: Tensor) -> list[Tensor]:
    """Allocates dQ, dK and dV."""
    return [query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)]


def joined_backward_outputs(query: Tensor, key: Tensor) -> list[Tensor]:
    """Allocates dQ, dK and dV side by side, as [tokens, parts, heads, head size].

    They share one tensor, or take two if the numbers of queries and keys differ.
    That is the gradient of a fused projection, so a compiled block has nothing to concatenate.
    """
    (queries, heads, head_size), keys = query.shape, key.shape[0]
    if queries == keys:
        return [query.new_empty(queries, 3, heads, head_size)]
    return [query.new_empty(queries, 1, heads, head_size), query.new_empty(keys, 2, heads, head_size)]


def as_operator(
    name: str,
    forward: Callable[[AttentionInputs], tuple[Tensor, Tensor]],
    backward: Callable[[AttentionInputs, Tensor, Tensor, Tensor], Sequence[Tensor]],
    joined: bool = False,
) -> Callable[[AttentionInputs], Tensor]:
    """Registers a kernel's two passes as operators, and returns a differentiable function that calls them.

    `backward` is given the two results of `forward`, and the output's gradient.
    It returns tensors like those of `backward_outputs`, or if `joined`, of `joined_backward_outputs`.
    After those comes a contiguous gradient for each of `RelativeTerms.tables`, in that table's dtype.
    """

    def gradient_shapes(*flat: Any) -> list[Tensor]:
        tables = [table.new_empty(table.shape) for table in flat[_TABLES] if table is not None]
        return (joined_backward_outputs if joined else backward_outputs)(*flat[:2]) + tables

    run_forward = _define(
        f"{name}_forward({_INPUTS_SCHEMA}) -> (Tensor, Tensor)",
        lambda *flat: forward(_unflatten(*flat)),
        lambda query, *_: forward_outputs(query),
    )
    run_backward = _define(
        f"{name}_backward(Tensor grad_out, Tensor out, Tensor lse, {_INPUTS_SCHEMA}) -> Tensor[]",
        lambda grad_out, out, lse, *flat: backward(_unflatten(*flat), out, lse, grad_out),
        lambda _grad_out, _out, _lse, *flat: gradient_shapes(*flat),
    )

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *flat: Any) -> Tensor:
            out, lse = run_forward(*flat)
            ctx.save_for_backward(out, lse, *flat[:_NUM_INPUT_TENSORS])
            ctx.scalars = flat[_NUM_INPUT_TENSORS:]
            return out

        @staticmethod
        def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
            out, lse, *flat = ctx.saved_tensors + ctx.scalars
            gradients = list(run_backward(grad_out, out, lse, *flat))
            by_input: list[Tensor | None] = [None] * len(flat)
            for index in reversed(range(len(flat))[_TABLES]):
                if flat[index] is not None:
                    by_input[index] = gradients.pop()
            by_input[:3] = _split_gradients(gradients) if joined else gradients
            return tuple(by_input)

    # The compiler sees through this operator to the two above, so compiled code pays nothing for autograd.
    # Its cache knows them only by name: rename them whenever the shapes of their results change.
    _LIBRARY.define(f"{name}({_INPUTS_SCHEMA}) -> Tensor")
    _LIBRARY.impl(name, Attention.apply, "CompositeImplicitAutograd")
    traceable = getattr(torch.ops.megabpdec, name).default

    def run(inputs: AttentionInputs) -> Tensor:
        query, key, value, varlen, seeds, softmax_scale, relative = inputs
        rate, token_seeds, site_seeds = seeds if seeds and seeds.rate else (0.0, None, None)
        attend = traceable if torch.compiler.is_compiling() else Attention.apply
        tensors = (*varlen[:3], token_seeds, site_seeds, *(varlen.window or _NO_WINDOW), *(relative or _NOT_RELATIVE))
        return attend(query, key, value, *tensors, varlen.max_seqlen_q, varlen.max_seqlen_k, rate, softmax_scale)

    return run


def _define(schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    """Defines an operator. `torch.library.custom_op` is avoided: its wrappers cost more host time than a launch."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megabpdec::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.megabpdec, name).default


def _split_gradients(joined: list[Tensor]) -> list[Tensor]:
    """Splits joined gradients. Inductor drops a later concatenation after a split, but not after `unbind`."""
    gradients = []
    for tensor in joined:
        rows, parts, heads, head_size = tensor.shape
        columns = tensor.flatten(1).split_with_sizes([heads * head_size] * parts, 1)
        gradients += [part.view(rows, heads, head_size) for part in columns]
    return gradients


def _unflatten(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> AttentionInputs:
    *tensors, max_seqlen_q, max_seqlen_k, rate, softmax_scale = rest
    cu_seqlens_q, cu_seqlens_k, limits, token_seeds, site_seeds, *optional = tensors
    ranges, terms = optional[: len(_NO_WINDOW)], optional[len(_NO_WINDOW) :]
    window = None if ranges[0] is None else WindowMetadata(*ranges)
    relative = None if terms[0] is None else RelativeTerms(*terms)
    varlen = VarlenMetadata(cu_seqlens_q, cu_seqlens_k, limits, max_seqlen_q, max_seqlen_k, window)
    seeds = DropoutSeeds(rate, token_seeds, site_seeds) if rate else None
    return AttentionInputs(query, key, value, varlen, seeds, softmax_scale, relative)
