"""Muon over ZeRO's flat shards, with AdamW for the weights that Muon doesn't suit.

The momentum stays sharded. Only the Newton-Schulz iteration needs whole matrices, and the ranks share that work.
"""

import math
from collections import Counter
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.model.detection import GENERATOR
from megabpdec.optim import whole_matrices
from megabpdec.optim.sharded import ParamGroup, ShardedOptimizer
from megabpdec.optim.whole_matrices import MatrixBatch, matrix_batches

MOMENTUM = "momentum_buffer"  # the state's name in `torch.optim.Muon`
COEFFICIENTS = 3.4445, -4.7750, 2.0315  # of the quintic that each iteration applies to the singular values
MIN_NORM = 1e-7
BATCH_COPIES = 5  # the most tensors of a batch's size that exist at once


def uses_muon(name: str, ndim: int) -> bool:
    """The blocks' matrices, but not their tables. A user's module (`own`) could have embeddings, or fused matrices."""
    is_excluded = any(part in name for part in (".own.", ".head_bias.", ".table."))
    return ndim == 2 and name.removeprefix(GENERATOR).startswith(("encoder.", "decoder.")) and not is_excluded


def workspace_elements(shapes: dict[str, torch.Size], ranks: int) -> float:
    """The temporaries of the largest batch of matrices, if this many ranks share these weights."""
    counts = Counter(shape for name, shape in shapes.items() if uses_muon(name, len(shape)))
    sizes = [(shape.numel(), count * shape.numel() / ranks) for shape, count in counts.items()]
    return BATCH_COPIES * max((max(one, min(share, whole_matrices.BATCH_ELEMENTS)) for one, share in sizes), default=0)


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Newton-Schulz on a stack of matrices, which it overwrites. It takes their singular values to roughly 1."""
    a, b, c = COEFFICIENTS
    # In two stages, since a CPU's fp32 sum of millions of squares is off by 1e-3.
    row_norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = matrices.div_(torch.linalg.vector_norm(row_norms, dim=1, keepdim=True).clamp_(min=MIN_NORM))
    is_tall = x.shape[1] > x.shape[2]  # the Gram matrix is that of the shorter side
    for _ in range(iterations):
        gram = x.mT @ x if is_tall else x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, gram, beta=a) if is_tall else torch.baddbmm(x, gram, x, beta=a)
    return x


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class ShardedMuon(ShardedOptimizer):
    """`torch.optim.Muon` with Nesterov momentum and `match_rms_adamw`, whose constant 0.2 is `rms` here."""

    def _update(self, shard: Tensor, gradient: Tensor, group: ParamGroup, skip: Tensor) -> None:
        if MOMENTUM not in group["state_names"]:
            self._fused_adamw(shard, shard, group, group["weight_decay"])
            return
        apply, momentum = ~skip, self.state[shard][MOMENTUM]  # in a skipped step, the update is zero
        momentum.lerp_(gradient.masked_fill_(skip, 0), apply * (1 - group["momentum"]))
        update = gradient.lerp_(momentum, apply * group["momentum"])
        shard.mul_(1 - apply * (group["lr"] * group["weight_decay"]))
        if "batches" not in group:  # ZeRO lays the shard out after the optimizer is built
            group["batches"] = matrix_batches(group)
        for batch in group["batches"]:
            self._add_orthogonalized(shard, update, batch, group)

    def _add_orthogonalized(self, shard: Tensor, update: Tensor, batch: MatrixBatch, group: ParamGroup) -> None:
        dtype = torch.bfloat16 if group["dtype"] != torch.float32 and self._has_fast_bf16 else torch.float32
        flat, replicas = torch.cat(batch.pieces(update)).to(self._device, dtype), group["replicas"]
        if replicas is None or replicas.index == 0:
            flat = batch.gather(flat)
            flat = orthogonalize(flat, group["iterations"])
            flat = batch.scatter(flat)
        if replicas and len(flat):  # a replica's own matmuls might round differently, and it would drift
            dist.broadcast(flat, replicas.ranks[0], group=replicas.group)
        weights = batch.pieces(shard)
        steps = flat.to(shard).split_with_sizes([len(piece) for piece in weights])
        torch._foreach_add_(weights, steps, alpha=-group["lr"] * group["rms"] * math.sqrt(max(batch.shape)))

    @cached_property
    def _has_fast_bf16(self) -> bool:
        return has_fast_bf16(self._device)
