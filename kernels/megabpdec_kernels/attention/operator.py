"""Wraps an attention kernel as a PyTorch operator, which `torch.compile` keeps in its graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise

Gradients = tuple[Tensor, Tensor, Tensor]  # of the query, the key and the value

# An operator takes no tuples, so a `EncodedTask` travels flat, in the order that `_problem` reads.
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor limits, "
    "Tensor? token_keys, Tensor? site_keys, "
    "SymInt max_queries, SymInt max_keys, float rate, float score_scale"
)
_PROBLEM_TENSORS = 8
_NO_GRADIENTS = (None,) * 9  # for all that follows the value

_LIBRARY = torch.library.Library("megabpdec", "FRAGMENT")


class Problem(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    packing: Packing
    noise: Noise | None
    score_scale: float


def forward_outputs(query: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the output and the logs of the softmax denominators."""
    rows, heads, head_size = query.shape
    return query.new_empty(rows, heads, head_size), query.new_empty(heads, rows, dtype=torch.float32)


def backward_outputs(query: Tensor, key: Tensor) -> Gradients:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


def joined_backward_outputs(query: Tensor, key: Tensor) -> list[Tensor]:
    """Gradients side by side, as [rows, parts, heads, head size]: one tensor, or two if the keys have other rows.

    That is the gradient of a fused projection, so a compiled block has nothing to concatenate.
    """
    (queries, heads, head_size), keys = query.shape, key.shape[0]
    if queries == keys:
        return [query.new_empty(queries, 3, heads, head_size)]
    return [query.new_empty(queries, 1, heads, head_size), query.new_empty(keys, 2, heads, head_size)]


def as_operator(
    name: str,
    forward: Callable[[Problem], tuple[Tensor, Tensor]],
    backward: Callable[[Problem, Tensor, Tensor, Tensor], Sequence[Tensor]],
    joined: bool = False,
) -> Callable[[Problem], Tensor]:
    """`backward` is given the two results of `forward`, and the output's gradient.

    It returns `Gradients`, or if `joined`, tensors like those of `joined_backward_outputs`.
    """
    gradient_shapes = joined_backward_outputs if joined else backward_outputs
    run_forward = _define(
        f"{name}_forward({_PROBLEM}) -> (Tensor, Tensor)",
        lambda *flat: forward(_problem(*flat)),
        lambda query, *_: forward_outputs(query),
    )
    run_backward = _define(
        f"{name}_backward(Tensor out_gradient, Tensor out, Tensor log_totals, {_PROBLEM}) -> Tensor[]",
        lambda out_gradient, out, log_totals, *flat: backward(_problem(*flat), out, log_totals, out_gradient),
        lambda _gradient, _out, _logs, query, key, *_: list(gradient_shapes(query, key)),
    )

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *flat: Any) -> Tensor:
            out, log_totals = run_forward(*flat)
            ctx.save_for_backward(out, log_totals, *flat[:_PROBLEM_TENSORS])
            ctx.numbers = flat[_PROBLEM_TENSORS:]
            return out

        @staticmethod
        def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
            gradients = run_backward(out_gradient, *ctx.saved_tensors, *ctx.numbers)
            return *(_parted(gradients) if joined else gradients), *_NO_GRADIENTS

    # The compiler sees through this operator to the two above, so compiled code pays nothing for autograd.
    # Its cache knows them only by name: rename them whenever the shapes of their results change.
    _LIBRARY.define(f"{name}({_PROBLEM}) -> Tensor")
    _LIBRARY.impl(name, Attention.apply, "CompositeImplicitAutograd")
    traceable = getattr(torch.ops.megabpdec, name).default

    def solve(problem: Problem) -> Tensor:
        query, key, value, packing, noise, score_scale = problem
        rate, token_keys, site_keys = noise if noise and noise.rate else (0.0, None, None)
        attend = traceable if torch.compiler.is_compiling() else Attention.apply
        return attend(query, key, value, *packing[:3], token_keys, site_keys, *packing[3:], rate, score_scale)

    return solve


def _define(schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    """Not with `torch.library.custom_op`, whose wrappers take the host longer than a launch does."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megabpdec::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.megabpdec, name).default


def _parted(joined: list[Tensor]) -> list[Tensor]:
    """Not with `unbind`: Inductor drops a concatenation only when it undoes a split of the same dimension."""
    gradients = []
    for tensor in joined:
        rows, parts, heads, head_size = tensor.shape
        columns = tensor.flatten(1).split_with_sizes([heads * head_size] * parts, 1)
        gradients += [part.view(rows, heads, head_size) for part in columns]
    return gradients


def _problem(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Problem:
    query_offsets, key_offsets, limits, token_keys, site_keys, max_queries, max_keys, rate, score_scale = rest
    packing = Packing(query_offsets, key_offsets, limits, max_queries, max_keys)
    return Problem(query, key, value, packing, Noise(rate, token_keys, site_keys) if rate else None, score_scale)
