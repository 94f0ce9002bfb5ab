"""Wraps an attention kernel as a PyTorch operator, which `torch.compile` keeps in its graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise

Gradients = tuple[Tensor, Tensor, Tensor]  # of the query, the key and the value

# An operator takes no tuples, so a `Problem` travels flat, in the order that `_problem` reads.
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor limits, "
    "Tensor? token_keys, Tensor? site_keys, "
    "SymInt max_queries, SymInt max_keys, float rate, float score_scale"
)
_PROBLEM_TENSORS = 8


class Problem(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    packing: Packing
    noise: Noise | None
    score_scale: float


def forward_outputs(query: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the output and the logs of the softmax denominators."""
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def backward_outputs(query: Tensor, key: Tensor) -> Gradients:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


def as_operator(
    name: str,
    forward: Callable[[Problem], tuple[Tensor, Tensor]],
    backward: Callable[[Problem, Tensor, Tensor, Tensor], Gradients],
) -> Callable[[Problem], Tensor]:
    """`backward` is given the two results of `forward`, and the output's gradient."""
    attention = torch.library.custom_op(
        f"megabpdec::{name}",
        lambda *flat: forward(_problem(*flat)),
        mutates_args=(),
        schema=f"({_PROBLEM}) -> (Tensor, Tensor)",
    )
    attention_backward = torch.library.custom_op(
        f"megabpdec::{name}_backward",
        lambda out_gradient, out, log_totals, *flat: backward(_problem(*flat), out, log_totals, out_gradient),
        mutates_args=(),
        schema=f"(Tensor out_gradient, Tensor out, Tensor log_totals, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    )

    def differentiate(ctx: Any, out_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = attention_backward(out_gradient, *ctx.saved_tensors, *ctx.numbers)
        return *gradients, *[None] * (_PROBLEM_TENSORS + len(ctx.numbers) - len(gradients))

    def solve(problem: Problem) -> Tensor:
        query, key, value, packing, noise, score_scale = problem
        rate, token_keys, site_keys = noise if noise and noise.rate else (0.0, None, None)
        return attention(query, key, value, *packing[:3], token_keys, site_keys, *packing[3:], rate, score_scale)[0]

    attention.register_fake(lambda query, *_: forward_outputs(query))
    attention.register_autograd(differentiate, setup_context=_save)
    attention_backward.register_fake(lambda _gradient, _out, _logs, query, key, *_: backward_outputs(query, key))
    return solve


def _problem(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Problem:
    query_offsets, key_offsets, limits, token_keys, site_keys, max_queries, max_keys, rate, score_scale = rest
    packing = Packing(query_offsets, key_offsets, limits, max_queries, max_keys)
    return Problem(query, key, value, packing, Noise(rate, token_keys, site_keys) if rate else None, score_scale)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_PROBLEM_TENSORS])
    ctx.numbers = inputs[_PROBLEM_TENSORS:]
    ctx.mark_non_differentiable(output[1])
