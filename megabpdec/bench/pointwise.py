"""The chains that memory bounds, forward and backward: as our model runs them here, and in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.bench.results import Row
from megabpdec.bench.timing import Side, Work, compare, timed
from megabpdec.bench.workload import Workload, batch_of, micro_batch
from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Dropout, DropoutSite, LayerNorm, RotaryEmbedding, activate
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec_kernels.cross_entropy import linear_cross_entropy
from megabpdec_kernels.fusion import fuse

COPY_BYTES = 1 << 28  # far more than any cache holds


class Chain(NamedTuple):
    name: str
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]  # of its inputs
    least_moved: int | None  # values that the two passes must read or write; None where products bound it
    weights: tuple[Tensor, ...] = ()


def measure(workload: Workload) -> list[Row]:
    run, device, dtype = workload.run(), workload.device, workload.dtype
    is_fused = workload.compiles(run)
    batch, rows = batch_of(run, micro_batch(run)).to(device), []
    tokens, bandwidth = batch.counts["tokens"], copy_rate(device)

    def passes(function: Callable[..., Tensor], chain: Chain) -> Work:
        inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in chain.shapes]
        gradient = torch.randn_like(function(*inputs))

        def work() -> float:
            torch.autograd.grad(function(*inputs), [*inputs, *chain.weights], gradient)
            return tokens

        return work

    in_blocks = block_chains(run.architecture, batch, run.config.model.dropout, dtype)
    chains = [chain._replace(ours=fuse(chain.ours)) if is_fused else chain for chain in in_blocks]
    for chain in [*chains, head_chain(run.architecture, batch, is_fused)]:
        ours = Side("ours (compiled)" if is_fused else "ours", partial(passes, chain.ours, chain), is_ours=True)
        for row in compare([ours, Side("plain", partial(passes, chain.plain, chain))], workload.turns, device):
            if row["status"] == "ok" and chain.least_moved:
                rate = chain.least_moved * dtype.itemsize * row["tokens_per_s"] / tokens
                row |= {"gb_per_s": rate / 1e9, "bandwidth_share": rate / bandwidth}
            rows.append({"chain": chain.name, **row})
    return rows


def copy_rate(device: torch.device) -> float:
    """Bytes read and written each second."""
    source, target = torch.ones(2, COPY_BYTES // 4, device=device)
    rounds = (timed(lambda: 2 * target.copy_(source).nbytes, device, repeats=4) for _ in range(3))
    return max(moved / seconds for moved, seconds in rounds)


def block_chains(architecture: Architecture, batch: Batch, rate: float, dtype: torch.dtype) -> Iterator[Chain]:
    tokens, hidden, mlp, device = len(batch.positions), architecture.hidden, architecture.mlp, batch.positions.device
    dropout, norm = Dropout(DropoutSite("bench", rate, 0), hidden).to(device), LayerNorm(hidden).to(device, dtype)
    rotation = RotaryEmbedding.at(batch.positions, architecture, dtype)
    cos, sin = rotation.cos, rotation.signed_sin[..., architecture.head_size // 2 :].repeat(1, 1, 2)

    def rotated(values: Tensor) -> Tensor:
        first, second = values.chunk(2, -1)
        return values * cos + torch.cat([-second, first], -1) * sin

    def gated(activation: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        wide, gate = values.chunk(2, -1)
        return activation(wide) * gate

    yield Chain(
        "bias + dropout + residual + LayerNorm",
        lambda values, bias, residual: norm(residual + dropout(values + bias, batch.dropout_keys)),
        lambda values, bias, residual: F.layer_norm(
            residual + F.dropout(values + bias, rate), (hidden,), norm.weight, norm.bias
        ),
        [(tokens, hidden), (hidden,), (tokens, hidden)],
        8 * tokens * hidden,
        (norm.weight, norm.bias),
    )
    yield Chain(
        "bias + GELU",
        lambda values, bias: activate(values + bias, architecture.activation),
        lambda values, bias: F.gelu(values + bias),
        [(tokens, mlp), (mlp,)],
        5 * tokens * mlp,
    )
    yield Chain(
        "GeGLU",
        lambda values: gated(lambda wide: activate(wide, architecture.activation), values),
        lambda values: gated(F.gelu, values),
        [(tokens, 2 * mlp)],
        8 * tokens * mlp,
    )
    heads = [(tokens, architecture.heads, architecture.head_size)]
    yield Chain("rotary", lambda values: rotation.apply(values), rotated, heads, 4 * tokens * hidden)


def head_chain(architecture: Architecture, batch: Batch, is_fused: bool) -> Chain:
    labels, hidden, words = batch.labels.long(), architecture.hidden, architecture.vocab_size
    counted = labels != NO_LABEL
    return Chain(
        "linear + cross-entropy",
        lambda values, weight, bias: linear_cross_entropy(values, weight, bias, labels, counted, is_fused).total,
        lambda *inputs: F.cross_entropy(F.linear(*inputs).float(), labels, ignore_index=NO_LABEL, reduction="sum"),
        [(len(labels), hidden), (words, hidden), (words,)],
        None,
    )
