"""Attention through the Triton kernels, as a PyTorch operator that `torch.compile` keeps in its graph.

Without a GPU, set TRITON_INTERPRET=1 before importing this module. Triton itself may be imported already.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from megabpdec_kernels.attention.fused import launch
from megabpdec_kernels.attention.reference import Packing
from megabpdec_kernels.dropout import Noise

MIN_HEAD, MAX_HEAD = 16, 128
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# An operator takes no tuples, so a `launch.Problem` travels flat, in the order that `_problem` reads.
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor limits, "
    "Tensor? token_keys, Tensor? site_keys, "
    "SymInt max_queries, SymInt max_keys, float rate, float score_scale"
)
_PROBLEM_TENSORS = 8


def triton_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None) -> Tensor:
    """An `Attend`. Head sizes that aren't multiples of 16 cost a padded copy of the inputs."""
    _require_support(query)
    _require_agreement(query, key, value, packing, noise)
    head_size = query.shape[2]
    if padding := -head_size % launch.ALIGNMENT:
        query, key, value = (pad(tensor, (0, padding)) for tensor in (query, key, value))
    rate, token_keys, site_keys = noise if noise and noise.rate else (0.0, None, None)
    out, _ = _attention(query, key, value, *packing[:3], token_keys, site_keys, *packing[3:], rate, head_size**-0.5)
    return out[..., :head_size] if padding else out


def _require_support(query: Tensor) -> None:
    if not MIN_HEAD <= query.shape[-1] <= MAX_HEAD:
        raise ValueError(f"Triton attention takes head sizes from {MIN_HEAD} to {MAX_HEAD}, not {query.shape[-1]}")
    if query.dtype not in DTYPES:
        raise ValueError(f"Triton attention takes bf16, fp16 or fp32, not {query.dtype}")
    if launch.INTERPRETED and query.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bf16 wrongly: use fp32 or fp16 without a GPU")
    if not launch.INTERPRETED and not query.is_cuda:
        raise ValueError("Triton attention needs tensors on a GPU, or TRITON_INTERPRET=1 before it is imported")


def _require_agreement(query: Tensor, key: Tensor, value: Tensor, packing: Packing, noise: Noise | None) -> None:
    """The kernels follow raw pointers, so a mismatch would read the wrong memory instead of failing."""
    queries, heads, head_size = query.shape
    expected = {
        "key": (key, query.dtype, (key.shape[0], heads, head_size)),
        "value": (value, query.dtype, key.shape),
        "query_offsets": (packing.query_offsets, torch.int32, (packing.query_offsets.numel(),)),
        "key_offsets": (packing.key_offsets, torch.int32, packing.query_offsets.shape),
        "limits": (packing.limits, torch.int32, (queries,)),
    }
    if noise:
        expected["token_keys"] = (noise.token_keys, torch.int32, (queries,))
        expected["site_keys"] = (noise.site_keys, torch.int32, (heads, noise.site_keys.shape[-1]))
    for name, (tensor, dtype, shape) in expected.items():
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != query.device:
            raise ValueError(
                f"{name} must be {dtype} {list(shape)} on {query.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def _problem(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> launch.Problem:
    query_offsets, key_offsets, limits, token_keys, site_keys, max_queries, max_keys, rate, score_scale = rest
    packing = Packing(query_offsets, key_offsets, limits, max_queries, max_keys)
    noise = Noise(rate, token_keys, site_keys) if rate else None
    return launch.Problem(query, key, value, packing, noise, score_scale)


@torch.library.custom_op("megabpdec::attention", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor)")
def _attention(*flat_problem: Any) -> tuple[Tensor, Tensor]:
    problem = _problem(*flat_problem)
    outputs = launch.forward_outputs(problem.query)
    launch.forward_launch(problem, *outputs).run()
    return outputs


@torch.library.custom_op(
    "megabpdec::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out_gradient, Tensor out, Tensor log_totals, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
)
def _attention_backward(
    out_gradient: Tensor, out: Tensor, log_totals: Tensor, *flat_problem: Any
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _problem(*flat_problem)
    gradients = launch.backward_outputs(problem.query, problem.key)
    for step in launch.backward_launches(problem, out, log_totals, out_gradient, gradients):
        step.run()
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_PROBLEM_TENSORS])
    ctx.numbers = inputs[_PROBLEM_TENSORS:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, out_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attention_backward(out_gradient, *ctx.saved_tensors, *ctx.numbers)
    return *gradients, *[None] * (_PROBLEM_TENSORS + len(ctx.numbers) - len(gradients))


_attention.register_fake(lambda query, *_: launch.forward_outputs(query))
_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_fake(lambda _gradient, _out, _logs, query, key, *_: launch.backward_outputs(query, key))
