"""Everything that touches DeepSpeed, with the reason for each workaround."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.model.network import WORDS
from megabpdec.parallel.layout import Layout
from megabpdec.parallel.memory import BUCKET_ELEMENTS, KEPT_WHOLE, LIVE_BUCKETS
from megabpdec.parallel.optimizer import MOMENTS, build_optimizer, parameter_groups
from megabpdec.parallel.runner import Runner

# Left to guess, DeepSpeed warns on CPU and can choose a device that we don't.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology

SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def check_precision(dtype: torch.dtype) -> None:
    if dtype not in deepspeed.get_accelerator().supported_dtypes():
        raise UserError(f"DeepSpeed can't train in {dtype} on this device. Set train.precision=auto.")


class Zero:
    """A DeepSpeed engine, with or without a pipeline. Tensors in and out are this rank's tensor-parallel shard."""

    def __init__(self, runner: Runner, config: Config, layout: Layout, dtype: torch.dtype, micro_batches: int) -> None:
        self._layout, self._stage = layout, config.parallel.zero
        self._nothing = torch.zeros(1, device=layout.world.device)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # Newer PyTorch renames two collectives that DeepSpeed, and we for older PyTorch, still call.
        warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")
        # Its shared-memory collectives compile at run time, and a killed build blocks later runs.
        # The table is replaced, since reading it takes seconds to probe for compilers.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        settings = _settings(config, layout, dtype, micro_batches)
        with redirect_stdout(io.StringIO()):
            deepspeed.init_distributed()
            topology = PipeModelDataParallelTopology(layout.pipeline.size, layout.tensor.size, layout.data.size)
            module = _Pipeline(runner, layout, topology) if layout.pipeline.size > 1 else runner
            grid = None if layout.pipeline.size > 1 else PipelineParallelGrid(topology)
            self._allocate(runner, settings, grid, dtype)
            groups = parameter_groups(runner.model, config.optimizer.weight_decay, layout)
            for index, group in enumerate(groups):
                if not group["params"]:  # stages add up their gradient norms group by group, and none may be empty
                    group["params"] = [nn.Parameter(self._nothing.to(dtype, copy=True))]
                    runner.register_parameter(f"placeholder_{index}", group["params"][0])
            members = [list(group["params"]) for group in groups]
            self.optimizer, self.optimizer_name = build_optimizer(groups, config, layout.world.device)
            self._engine = deepspeed.initialize(model=module, optimizer=self.optimizer, mpu=grid, config=settings)[0]
        for group, parameters in zip(self.optimizer.param_groups, members, strict=True):
            group["spans"] = list(map(self._span, parameters))
        self._create_moments()
        if self._engine.fp16_enabled():  # the loop reports a run of overflows, without a traceback
            self._engine.optimizer.loss_scaler.raise_error_at_min_scale = False

    def train(self, micro_batches: int) -> float:
        """Take one step. Returns the gradient norm, which is infinite if the step was skipped."""
        if self._layout.pipeline.size > 1:
            self._engine.train_batch(repeat((self._nothing, self._nothing)))
        else:
            self._engine.train()
            for _ in range(micro_batches):
                self._engine.backward(self._engine(self._nothing))
                self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else float("inf")

    @torch.no_grad()
    def evaluate(self, micro_batches: int) -> None:
        if self._layout.pipeline.size > 1:
            inputs = repeat((self._nothing, self._nothing))
            self._engine.eval_batch(inputs, compute_loss=False, reduce_output=None, num_micro_batches=micro_batches)
        else:
            self._engine.eval()
            for _ in range(micro_batches):
                self._engine(self._nothing)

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
        if self._stage < 3:
            parameter.set_full_hp_param(value, moment)
            return
        # Its setter for whole tensors fails on a size that the ranks don't divide.
        size = parameter.ds_tensor.numel()
        share = value.flatten()[self._layout.data.index * size :][:size]
        share = F.pad(share, (0, size - len(share)))
        self._engine.optimizer.set_local_hp_param(share, parameter, moment)
        if moment is None:
            parameter.ds_tensor.copy_(share)

    def working_copy(self, parameter: nn.Parameter) -> Tensor | None:
        """The weight that the model computes with, where each data rank has its own."""
        return parameter.data if self._stage < 3 else None

    def set_updates(self, count: int) -> None:
        """Set the step count that Adam's bias correction uses."""
        for state in self.optimizer.state.values():
            state["step"].fill_(count)
        for group in self.optimizer.param_groups:
            group["step"] = count  # where apex keeps it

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

    def _allocate(self, runner: Runner, settings: dict[str, Any], grid: Any, dtype: torch.dtype) -> None:
        """Give weights memory one at a time, so that stage 3 shares each out before the next exists."""
        for parameter in runner.parameters():
            zeros = torch.zeros(parameter.shape, dtype=dtype, device=self._layout.world.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros))
            if self._stage == 3:
                deepspeed.zero.Init(
                    module=nn.ParameterList([parameter]),
                    data_parallel_group=grid.get_data_parallel_group(),
                    config_dict_or_path=settings,
                    mpu=grid,
                )
        for module in runner.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._layout.world.device))

    def _span(self, parameter: Any) -> slice:
        """Where this rank's part of a weight lies in its group's flat shard."""
        wrapper = self._engine.optimizer
        if self._stage == 3:
            _, start, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
            return slice(start, start + size)
        if parameter._hp_mapping is None:
            return slice(0)
        address = parameter._hp_mapping.hp_fragment_address
        return slice(address.start, address.start + address.numel)

    def _create_moments(self) -> None:
        """Optimizers make their state in the first step, too late for a checkpoint to fill it."""
        wrapper = self._engine.optimizer
        groups = self.optimizer.param_groups
        for shard in wrapper.fp32_partitioned_groups_flat if self._stage == 3 else [g["params"][0] for g in groups]:
            step = torch.zeros((), device=shard.device)
            self.optimizer.state[shard] = {"step": step} | {moment: torch.zeros_like(shard) for moment in MOMENTS}
        if self._stage < 3:
            wrapper._lazy_init_hp_params_optimizer_state()


class _Pipeline(deepspeed.PipelineModule):
    """One layer for each stage, since the model is already cut."""

    def __init__(self, runner: Runner, layout: Layout, topology: Any) -> None:
        layers = [runner if stage == layout.pipeline.index else nn.Identity() for stage in range(layout.pipeline.size)]
        super().__init__(layers, topology=topology, partition_method="uniform")
        self._tied: list[Any] = [
            (weight, layout.ends) for name, weight in runner.model.named_weights() if name == WORDS
        ]

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Its constructor moves the layers before they have memory; `Zero` then allocates them in place."""
        return self

    def get_tied_weights_and_groups(self) -> list[tuple[Any, Any]]:
        # In half precision, ZeRO 1 may move the gradient to `grad_accum`. DeepSpeed would then skip the sum, silently.
        return [
            (
                weight if getattr(weight, "grad_accum", None) is None else SimpleNamespace(grad=weight.grad_accum),
                ends.group,
            )
            for weight, ends in self._tied
        ]


def _settings(config: Config, layout: Layout, dtype: torch.dtype, micro_batches: int) -> dict[str, Any]:
    on_gpu = layout.world.device.type == "cuda"
    zero: dict[str, Any] = {
        "stage": config.parallel.zero,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
        # By default stage 3 keeps up to a billion gathered weights for the backward pass: all of most encoders.
        "stage3_max_reuse_distance": BUCKET_ELEMENTS,
        "stage3_max_live_parameters": LIVE_BUCKETS * BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": KEPT_WHOLE,
        "stage3_prefetch_bucket_size": BUCKET_ELEMENTS,
        "overlap_comm": on_gpu and config.parallel.zero > 1,
        "sub_group_size": 1 << 60,  # one flat shard for each group, as in the other stages
    }
    if config.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only reported; the runner holds the batches
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": config.optimizer.clip,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # that one compiles at run time
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16},
        "communication_data_type": "fp32",  # sums in half precision would depend on the number of ranks
        "data_types": {"grad_accum_dtype": "fp32"},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False, "use_reentrant": False},
        "timers": {"throughput": {"enabled": False}},  # they synchronise the GPU
    }
