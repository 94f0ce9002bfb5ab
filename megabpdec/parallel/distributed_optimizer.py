"""ZeRO 1 and 2: each data rank updates a flat fp32 shard of the weights, and the ranks then gather the result.

DeepSpeed's own stages 1 and 2 launch several kernels for each parameter, read the gradient norm on the host, and
all-reduce where a reduce-scatter would do. Here the norm, the clipping and the decision to skip stay on the device.
"""

from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.config import Config
from megabpdec.parallel import memory
from megabpdec.parallel.buckets import ALIGNMENT, Bucket, Placement, split_into_buckets
from megabpdec.parallel.collectives import all_gather_into
from megabpdec.parallel.gradients import GradientReducer
from megabpdec.parallel.layout import Layout
from megabpdec.parallel.loss_scaler import LossScaler
from megabpdec.parallel.optimizer import Group, build_optimizer, create_state, parameter_groups, sync_copies
from megabpdec.parallel.runner import Runner


class DistributedOptimizer:
    """Tensors in and out are this rank's tensor-parallel shard. `Zero3` has the same methods."""

    def __init__(self, runner: Runner, config: Config, layout: Layout, dtype: torch.dtype) -> None:
        self.module: nn.Module = runner
        self._layout, self._clip, parallel = layout, config.optimizer.clip, config.parallel
        self._state_device = torch.device("cpu") if parallel.offload else layout.world.device
        self._scaler = LossScaler() if dtype == torch.float16 else None
        self._placements: dict[nn.Parameter, tuple[Tensor, Placement]] = {}

        weights, groups = dict(runner.model.named_weights()), parameter_groups(runner.model, config, layout)
        buckets = [bucket for group in groups for bucket in self._flatten(group, weights, dtype)]
        depths = {id(parameter): depth for depth, parameter in enumerate(weights.values())}
        self._buckets = sorted(buckets, key=lambda bucket: -depths[id(bucket.parameters[0])])
        # A lone rank's shard is the whole gradient, so it can accumulate there.
        every_micro_batch = parallel.zero == 2 or (layout.data.size == 1 and not parallel.offload)
        self._reducer = GradientReducer(self._buckets, layout.data, every_micro_batch)
        self.optimizer, self.optimizer_name = build_optimizer(groups, config, layout.world.device)
        create_state(self.optimizer, [group["params"][0] for group in groups])

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        """From the loss, or from a pipeline stage's output and its gradient."""
        if gradient is None and self._scaler:
            output = output * self._scaler.cur_scale
        self._reducer.backward(output, gradient, is_last)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Applies the mean of the data ranks' gradients, unless its norm isn't finite. Returns that norm."""
        self._reducer.finish()
        sync_copies(self.optimizer, self._layout.world.device)
        excess = self._layout.data.size * (self._scaler.cur_scale if self._scaler else 1)
        norm = self._gradient_norm() / excess
        clipping = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else torch.ones_like(norm)
        # As under torch.amp.GradScaler: the optimizer's kernel divides by one of these, and skips on the other.
        vars(self.optimizer).update(
            grad_scale=(clipping * excess).to(self._state_device, torch.float32),
            found_inf=(~norm.isfinite()).to(self._state_device, torch.float32),
        )
        self.optimizer.step()
        self._gather_weights()
        if self._scaler:  # the next step's scale depends on this one, so fp16 waits for the device
            self._scaler.update(overflowed=not norm.isfinite())
        return norm

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The fp32 weight or one of its moments, gathered from the data ranks."""
        part, in_parameter = self._own_part(parameter, moment)
        whole = torch.zeros_like(parameter, dtype=torch.float32)
        whole.view(-1)[in_parameter] = part
        if self._layout.data.size > 1:
            dist.all_reduce(whole, group=self._layout.data.group)
        return whole

    @torch.no_grad()
    def write(self, parameter: nn.Parameter, value: Tensor, moment: str | None = None) -> None:
        """Set the fp32 weight and the copy that the model computes with, or one of the moments."""
        part, in_parameter = self._own_part(parameter, moment)
        part.copy_(value.flatten()[in_parameter])
        if moment is None:
            parameter.copy_(value)

    def working_copy(self, parameter: nn.Parameter) -> Tensor | None:
        """The weight that the model computes with, where each data rank has its own."""
        return parameter.data

    @property
    def loss_scaler(self) -> dict[str, float]:
        """Empty unless the run is in fp16."""
        return asdict(self._scaler) if self._scaler else {}

    @loss_scaler.setter
    def loss_scaler(self, state: dict[str, float]) -> None:
        if self._scaler:
            self._scaler = LossScaler(**{name: state.get(name, value) for name, value in self.loss_scaler.items()})

    def _flatten(self, group: Group, weights: dict[str, Any], dtype: torch.dtype) -> list[Bucket]:
        """Replaces the group's parameters by one flat shard: this rank's stretch of each of their buckets."""
        layout, members = self._layout, {name: weights[name] for name in group["names"]}
        buckets = [
            Bucket([members[name] for name in names], layout.data, dtype, layout.world.device)
            for names in split_into_buckets(members, memory.REDUCE_BUCKET_ELEMENTS)
        ]
        master = torch.zeros(sum(bucket.shard_size for bucket in buckets), device=self._state_device)
        master.grad = gradient = torch.zeros_like(master)
        offset = 0
        for bucket in buckets:
            stretch = slice(offset, offset + bucket.shard_size)
            bucket.master_shard, bucket.gradient_shard = master[stretch], gradient[stretch]
            for parameter, placement in zip(bucket.parameters, bucket.placements(offset), strict=True):
                self._placements[parameter] = master, placement
            offset = stretch.stop
        group.update(params=[master], spans=[self._placements[member][1].in_shard for member in members.values()])
        return buckets

    def _own_part(self, parameter: nn.Parameter, moment: str | None) -> tuple[Tensor, slice]:
        master, placement = self._placements[parameter]
        return (self.optimizer.state[master][moment] if moment else master)[placement.in_shard], placement.in_parameter

    def _gradient_norm(self) -> Tensor:
        """Over all ranks, counting each weight once."""
        world, groups = self._layout.world, self.optimizer.param_groups
        mine = [group["params"][0].grad for group in groups if group["copies"] is None or group["copies"].index == 0]
        # In two stages, since a CPU's fp32 sum of millions of squares is off by 1e-3.
        parts = [torch.linalg.vector_norm(gradient.view(-1, ALIGNMENT), dim=1) for gradient in mine]
        norms = torch.cat(parts) if parts else torch.zeros(1, device=world.device)
        squares = norms.square_().sum(dtype=torch.float64).to(world.device)
        if world.size > 1:
            dist.all_reduce(squares)
        return squares.sqrt()

    def _gather_weights(self) -> None:
        torch._foreach_copy_([b.own_weights for b in self._buckets], [b.master_shard for b in self._buckets])
        if (data := self._layout.data).size > 1:
            for bucket in self._buckets:
                all_gather_into(bucket.weights, bucket.own_weights, group=data.group)
