"""The distributed optimizer (ZeRO 1 and 2), with gradient clipping and fp16 loss scaling.

Each data-parallel rank updates a flat fp32 shard of the master weights, and the ranks then all-gather the result.
DeepSpeed's own stages 1 and 2 launch several kernels for each parameter, read the gradient norm on the host, and
all-reduce where a reduce-scatter would do. Here the norm, the clipping and the decision to skip stay on the device.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.config.schema import OptimizerConfig, ParallelConfig
from megabpdec.distributed.collectives import all_gather_into
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import StageModule
from megabpdec.distributed.replicas import all_reduce_replicas
from megabpdec.engine import memory
from megabpdec.engine.grad_reducer import ALIGNMENT, Bucket, GradientReducer, ShardRange
from megabpdec.optim.build import OPTIMIZERS, create_state
from megabpdec.optim.sharded import ParamGroup

GROWTH_INTERVAL = 1000  # steps without an overflow, after which the scale doubles
HYSTERESIS = 2  # overflows that it takes to halve a scale that has just grown


@dataclass
class LossScaler:
    """Dynamic loss scaling for fp16. The rule and the fields are DeepSpeed's, so a checkpoint suits any ZeRO stage."""

    cur_scale: float = 2.0**16
    cur_iter: float = 0
    last_overflow_iter: float = -1
    cur_hysteresis: float = HYSTERESIS

    def update(self, overflowed: bool) -> None:
        stable_steps = self.cur_iter - self.last_overflow_iter - 1
        if overflowed:
            self.last_overflow_iter = self.cur_iter
            if self.cur_hysteresis > 1:
                self.cur_hysteresis -= 1
            else:
                self.cur_scale = max(self.cur_scale / 2, 1)
        elif stable_steps > 0 and stable_steps % GROWTH_INTERVAL == 0:
            self.cur_scale, self.cur_hysteresis = 2 * self.cur_scale, HYSTERESIS
        self.cur_iter += 1


class DistributedOptimizer:
    """`DeepSpeedBackend` has the same methods. `read` and `write` work on this rank's tensor-parallel shards."""

    def __init__(
        self,
        stage: StageModule,
        groups: list[ParamGroup],
        parallel_dims: ParallelDims,
        parallel: ParallelConfig,
        config: OptimizerConfig,
        dtype: torch.dtype,
    ) -> None:
        self.module: nn.Module = stage
        self._dist_ctx, self._dp, self._max_norm = parallel_dims.dist_ctx, parallel_dims.data, config.clip
        self._state_device = torch.device("cpu") if parallel.offload else self._dist_ctx.device
        self.scaler = LossScaler() if dtype == torch.float16 else None
        self._ranges: dict[nn.Parameter, tuple[Tensor, ShardRange]] = {}  # with the group's flat shard

        buckets = [bucket for group in groups for bucket in self._flatten(group, dtype)]
        forward_order = {parameter: index for index, parameter in enumerate(stage.parameters())}
        self._buckets = sorted(buckets, key=lambda bucket: -forward_order[bucket.parameters[0]])
        # With one data-parallel rank, the shard is the full gradient, so gradients can accumulate in it.
        reduce_every_micro_batch = parallel.zero == 2 or (self._dp.size == 1 and not parallel.offload)
        self._reducer = GradientReducer(self._buckets, self._dp, reduce_every_micro_batch)
        spec = OPTIMIZERS[config.name]
        self.optimizer, self.optimizer_title = spec.build(groups, config, self._dist_ctx.device), spec.title
        create_state(self.optimizer, [group["params"][0] for group in groups])

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        """One micro-batch's backward pass: from the loss, or from a pipeline stage's output and its gradient."""
        if gradient is None and self.scaler:
            output = output * self.scaler.cur_scale
        self._reducer.backward(output, gradient, is_last)

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        self._reducer.finish()
        all_reduce_replicas(self.optimizer, self._dist_ctx.device)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Clip and apply the data-parallel ranks' mean gradient, unless its norm isn't finite. Returns that norm."""
        scale = self._dp.size * (self.scaler.cur_scale if self.scaler else 1)  # the shards hold the mean times this
        norm = self._gradient_norm() / scale
        clip_divisor = ((norm + 1e-6) / self._max_norm).clamp(min=1) if self._max_norm else torch.ones_like(norm)
        grad_scale = (clip_divisor * scale).to(self._state_device, torch.float32)
        found_inf = (~norm.isfinite()).to(self._state_device, torch.float32)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # As under torch.amp.GradScaler: the optimizer's kernel divides by the one, and skips on the other.
            vars(self.optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
            self.optimizer.step()
        elif not found_inf:  # any other optimizer makes the host wait for the device
            torch._foreach_div_([bucket.gradient_shard for bucket in self._buckets], grad_scale)
            self.optimizer.step()
        self._all_gather_weights()
        if self.scaler:  # the next step's loss scale depends on this step, so fp16 waits for the device
            self.scaler.update(overflowed=not norm.isfinite())
        return norm

    def read(self, parameter: nn.Parameter, state: str | None = None) -> Tensor:
        """The fp32 master weight, or the named optimizer state of it, gathered from the data-parallel ranks."""
        part, in_parameter = self._local_part(parameter, state)
        full = torch.zeros_like(parameter, dtype=torch.float32)
        full.view(-1)[in_parameter] = part
        if self._dp.size > 1:
            dist.all_reduce(full, group=self._dp.group)
        return full

    @torch.no_grad()
    def write(self, parameter: nn.Parameter, value: Tensor, state: str | None = None) -> None:
        """Set the master weight and the model's copy of it, or else the named optimizer state."""
        part, in_parameter = self._local_part(parameter, state)
        part.copy_(value.flatten()[in_parameter])
        if state is None:
            parameter.copy_(value)

    def close(self) -> None:
        """Ends training, so that the garbage collector can free the model and the optimizer once they are dropped."""
        self._reducer.close()

    def _flatten(self, group: ParamGroup, dtype: torch.dtype) -> list[Bucket]:
        """Put the group's parameters in buckets, and replace them in the group by this rank's flat fp32 shard."""
        buckets = [Bucket(members, self._dp, dtype, self._dist_ctx.device) for members in _split_into_buckets(group)]
        master = torch.zeros(sum(bucket.shard_size for bucket in buckets), device=self._state_device)
        master.grad = gradient = torch.zeros_like(master)
        offset = 0
        for bucket in buckets:
            part = slice(offset, offset + bucket.shard_size)
            bucket.master_shard, bucket.gradient_shard = master[part], gradient[part]
            for parameter, shard_range in zip(bucket.parameters, bucket.shard_ranges(offset), strict=True):
                self._ranges[parameter] = master, shard_range
            offset = part.stop
        ranges = [self._ranges[member][1] for member in group["params"]]
        slices, cuts = [each.in_shard for each in ranges], [each.cuts for each in ranges]
        group.update(params=[master], dtype=dtype, slices=slices, cuts=cuts)
        return buckets

    def _local_part(self, parameter: nn.Parameter, state: str | None) -> tuple[Tensor, slice]:
        master, shard_range = self._ranges[parameter]
        flat = self.optimizer.state[master][state] if state else master
        return flat[shard_range.in_shard], shard_range.in_parameter

    def _gradient_norm(self) -> Tensor:
        """The global gradient norm. Of a replicated weight, only the first replica counts."""
        device, groups = self._dist_ctx.device, self.optimizer.param_groups
        counted = [group for group in groups if group["replicas"] is None or group["replicas"].index == 0]
        # In two stages, since a CPU's fp32 sum of millions of squares is off by 1e-3.
        parts = [torch.linalg.vector_norm(group["params"][0].grad.view(-1, ALIGNMENT), dim=1) for group in counted]
        norms = torch.cat(parts) if parts else torch.zeros(1, device=device)
        squares = norms.square_().sum(dtype=torch.float64).to(device)
        if self._dist_ctx.world_size > 1:
            dist.all_reduce(squares)
        return squares.sqrt()

    def _all_gather_weights(self) -> None:
        torch._foreach_copy_([b.weight_shard for b in self._buckets], [b.master_shard for b in self._buckets])
        if self._dp.size > 1:
            for bucket in self._buckets:
                all_gather_into(bucket.weights, bucket.weight_shard, group=self._dp.group)


def _split_into_buckets(group: ParamGroup) -> list[list[nn.Parameter]]:
    """The embeddings get buckets of their own: their gradients come last, and would delay any others in the bucket."""
    buckets: list[list[nn.Parameter]] = []
    filled, was_embedding = 0, None
    for name, parameter in zip(group["names"], group["params"], strict=True):
        is_embedding = name.startswith("embeddings.")
        if filled >= memory.REDUCE_BUCKET_ELEMENTS or is_embedding != was_embedding:
            buckets.append([])
            filled = 0
        buckets[-1].append(parameter)
        filled, was_embedding = filled + parameter.numel(), is_embedding
    return buckets
