"""StableAdamW (arXiv 2304.13013): AdamW with update clipping, over ZeRO's flat shards.

A tensor's learning rate is divided by the RMS of its gradient over the root of its second moment, if that is above 1.
"""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.optim.sharded import ParamGroup, ShardedOptimizer


class ShardedStableAdamW(ShardedOptimizer):
    """Every operation covers a whole group, so the number of kernel launches hardly grows with the model's depth."""

    def _update(self, shard: Tensor, gradient: Tensor, group: ParamGroup, skip: Tensor) -> None:
        update = torch.zeros_like(shard)
        self._fused_adamw(update, shard, group, weight_decay=0)
        if group["weight_decay"]:
            update.add_(shard, alpha=-group["lr"] * group["weight_decay"])
        held = {index: part for index, part in enumerate(group["slices"]) if part.stop > part.start}
        mean_squares = self._mean_squares(shard, gradient, group, held)
        factors = mean_squares.clamp_(min=1).rsqrt_().to(shard).masked_fill_(skip, 0)
        if held:  # each factor is spread from its weight's start to the next weight's, and so over any padding too
            spans = pairwise([0, *[part.start for part in held.values()][1:], len(shard)])
            spread = [factors[index].expand(stop - start) for index, (start, stop) in zip(held, spans, strict=True)]
            shard.addcmul_(update, torch.cat(spread, out=gradient))

    def _mean_squares(self, shard: Tensor, gradient: Tensor, group: ParamGroup, held: dict[int, slice]) -> Tensor:
        """For each whole weight, the mean of g² / max(v, eps²), where v is the bias-corrected second moment."""
        state = self.state[shard]
        correction = 1 - group["betas"][1] ** state["step"].double()
        floor = (correction * group["eps"] ** 2).to(shard).clamp_(min=torch.finfo(shard.dtype).tiny)
        ratios = gradient.mul_(state["exp_avg_sq"].maximum(floor).rsqrt_())
        # In float64, since a CPU's fp32 sum of millions of squares is off by 1e-3.
        parts, zero = [ratios[part] for part in held.values()], torch.zeros_like(correction)
        norms = dict(zip(held, torch._foreach_norm(parts, dtype=torch.float64), strict=True)) if held else {}
        sums = torch.stack([norms.get(index, zero) for index in range(len(group["slices"]))])
        sums = sums.square_().mul_(correction).to(self._device)
        for process_group in group["shard_groups"]:
            dist.all_reduce(sums, group=process_group)
        if "sizes" not in group:  # kept, since a copy to a GPU makes the host wait
            group["sizes"] = sums.new_tensor([shape.numel() for shape in group["shapes"]])
        return sums / group["sizes"]
