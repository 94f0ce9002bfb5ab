"""What our optimizers have in common: they update ZeRO's flat shards, and clip and skip steps on the device."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

ParamGroup = dict[str, Any]  # see `parameter_groups`


class ShardedOptimizer(torch.optim.Optimizer, ABC):
    """Takes the groups of `parameter_groups`.

    Like PyTorch's fused optimizers, it divides gradients by `grad_scale` and changes nothing if `found_inf` is 1,
    without reading either on the host.
    """

    _step_supports_amp_scaling = True

    def __init__(self, groups: list[ParamGroup], device: torch.device, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._device = device  # of collectives; an offloaded shard is on the CPU
        self.grad_scale, self.found_inf = torch.ones(()), torch.zeros(())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for shard in group["params"]:  # DeepSpeed calls once for each group, and empties the others
                gradient = shard.grad.div_(self.grad_scale)
                self._update(shard, gradient, group, skip=self.found_inf.to(shard.device).bool())

    @abstractmethod
    def _update(self, shard: Tensor, gradient: Tensor, group: ParamGroup, skip: Tensor) -> None:
        """May overwrite the gradient, which is unscaled and clipped. If `skip` is true, it needn't be finite."""

    def _fused_adamw(self, target: Tensor, shard: Tensor, group: ParamGroup, weight_decay: float) -> None:
        """Update the shard's moments, and apply AdamW's step to `target`. A skipped step changes neither."""
        assert shard.grad is not None
        state, (beta1, beta2) = self.state[shard], group["betas"]
        adamw(
            [target],
            [shard.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[state["step"]],
            fused=True,
            found_inf=self.found_inf.to(shard.device),
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=weight_decay,
            eps=group["eps"],
            maximize=False,
        )
