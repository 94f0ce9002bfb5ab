"""LAMB over ZeRO's flat shards. Its trust ratios need the norms of whole tensors, which no rank holds."""

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.optim.sharded import ParamGroup, ShardedOptimizer


class ShardedLamb(ShardedOptimizer):
    """Biases and norms take plain Adam steps."""

    def _update(self, shard: Tensor, gradient: Tensor, group: ParamGroup, skip: Tensor) -> None:
        update = self._adam_update(shard, gradient.masked_fill_(skip, 0), group, skip)
        if group["is_matrix"]:
            self._scale_by_trust_ratio(update, shard, group)
        shard.add_(update.masked_fill_(skip, 0), alpha=-group["lr"])

    def _adam_update(self, shard: Tensor, gradient: Tensor, group: ParamGroup, skip: Tensor) -> Tensor:
        state, (beta1, beta2), apply = self.state[shard], group["betas"], ~skip
        step = state["step"].add_(apply).double()
        exp_avg = state["exp_avg"].lerp_(gradient, apply * (1 - beta1))
        exp_avg_sq = state["exp_avg_sq"].lerp_(gradient.square_(), apply * (1 - beta2))
        update = (exp_avg_sq / (1 - beta2**step)).sqrt_().add_(group["eps"]).reciprocal_().mul_(exp_avg)
        return update.div_(1 - beta1**step).add_(shard, alpha=group["weight_decay"])

    def _scale_by_trust_ratio(self, update: Tensor, shard: Tensor, group: ParamGroup) -> None:
        slices = group["slices"]
        norms = [torch.linalg.vector_norm(flat[s], dtype=torch.float64) for flat in (shard, update) for s in slices]
        squares = torch.stack(norms).square().to(self._device)
        for process_group in group["shard_groups"]:
            dist.all_reduce(squares, group=process_group)
        weight_norms, update_norms = squares.sqrt().to(shard).view(2, -1)
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        for weight_slice, ratio in zip(slices, ratios, strict=True):
            update[weight_slice] *= ratio
