"""ZeRO 3, through DeepSpeed. Everything that touches that library is here, with the reason for each workaround."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.config.schema import OptimizerConfig, ParallelConfig
from megabpdec.distributed import collectives
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import StageModule
from megabpdec.distributed.replicas import all_reduce_replicas
from megabpdec.engine import memory
from megabpdec.errors import UserError
from megabpdec.optim.build import OPTIMIZERS, create_state
from megabpdec.optim.sharded import ParamGroup

# Left to guess, DeepSpeed warns on CPU and can choose another device than we do.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed


class DeepSpeedBackend:
    """Has the methods of `DistributedOptimizer`, where they are described."""

    def __init__(
        self,
        stage: StageModule,
        groups: list[ParamGroup],
        parallel_dims: ParallelDims,
        parallel: ParallelConfig,
        config: OptimizerConfig,
        dtype: torch.dtype,
        num_micro_batches: int,
    ) -> None:
        if dtype not in deepspeed.get_accelerator().supported_dtypes():
            raise UserError(f"DeepSpeed's ZeRO 3 can't train in {dtype} on this device. Set train.precision=auto.")
        device, offload = parallel_dims.dist_ctx.device, parallel.offload
        self._dp, self._device, self._num_micro_batches = parallel_dims.data, device, num_micro_batches
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # Newer PyTorch renames two collectives that DeepSpeed still calls.
        warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")
        # DeepSpeed's shared-memory collectives compile at run time, and a killed build blocks later runs.
        # The whole table is replaced, since reading it takes seconds to probe for compilers.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        ds_config = _deepspeed_config(device, dtype, offload, config.clip, num_micro_batches)
        members = [list(group["params"]) for group in groups]
        with redirect_stdout(io.StringIO()):
            deepspeed.init_distributed()
            mpu = _mpu(parallel_dims)
            self._allocate(stage, ds_config, mpu, dtype)
            for group in groups:
                _prepare_for_gradient_norm(group, parallel.sequence)
            self.optimizer, self.optimizer_title = _build_optimizer(groups, config, device, offload)
            self.optimizer.register_step_pre_hook(lambda *_: all_reduce_replicas(self.optimizer, device))
            self._engine = deepspeed.initialize(model=stage, optimizer=self.optimizer, mpu=mpu, config=ds_config)[0]
        self.module: nn.Module = self._engine
        zero = self._engine.optimizer
        for group, parameters in zip(self.optimizer.param_groups, members, strict=True):
            positions = [zero.grad_position[zero.get_param_id(parameter)] for parameter in parameters]
            group["slices"] = [slice(start, start + size) for _, start, size in positions]
            group["cuts"] = [range(0, size * self._dp.size + 1, size) for _, _, size in positions]
            group["dtype"] = dtype
        create_state(self.optimizer, zero.fp32_partitioned_groups_flat)
        self.scaler = zero.loss_scaler if dtype == torch.float16 else None
        if self.scaler:  # the trainer reports repeated overflows, without a traceback
            self.scaler.raise_error_at_min_scale = False

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        """`output` is always the loss, since ZeRO 3 runs without a pipeline."""
        self._engine.set_gradient_accumulation_boundary(is_last)  # or it would expect `num_micro_batches` in each step
        self._engine.backward(output * self._num_micro_batches)  # DeepSpeed divides by this number
        if not is_last:
            self._engine.step()  # only counts the micro-batch

    def reduce_gradients(self) -> None:
        """Nothing to do: DeepSpeed reduce-scatters in `backward`, and a hook in `step` reduces over replicas."""

    def step(self) -> Tensor:
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else float("inf")
        return torch.as_tensor(norm, dtype=torch.float64, device=self._device)

    def read(self, parameter: nn.Parameter, state: str | None = None) -> Tensor:
        if state:
            return deepspeed.utils.safe_get_full_optimizer_state(parameter, state)
        return deepspeed.utils.safe_get_full_fp32_param(parameter)

    @torch.no_grad()
    def write(self, parameter: Any, value: Tensor, state: str | None = None) -> None:
        if state is None and parameter.numel():
            parameter.data.copy_(value)
        # DeepSpeed's setter for full tensors fails on a size that the ranks don't divide.
        size = parameter.ds_tensor.numel()
        shard = value.flatten()[self._dp.index * size :][:size]
        shard = F.pad(shard, (0, size - len(shard)))
        self._engine.optimizer.set_local_hp_param(shard, parameter, state)
        if state is None:
            parameter.ds_tensor.copy_(shard)

    def close(self) -> None:
        self._engine.destroy()
        deepspeed.utils.groups.mpu = None  # a global, which a later engine without tensor parallelism would inherit

    def _allocate(self, stage: StageModule, ds_config: dict[str, Any], mpu: Any, dtype: torch.dtype) -> None:
        """Allocate the weights one at a time, so that each is sharded before the next exists."""
        for parameter in stage.parameters():
            zeros = torch.zeros(parameter.shape, dtype=dtype, device=self._device)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros))
            module = nn.ParameterList([parameter])
            deepspeed.zero.Init(module, data_parallel_group=self._dp.group, config_dict_or_path=ds_config, mpu=mpu)


def _build_optimizer(
    groups: list[ParamGroup], config: OptimizerConfig, device: torch.device, offload: bool
) -> tuple[torch.optim.Optimizer, str]:
    """The optimizer and its title. DeepSpeed clips and skips by itself, so apex's AdamW will do where it works."""
    if config.name == "adamw" and device.type == "cuda" and not offload:
        with suppress(ImportError, RuntimeError):  # the second: apex was built without its CUDA extensions
            from apex.optimizers import FusedAdam

            adam = FusedAdam(groups, lr=config.lr, betas=config.betas, eps=config.eps, adam_w_mode=True)
            return adam, "apex FusedAdam"
    spec = OPTIMIZERS[config.name]
    return spec.build(groups, config, device), spec.title


def _prepare_for_gradient_norm(group: ParamGroup, sequence_parallel: bool) -> None:
    """DeepSpeed takes the norm before our hook in `step` runs, so sequence parallelism sums inside autograd."""
    for parameter in group["params"]:
        parameter.tensor_model_parallel = group["is_tp_sharded"]  # so that DeepSpeed counts each weight once
        if group["replicas"] and sequence_parallel:
            parameter.register_hook(partial(collectives.all_reduce, group=group["replicas"]))  # runs before ZeRO's
    group["has_duplicate_gradient"] = group["replicas"] is not None and group["replicas"].index > 0


def _mpu(parallel_dims: ParallelDims) -> Any:
    """Our process groups, as Megatron's `mpu`. DeepSpeed's own grid would create three more for each rank."""
    if parallel_dims.tensor.size == 1:
        return None
    getters = {}
    for name, group in (("data", parallel_dims.data), ("model", parallel_dims.tensor)):
        for what, value in (("group", group.group), ("rank", group.index), ("world_size", group.size)):
            getters[f"get_{name}_parallel_{what}"] = lambda value=value: value
    return SimpleNamespace(**getters)


def _deepspeed_config(
    device: torch.device, dtype: torch.dtype, offload: bool, max_norm: float, num_micro_batches: int
) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    zero: dict[str, Any] = {
        "stage": 3,
        "reduce_bucket_size": memory.BUCKET_ELEMENTS,
        "allgather_bucket_size": memory.BUCKET_ELEMENTS,
        # By default DeepSpeed keeps up to a billion gathered weights for the backward pass: all of most encoders.
        "stage3_max_reuse_distance": memory.BUCKET_ELEMENTS,
        "stage3_max_live_parameters": memory.LIVE_BUCKETS * memory.BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": memory.PERSISTENCE_THRESHOLD,
        "stage3_prefetch_bucket_size": memory.BUCKET_ELEMENTS,
        "overlap_comm": on_gpu,
        "sub_group_size": 1 << 60,  # one flat shard for each parameter group, as in ZeRO 1 and 2
    }
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only reported
        "gradient_accumulation_steps": num_micro_batches,
        "gradient_clipping": max_norm,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU optimizer compiles at run time
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16},
        "communication_data_type": "fp32",  # a sum in half precision would depend on the number of ranks
        "data_types": {"grad_accum_dtype": "fp32"},
        "timers": {"throughput": {"enabled": False}},  # they synchronise the GPU
    }
