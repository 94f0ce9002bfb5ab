"""ZeRO 3, which is DeepSpeed's. Everything that touches that library is here, with the reason for each workaround."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.config import Config
from megabpdec.distributed import collectives
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import StageModule
from megabpdec.engine import memory
from megabpdec.engine.distributed_optimizer import LossScaler
from megabpdec.errors import UserError
from megabpdec.optim.build import Group, build_optimizer, create_state, parameter_groups, sync_copies

# Left to guess, DeepSpeed warns on CPU and can choose a device that we don't.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed

SCALER_FIELDS = [field.name for field in fields(LossScaler)]


class DeepSpeedBackend:
    """Tensors in and out are this rank's tensor-parallel shard. `DistributedOptimizer` has the same methods."""

    def __init__(
        self, runner: StageModule, config: Config, parallel_dims: ParallelDims, dtype: torch.dtype, micro_batches: int
    ) -> None:
        if dtype not in deepspeed.get_accelerator().supported_dtypes():
            raise UserError(f"DeepSpeed's ZeRO 3 can't train in {dtype} on this device. Set train.precision=auto.")
        self._layout, self._micro_batches, device = parallel_dims, micro_batches, parallel_dims.dist_ctx.device
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # Newer PyTorch renames two collectives that DeepSpeed still calls.
        warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")
        # Its shared-memory collectives compile at run time, and a killed build blocks later runs.
        # The table is replaced, since reading it takes seconds to probe for compilers.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        settings = _settings(config, parallel_dims, dtype, micro_batches)
        groups = parameter_groups(runner.model, config, parallel_dims)
        members = [list(group["params"]) for group in groups]
        with redirect_stdout(io.StringIO()):
            deepspeed.init_distributed()
            grid = _grid(parallel_dims)
            self._allocate(runner, settings, grid, dtype)
            for group in groups:
                _prepare_for_gradient_norm(group)
            self.optimizer, self.optimizer_name = build_optimizer(groups, config, device)
            self.optimizer.register_step_pre_hook(lambda optimizer, *_: sync_copies(optimizer, device))
            self._engine = deepspeed.initialize(model=runner, optimizer=self.optimizer, mpu=grid, config=settings)[0]
        self.module: nn.Module = self._engine
        for group, parameters in zip(self.optimizer.param_groups, members, strict=True):
            group["spans"] = list(map(self._span, parameters))
        create_state(self.optimizer, self._engine.optimizer.fp32_partitioned_groups_flat)
        if self._engine.fp16_enabled():  # the loop reports a run of overflows, without a traceback
            self._engine.optimizer.loss_scaler.raise_error_at_min_scale = False

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        """`output` is always the loss, since there is no pipeline."""
        self._engine.backward(output * self._micro_batches)  # it would average over them
        if not is_last:
            self._engine.step()  # which only counts the micro-batch

    def step(self) -> Tensor:
        """Returns the gradient norm, which is infinite if the step was skipped."""
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else float("inf")
        return torch.as_tensor(norm, dtype=torch.float64, device=self._layout.dist_ctx.device)

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The fp32 weight or one of its moments, gathered from the data ranks."""
        if moment:
            return deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
        return deepspeed.utils.safe_get_full_fp32_param(parameter)

    @torch.no_grad()
    def write(self, parameter: Any, value: Tensor, moment: str | None = None) -> None:
        """Set the fp32 weight and the copy that the model computes with, or one of the moments."""
        if moment is None and parameter.numel():
            parameter.data.copy_(value)
        # Its setter for whole tensors fails on a size that the ranks don't divide.
        size = parameter.ds_tensor.numel()
        share = value.flatten()[self._layout.data.index * size :][:size]
        share = F.pad(share, (0, size - len(share)))
        self._engine.optimizer.set_local_hp_param(share, parameter, moment)
        if moment is None:
            parameter.ds_tensor.copy_(share)

    def working_copy(self, parameter: nn.Parameter) -> Tensor | None:
        """None, since no data rank has a whole one of its own."""
        return None

    @property
    def loss_scaler(self) -> dict[str, float]:
        """Empty unless the run is in fp16."""
        if not self._engine.fp16_enabled():
            return {}
        return {name: getattr(self._engine.optimizer.loss_scaler, name) for name in SCALER_FIELDS}

    @loss_scaler.setter
    def loss_scaler(self, state: dict[str, float]) -> None:
        if self._engine.fp16_enabled():
            for name in state.keys() & set(SCALER_FIELDS):
                setattr(self._engine.optimizer.loss_scaler, name, state[name])

    def _allocate(self, runner: StageModule, settings: dict[str, Any], grid: Any, dtype: torch.dtype) -> None:
        """Give weights memory one at a time, so that each is shared out before the next exists."""
        for parameter in runner.parameters():
            zeros = torch.zeros(parameter.shape, dtype=dtype, device=self._layout.dist_ctx.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros))
            deepspeed.zero.Init(
                module=nn.ParameterList([parameter]),
                data_parallel_group=self._layout.data.group,
                config_dict_or_path=settings,
                mpu=grid,
            )

    def _span(self, parameter: Any) -> slice:
        """Where this rank's part of a weight lies in its group's flat shard."""
        wrapper = self._engine.optimizer
        _, start, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
        return slice(start, start + size)


def _prepare_for_gradient_norm(group: Group) -> None:
    """DeepSpeed takes the norm before `sync_copies` runs, so partial gradients are summed inside autograd."""
    for parameter in group["params"]:
        parameter.tensor_model_parallel = group["is_split"]  # by this mark, it counts each weight once
        if group["copies"] and group["copies_are_partial"]:
            parameter.register_hook(
                partial(collectives.all_reduce, axis=group["copies"])
            )  # runs before ZeRO's own hooks
    group["copies_are_partial"] = False


def _grid(parallel_dims: ParallelDims) -> Any:
    """Our process groups, as DeepSpeed asks for them. Its own grid would make three more for each rank."""
    if parallel_dims.tensor.size == 1:
        return None
    answers = {}
    for name, axis in (("data", parallel_dims.data), ("model", parallel_dims.tensor)):
        for fact, value in (("group", axis.group), ("rank", axis.index), ("world_size", axis.size)):
            answers[f"get_{name}_parallel_{fact}"] = lambda value=value: value
    return SimpleNamespace(**answers)


def _settings(config: Config, parallel_dims: ParallelDims, dtype: torch.dtype, micro_batches: int) -> dict[str, Any]:
    on_gpu = parallel_dims.dist_ctx.device.type == "cuda"
    zero: dict[str, Any] = {
        "stage": 3,
        "reduce_bucket_size": memory.BUCKET_ELEMENTS,
        "allgather_bucket_size": memory.BUCKET_ELEMENTS,
        # By default it keeps up to a billion gathered weights for the backward pass: all of most encoders.
        "stage3_max_reuse_distance": memory.BUCKET_ELEMENTS,
        "stage3_max_live_parameters": memory.LIVE_BUCKETS * memory.BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": memory.KEPT_WHOLE,
        "stage3_prefetch_bucket_size": memory.BUCKET_ELEMENTS,
        "overlap_comm": on_gpu,
        "sub_group_size": 1 << 60,  # one flat shard for each group, as in the other stages
    }
    if config.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only reported
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": config.optimizer.clip,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # that one compiles at run time
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16},
        "communication_data_type": "fp32",  # sums in half precision would depend on the number of ranks
        "data_types": {"grad_accum_dtype": "fp32"},
        "timers": {"throughput": {"enabled": False}},  # they synchronise the GPU
    }
