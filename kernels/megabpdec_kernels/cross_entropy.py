"""A linear layer and its cross-entropy, without ever holding all the logits.

Rows go through a chunk at a time. The loss is a sum, so a chunk's gradients are known, up to one factor, while its
logits are still at hand: nothing is computed twice. In distillation, the teacher's logits come in the same chunks.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec_kernels.fusion import fuse
from megabpdec_kernels.linear import linear, matmul_into

MAX_CHUNK_ROWS = 1024  # in a chunk: enough that the matmuls aren't bound by reading the weight
CPU_LSE_ELEMENTS = 1 << 21  # few enough logits to stay in cache
ALIGNMENT = 64  # tensor cores are several times slower on a width such as BERT's 30,522

Gather = Callable[[Tensor], Tensor]  # all-gathers a tensor over the ranks that shard the vocabulary
Observe = Callable[[Tensor], None]  # reads each chunk's logits in turn. They may have columns of padding


class Scores(NamedTuple):
    total: Tensor  # the weighted sum of the losses, and the only one with a gradient
    losses: Tensor  # 0 where a row isn't counted
    hits: Tensor | None  # whether the top prediction is the label; None in training
    divergences: Tensor | None = None  # each row's KL(teacher || student), if there are soft targets


class SoftTargets(NamedTuple):
    """A teacher's logits, as `linear(hidden, weight, bias)`. A bias of -inf gives a token no probability.

    A row's loss is (1 - kl_weight) * cross-entropy + kl_weight * temperature^2 * KL(teacher || student).
    """

    hidden: Tensor
    weight: Tensor  # for the same shard of the vocabulary as the student's
    bias: Tensor
    kl_weight: float
    temperature: float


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
    soft: SoftTargets | None = None,
    observe: Observe | None = None,
) -> Scores:
    """The cross-entropy of `linear(hidden, weight, bias)`. `counted` is a mask or a weight for each row's loss.

    With a shard of the vocabulary, labels are relative to its start, and `hidden` gets that shard's gradient.
    `soft` changes `total` and its gradient, while `losses` stays the cross-entropy. It is only for training.
    """
    if bias is None:
        bias = weight.new_zeros(len(weight))
    labels = labels.where((labels >= 0) & (labels < len(weight)), -1)
    weight, bias = _aligned(weight, bias)
    if soft or torch.is_grad_enabled():
        total, losses, divergences = _LinearCrossEntropy.apply(
            hidden, weight, bias, labels, counted, fused, gather, soft, observe
        )
        return Scores(total, losses, None, divergences)
    chunks = _chunks(hidden, labels, counted.bool())
    results = [
        _evaluate_chunk(_logits(chunk, weight, bias, observe), chunk_labels, counts, gather)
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
        soft: SoftTargets | None,
        observe: Observe | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        passes: tuple[Callable[..., Any], ...] = (
            (_distillation_stats, _distillation_grad) if soft else (_softmax_stats, _grad_logits)
        )
        compute_stats, compute_grad = map(_fused, passes) if fused else passes
        teacher_logits = _teacher_logits(soft) if soft else None
        grad_hidden, grad_weight = hidden.new_empty(hidden.shape), torch.empty_like(weight)
        grad_bias = _upcast(torch.zeros_like(bias))
        chunk_losses: list[Tensor] = []
        chunk_divergences: list[Tensor] = []
        for chunk, grad_chunk, chunk_labels, counts in _chunks(hidden, grad_hidden, labels, counted):
            logits = _logits(chunk, weight, bias, observe)
            teacher = (next(teacher_logits), soft.kl_weight, soft.temperature) if soft and teacher_logits else ()
            stats = gather(compute_stats(logits, chunk_labels, *teacher))
            grad_logits, losses, *divergence = compute_grad(logits, stats, chunk_labels, counts, grad_bias, *teacher)
            matmul_into(grad_chunk, grad_logits, weight)
            matmul_into(grad_weight, grad_logits.T, chunk, accumulate=bool(chunk_losses))
            chunk_losses.append(losses)
            chunk_divergences += divergence
            del logits, grad_logits, teacher  # before the next chunk's exist
        losses = torch.cat(chunk_losses)
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        ctx.set_materialize_grads(False)
        if not soft:
            ctx.mark_non_differentiable(losses)
            return (losses * counted).sum(), losses, None
        divergences = torch.cat(chunk_divergences)
        ctx.mark_non_differentiable(losses, divergences)
        return (losses.lerp(divergences * soft.temperature**2, soft.kl_weight) * counted).sum(), losses, divergences

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, since `grad_total` has more digits than half precision, and under a loss scale a wider range.
        # A CPU does that by itself, an element at a time.
        gradients = [
            (gradient if gradient.is_cpu else _upcast(gradient)).mul_(grad_total) for gradient in ctx.gradients
        ]
        del ctx.gradients  # they are changed in place, so a second backward pass must fail
        return *gradients, None, None, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor, observe: Observe | None) -> Tensor:
    logits = linear(hidden, weight, bias)
    if observe:
        observe(logits)
    return logits


def _aligned(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if weight.element_size() == 2 and not weight.is_cpu and (padding := -len(weight) % ALIGNMENT):
        return F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-math.inf)
    return weight, bias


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
    return torch.stack([_logsumexp(logits), label_logits])


def _logsumexp(logits: Tensor) -> Tensor:
    """Of each row. Uncompiled, `logsumexp` copies its input, so a CPU takes a few rows at a time."""
    if not logits.is_cpu or torch.compiler.is_compiling():
        return logits.logsumexp(1)
    return torch.cat([rows.logsumexp(1) for rows in logits.tensor_split(math.ceil(logits.numel() / CPU_LSE_ELEMENTS))])


def _combine_stats(stats: Tensor) -> tuple[Tensor, Tensor]:
    return stats[:, 0].logsumexp(0), stats[:, 1].sum(0)


def _grad_logits(
    logits: Tensor, stats: Tensor, labels: Tensor, counted: Tensor, grad_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrites the logits with their gradient, and adds to `grad_bias`. Returns that gradient and each row's loss."""
    gradient, losses = _cross_entropy_grad(logits, stats, labels)
    return _store_grad(gradient, logits, counted, grad_bias), losses * counted.bool()


def _cross_entropy_grad(logits: Tensor, stats: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's gradient and loss. It may overwrite the logits."""
    lse, label_logits = _combine_stats(stats)
    probs = _upcast(logits).sub_(lse[:, None]).exp_()
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        probs = torch.where(torch.arange(logits.shape[1], device=logits.device) == labels[:, None], probs - 1, probs)
    else:
        probs.scatter_add_(1, labels.clamp(min=0)[:, None], -(labels >= 0).to(probs.dtype)[:, None])
    return probs, lse - label_logits


def _store_grad(gradient: Tensor, logits: Tensor, counted: Tensor, grad_bias: Tensor) -> Tensor:
    gradient *= counted[:, None]
    grad_bias += gradient.sum(0)
    return logits.copy_(gradient)


def _teacher_logits(soft: SoftTargets) -> Iterator[Tensor]:
    weight, bias = _aligned(soft.weight, soft.bias)
    return (linear(chunk, weight, bias) for (chunk,) in _chunks(soft.hidden))


def _distillation_stats(logits: Tensor, labels: Tensor, teacher: Tensor, _: float, temperature: float) -> Tensor:
    """`_softmax_stats`, then at the temperature: both log-sum-exps, and the teacher's mean gap between the logits."""
    stats = _softmax_stats(logits, labels)
    student, teacher = _upcast(logits) / temperature, _upcast(teacher) / temperature
    student_lse, teacher_lse, is_padding = student.logsumexp(1), teacher.logsumexp(1), teacher.isneginf()
    gaps = student.neg_().add_(teacher)
    mean_gap = teacher.sub_(teacher_lse[:, None]).exp_().mul_(gaps).masked_fill_(is_padding, 0).sum(1)
    return torch.cat([stats, torch.stack([student_lse, teacher_lse, mean_gap])])


def _distillation_grad(
    logits: Tensor,
    stats: Tensor,
    labels: Tensor,
    counted: Tensor,
    grad_bias: Tensor,
    teacher: Tensor,
    kl_weight: float,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_grad_logits`, and also returns each row's KL divergence."""

    def softened(values: Tensor, lse: Tensor) -> Tensor:
        return (_upcast(values) / temperature).sub_(lse[:, None]).exp_()

    student_lse, teacher_lse = stats[:, 2].logsumexp(0), stats[:, 3].logsumexp(0)
    divergences = ((stats[:, 3] - teacher_lse).exp() * stats[:, 4]).sum(0) + student_lse - teacher_lse
    kl_gradient = softened(logits, student_lse).sub_(softened(teacher, teacher_lse))
    gradient, losses = _cross_entropy_grad(logits, stats, labels)
    gradient.mul_(1 - kl_weight).add_(kl_gradient, alpha=kl_weight * temperature)
    return _store_grad(gradient, logits, counted, grad_bias), losses * counted.bool(), divergences * counted.bool()


_fused = cache(fuse)


def _evaluate_chunk(logits: Tensor, labels: Tensor, counted: Tensor, gather: Gather) -> tuple[Tensor, Tensor]:
    max_logits, predictions = _upcast(logits).max(1)
    stats = gather(torch.cat([_softmax_stats(logits, labels), torch.stack([max_logits, predictions == labels])]))
    lse, label_logits = _combine_stats(stats)
    hits = stats[:, 3].gather(0, stats[:, 2].argmax(0, keepdim=True))[0].bool()
    return (lse - label_logits) * counted, hits & counted
