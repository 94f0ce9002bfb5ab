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
from megabpdec_kernels.linear import linear, multiply_into

MOST_ROWS = 1024  # in a chunk: enough that the products aren't bound by reading the weight
ALIGNMENT = 64  # tensor cores are several times slower on a width such as BERT's 30,522

Gather = Callable[[Tensor], Tensor]  # stacks a tensor from each holder of a share of the vocabulary


class Scores(NamedTuple):
    total: Tensor  # the weighted sum of the losses, and the only one with a gradient
    losses: Tensor  # 0 where a row isn't counted
    hits: Tensor | None  # whether the best guess is right; skipped in training


def reference_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, counted: Tensor
) -> Scores:
    logits = _widened(F.linear(hidden, weight, bias))
    counts = counted.bool()
    losses = F.cross_entropy(logits, labels * counts, reduction="none") * counts
    return Scores((losses * counted).sum(), losses.detach(), (logits.argmax(1) == labels) & counts)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    counted: Tensor,
    fused: bool = False,
    gather: Gather = lambda values: values[None],
) -> Scores:
    """`counted` says whether each row counts, or with what weight.

    Given a share of the vocabulary, labels count from its start, and `hidden` gets that share's gradient.
    """
    labels = labels.where((labels >= 0) & (labels < len(weight)), -1)
    if weight.element_size() == 2 and not weight.is_cpu and (padding := -len(weight) % ALIGNMENT):
        weight, bias = F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-math.inf)
    if torch.is_grad_enabled():
        total, losses = _WithGradients.apply(hidden, weight, bias, labels, counted, fused, gather)
        return Scores(total, losses, None)
    chunks = _chunks(hidden, labels, counted.bool())
    parts = [_score(linear(rows, weight, bias), wanted, counts, gather) for rows, wanted, counts in chunks]
    losses, hits = map(torch.cat, zip(*parts, strict=True))
    return Scores((losses * counted).sum(), losses, hits)


class _WithGradients(torch.autograd.Function):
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
        summarise, differentiate = _fused_passes() if fused else (_summarise, _differentiate)
        of_hidden, of_weight = hidden.new_empty(hidden.shape), torch.empty_like(weight)
        of_bias = _widened(torch.zeros_like(bias))
        parts: list[Tensor] = []
        for rows, of_rows, wanted, counts in _chunks(hidden, of_hidden, labels, counted):
            logits = linear(rows, weight, bias)
            of_logits, losses = differentiate(logits, gather(summarise(logits, wanted)), wanted, counts, of_bias)
            multiply_into(of_rows, of_logits, weight)
            multiply_into(of_weight, of_logits.T, rows, adds=bool(parts))
            parts.append(losses)
            del logits, of_logits  # before the next chunk's exist
        losses = torch.cat(parts)
        ctx.gradients = of_hidden, of_weight, of_bias
        ctx.mark_non_differentiable(losses)
        ctx.set_materialize_grads(False)
        return (losses * counted).sum(), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Widened, since the factor has more digits than half precision, and under a loss scale a wider range.
        # A CPU does that by itself, an element at a time.
        gradients = [(gradient if gradient.is_cpu else _widened(gradient)).mul_(factor) for gradient in ctx.gradients]
        del ctx.gradients  # they are changed in place, so a second backward pass must fail
        return *gradients, None, None, None, None


def _chunks(*tensors: Tensor) -> zip:
    count = math.ceil(len(tensors[0]) / MOST_ROWS)
    size = math.ceil(len(tensors[0]) / count / 8) * 8
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _summarise(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's log of the softmax denominator, and its label's logit, as far as this share goes."""
    logits = _widened(logits)
    of_label = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)
    return torch.stack([logits.logsumexp(1), of_label])


def _combine(summaries: Tensor) -> tuple[Tensor, Tensor]:
    return summaries[:, 0].logsumexp(0), summaries[:, 1].sum(0)


def _differentiate(
    logits: Tensor, summaries: Tensor, labels: Tensor, counted: Tensor, of_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits' gradient, written over them, and each row's loss. Adds to the bias's gradient."""
    normalisers, of_label = _combine(summaries)
    chances = _widened(logits).sub_(normalisers[:, None]).exp_()
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        chances = torch.where(
            torch.arange(logits.shape[1], device=logits.device) == labels[:, None], chances - 1, chances
        )
    else:
        chances.scatter_add_(1, labels.clamp(min=0)[:, None], -(labels >= 0).to(chances.dtype)[:, None])
    chances *= counted[:, None]
    of_bias += chances.sum(0)
    return logits.copy_(chances), (normalisers - of_label) * counted.bool()


@cache
def _fused_passes() -> tuple[Callable[..., Any], Callable[..., Any]]:
    return fuse(_summarise), fuse(_differentiate)


def _score(logits: Tensor, labels: Tensor, counted: Tensor, gather: Gather) -> tuple[Tensor, Tensor]:
    best, guess = _widened(logits).max(1)
    summaries = gather(torch.cat([_summarise(logits, labels), torch.stack([best, guess == labels])]))
    normalisers, of_label = _combine(summaries)
    hits = summaries[:, 3].gather(0, summaries[:, 2].argmax(0, keepdim=True))[0].bool()
    return (normalisers - of_label) * counted, hits & counted
