"""LAMB over ZeRO's flat shards. Its trust ratios need the norms of whole tensors, which no rank holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class ShardedLamb(torch.optim.Optimizer):
    """Each group is one flat shard, and has these entries besides AdamW's.

    `spans`: for each of the group's tensors, the slice of the shard that belongs to it, which may be empty.
    `sharers`: the process groups over which those tensors are spread.
    `is_matrix`: false for biases and norms, which take plain Adam steps.

    Like PyTorch's fused optimizers, it divides gradients by `grad_scale` and changes nothing if `found_inf` is 1,
    without reading either on the host.
    """

    def __init__(self, groups: list[dict[str, Any]], device: torch.device, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._device = device
        self.grad_scale, self.found_inf = torch.ones(()), torch.zeros(())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for shard in group["params"]:
                skips = self.found_inf.to(shard.device).bool()
                update = self._adam_update(shard, group, skips)
                if group["is_matrix"]:
                    self._scale_by_trust(update, shard, group)
                shard.add_(update.masked_fill_(skips, 0), alpha=-group["lr"])

    def _adam_update(self, shard: Tensor, group: dict[str, Any], skips: Tensor) -> Tensor:
        state, (first, second), applies = self.state[shard], group["betas"], ~skips
        assert shard.grad is not None
        gradient, step = shard.grad.div_(self.grad_scale).masked_fill_(skips, 0), state["step"].add_(applies).double()
        mean = state["exp_avg"].lerp_(gradient, applies * (1 - first))
        square = state["exp_avg_sq"].lerp_(gradient.square_(), applies * (1 - second))
        update = (square / (1 - second**step)).sqrt_().add_(group["eps"]).reciprocal_().mul_(mean)
        return update.div_(1 - first**step).add_(shard, alpha=group["weight_decay"])

    def _scale_by_trust(self, update: Tensor, shard: Tensor, group: dict[str, Any]) -> None:
        spans = group["spans"]
        norms = [
            torch.linalg.vector_norm(flat[span], dtype=torch.float64) for flat in (shard, update) for span in spans
        ]
        squares = torch.stack(norms).square().to(self._device)
        for sharers in group["sharers"]:
            dist.all_reduce(squares, group=sharers)
        of_weight, of_update = squares.sqrt().to(shard).view(2, -1)
        ratios = torch.where((of_weight > 0) & (of_update > 0), of_weight / of_update, 1)
        for span, ratio in zip(spans, ratios, strict=True):
            update[span] *= ratio
