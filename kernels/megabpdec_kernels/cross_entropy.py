"""A linear layer and its cross-entropy, without ever holding all the logits.

Rows go through a chunk at a time. The loss is a sum, so a chunk's gradients are known, up to one factor, while its
logits are still at hand: nothing is computed twice.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.fusion import fuse
from megabpdec_kernels.linear import linear, matmul_into

MAX_CHUNK_ROWS = 1024  # in a chunk: enough that the matmuls aren't bound by reading the weight
ALIGNMENT = 64  # tensor cores are several times slower on a width such as BERT's 30,522

Gather = Callable[[Tensor], Tensor]  # all-gathers a tensor over the ranks that shard the vocabulary


class Scores(NamedTuple):
    total: Tensor  # the weighted sum of the losses, and the only one with a gradient
    losses: Tensor  # 0 where a row isn't counted
    hits: Tensor | None  # whether the top prediction is the label; None in training


def reference_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, counted: Tensor
) -> Scores:
    logits = _upcast(F.linear(hidden, weight, bias))
    counts = counted.bool()
    losses = F.cross_entropy(logits, labels * counts, reduction="none") * counts
    return Scores((losses * counted).sum(), losses.detach(), (logits.argmax(1) == labels) & counts)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    counted: Tensor,
    fused: bool = False,
    gather: Gather = lambda values: values[None],
) -> Scores:
    """The cross-entropy of `linear(hidden, weight, bias)`. `counted` is a mask or a weight for each row's loss.

    With a shard of the vocabulary, labels are relative to its start, and `hidden` gets that shard's gradient.
    """
    if bias is None:
        bias = weight.new_zeros(len(weight))
    labels = labels.where((labels >= 0) & (labels < len(weight)), -1)
    if weight.element_size() == 2 and not weight.is_cpu and (padding := -len(weight) % ALIGNMENT):
        weight, bias = F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-math.inf)
    if torch.is_grad_enabled():
        total, losses = _LinearCrossEntropy.apply(hidden, weight, bias, labels, counted, fused, gather)
        return Scores(total, losses, None)
    chunks = _chunks(hidden, labels, counted.bool())
    results = [
        _evaluate_chunk(linear(chunk, weight, bias), chunk_labels, counts, gather)
        for chunk, chunk_labels, counts in chunks
    ]
    losses, hits = map(torch.cat, zip(*results, strict=True))
    return Scores((losses * counted).sum(), losses, hits)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        counted: Tensor,
        fused: bool,
        gather: Gather,
    ) -> tuple[Tensor, Tensor]:
        softmax_stats, compute_grad = _fused_passes() if fused else (_softmax_stats, _grad_logits)
        grad_hidden, grad_weight = hidden.new_empty(hidden.shape), torch.empty_like(weight)
        grad_bias = _upcast(torch.zeros_like(bias))
        chunk_losses: list[Tensor] = []
        for chunk, grad_chunk, chunk_labels, counts in _chunks(hidden, grad_hidden, labels, counted):
            logits = linear(chunk, weight, bias)
            stats = gather(softmax_stats(logits, chunk_labels))
            grad_logits, losses = compute_grad(logits, stats, chunk_labels, counts, grad_bias)
            matmul_into(grad_chunk, grad_logits, weight)
            matmul_into(grad_weight, grad_logits.T, chunk, accumulate=bool(chunk_losses))
            chunk_losses.append(losses)
            del logits, grad_logits  # before the next chunk's exist
        losses = torch.cat(chunk_losses)
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        ctx.mark_non_differentiable(losses)
        ctx.set_materialize_grads(False)
        return (losses * counted).sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, since `grad_total` has more digits than half precision, and under a loss scale a wider range.
        # A CPU does that by itself, an element at a time.
        gradients = [
            (gradient if gradient.is_cpu else _upcast(gradient)).mul_(grad_total) for gradient in ctx.gradients
        ]
        del ctx.gradients  # they are changed in place, so a second backward pass must fail
        return *gradients, None, None, None, None


def _chunks(*tensors: Tensor) -> zip:
    count = math.ceil(len(tensors[0]) / MAX_CHUNK_ROWS)
    size = math.ceil(len(tensors[0]) / count / 8) * 8
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _upcast(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _softmax_stats(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's log-sum-exp and its label's logit, over this shard of the vocabulary."""
    logits = _upcast(logits)
    label_logits = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)
    return torch.stack([logits.logsumexp(1), label_logits])


def _combine_stats(stats: Tensor) -> tuple[Tensor, Tensor]:
    return stats[:, 0].logsumexp(0), stats[:, 1].sum(0)


def _grad_logits(
    logits: Tensor, stats: Tensor, labels: Tensor, counted: Tensor, grad_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrites the logits with their gradient, and adds to `grad_bias`. Returns that gradient and each row's loss."""
    lse, label_logits = _combine_stats(stats)
    probs = _upcast(logits).sub_(lse[:, None]).exp_()
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        probs = torch.where(torch.arange(logits.shape[1], device=logits.device) == labels[:, None], probs - 1, probs)
    else:
        probs.scatter_add_(1, labels.clamp(min=0)[:, None], -(labels >= 0).to(probs.dtype)[:, None])
    probs *= counted[:, None]
    grad_bias += probs.sum(0)
    return logits.copy_(probs), (lse - label_logits) * counted.bool()


@cache
def _fused_passes() -> tuple[Callable[..., Any], Callable[..., Any]]:
    return fuse(_softmax_stats), fuse(_grad_logits)


def _evaluate_chunk(logits: Tensor, labels: Tensor, counted: Tensor, gather: Gather) -> tuple[Tensor, Tensor]:
    max_logits, predictions = _upcast(logits).max(1)
    stats = gather(torch.cat([_softmax_stats(logits, labels), torch.stack([max_logits, predictions == labels])]))
    lse, label_logits = _combine_stats(stats)
    hits = stats[:, 3].gather(0, stats[:, 2].argmax(0, keepdim=True))[0].bool()
    return (lse - label_logits) * counted, hits & counted
