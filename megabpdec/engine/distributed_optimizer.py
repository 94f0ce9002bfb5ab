"""Dynamic loss scaling for fp16. The rule and the fields are DeepSpeed's, so a checkpoint suits any ZeRO stage.

ZeRO 1 and 2: each data rank updates a flat fp32 shard of the weights, and the ranks then gather the result.

DeepSpeed's own stages 1 and 2 launch several kernels for each parameter, read the gradient norm on the host, and
all-reduce where a reduce-scatter would do. Here the norm, the clipping and the decision to skip stay on the device.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.config import Config
from megabpdec.distributed.collectives import all_gather_into
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import StageModule
from megabpdec.engine import memory
from megabpdec.engine.grad_reducer import ALIGNMENT, Bucket, GradientReducer, Placement, split_into_buckets
from megabpdec.optim.build import Group, build_optimizer, create_state, parameter_groups, sync_copies

INITIAL_SCALE_POWER = 16
WINDOW = 1000  # steps without an overflow, after which the scale doubles
HYSTERESIS = 2  # overflows that it takes to halve a scale that has just grown


@dataclass
class LossScaler:
    cur_scale: float = 2.0**INITIAL_SCALE_POWER
    cur_iter: float = 0
    last_overflow_iter: float = -1
    cur_hysteresis: float = HYSTERESIS

    def update(self, overflowed: bool) -> None:
        stable = self.cur_iter - self.last_overflow_iter - 1
        if overflowed:
            self.last_overflow_iter = self.cur_iter
            if self.cur_hysteresis > 1:
                self.cur_hysteresis -= 1
            else:
                self.cur_scale = max(self.cur_scale / 2, 1)
        elif stable > 0 and stable % WINDOW == 0:
            self.cur_scale, self.cur_hysteresis = 2 * self.cur_scale, HYSTERESIS
        self.cur_iter += 1


class DistributedOptimizer:
    """Tensors in and out are this rank's tensor-parallel shard. `DeepSpeedBackend` has the same methods."""

    def __init__(self, runner: StageModule, config: Config, parallel_dims: ParallelDims, dtype: torch.dtype) -> None:
        self.module: nn.Module = runner
        self._layout, self._clip, parallel = parallel_dims, config.optimizer.clip, config.parallel
        self._state_device = torch.device("cpu") if parallel.offload else parallel_dims.dist_ctx.device
        self._scaler = LossScaler() if dtype == torch.float16 else None
        self._placements: dict[nn.Parameter, tuple[Tensor, Placement]] = {}

        weights, groups = dict(runner.model.named_weights()), parameter_groups(runner.model, config, parallel_dims)
        buckets = [bucket for group in groups for bucket in self._flatten(group, weights, dtype)]
        depths = {id(parameter): depth for depth, parameter in enumerate(weights.values())}
        self._buckets = sorted(buckets, key=lambda bucket: -depths[id(bucket.parameters[0])])
        # A lone rank's shard is the whole gradient, so it can accumulate there.
        every_micro_batch = parallel.zero == 2 or (parallel_dims.data.size == 1 and not parallel.offload)
        self._reducer = GradientReducer(self._buckets, parallel_dims.data, every_micro_batch)
        self.optimizer, self.optimizer_name = build_optimizer(groups, config, parallel_dims.dist_ctx.device)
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
        sync_copies(self.optimizer, self._layout.dist_ctx.device)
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
        parallel_dims, members = self._layout, {name: weights[name] for name in group["names"]}
        buckets = [
            Bucket([members[name] for name in names], parallel_dims.data, dtype, parallel_dims.dist_ctx.device)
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
        dist_ctx, groups = self._layout.dist_ctx, self.optimizer.param_groups
        mine = [group["params"][0].grad for group in groups if group["copies"] is None or group["copies"].index == 0]
        # In two stages, since a CPU's fp32 sum of millions of squares is off by 1e-3.
        parts = [torch.linalg.vector_norm(gradient.view(-1, ALIGNMENT), dim=1) for gradient in mine]
        norms = torch.cat(parts) if parts else torch.zeros(1, device=dist_ctx.device)
        squares = norms.square_().sum(dtype=torch.float64).to(dist_ctx.device)
        if dist_ctx.world_size > 1:
            dist.all_reduce(squares)
        return squares.sqrt()

    def _gather_weights(self) -> None:
        torch._foreach_copy_([b.own_weights for b in self._buckets], [b.master_shard for b in self._buckets])
        if (data := self._layout.data).size > 1:
            for bucket in self._buckets:
                all_gather_into(bucket.weights, bucket.own_weights, group=data.group)
