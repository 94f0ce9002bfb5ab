"""Fitting a config to the memory at hand: `train.micro_batch=auto`, and out-of-memory errors that name what to change.

Everything here goes by total memory, never by free memory, so that a restarted run makes the same choices.
"""

import errno
import logging
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple

import psutil
import torch
import torch.distributed as dist

from megabpdec.config import Config
from megabpdec.config.schema import CPU_MICRO_BATCH
from megabpdec.distributed.context import DistContext, nccl_cause
from megabpdec.distributed.pipeline import partition_layers
from megabpdec.engine.memory import CPU_RESERVE, GIB, Stage, max_micro_batch, memory_budget, peak_memory
from megabpdec.errors import SharedError, UserError, with_original
from megabpdec.model.architecture import Architecture
from megabpdec.model.flops import flops_per_token
from megabpdec.model.init import parameter_count
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.dataloader import MicroBatchSampler
from megabpdec.utils.resources import memory_limits
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)

MICRO_BATCHES_PER_STAGE = 4  # so that the pipeline bubble is less than a fifth of a step
MAX_ELEMENTS = 2**31 - 1  # in one tensor. Past this, GPU kernels need 64-bit indices, which not all of them have

# The least memory that any parallel layout needs.
BYTES_PER_PARAMETER = 16  # its value, its gradient and Adam's two moments
BYTES_PER_TOKEN = 100  # of a step's batch, several of which are prefetched

# Errors are recognised by their text, since every library has its own exception class for them.
FULL_DISK = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
FULL_HOST = re.compile(rf"DefaultCPUAllocator|bad_alloc|{os.strerror(errno.ENOMEM)}")
FULL_GPU = re.compile("out of memory|STATUS_ALLOC_FAILED")


def stages_of(config: Config, architecture: Architecture, world_size: int, precision: str, on_gpu: bool) -> list[Stage]:
    """Describes each pipeline stage of this job for the memory estimate."""
    train, parallel, optimizer = config.train, config.parallel, OPTIMIZERS[config.optimizer.name]
    objective = ObjectiveSpec.of(config)
    dp_size = world_size // (parallel.tensor * parallel.pipeline)
    uses_torch_attention = config.model.kernels == "torch"
    wants_compile = on_gpu if train.compile == "auto" else train.compile
    is_compiled = wants_compile and parallel.zero < 3 and not uses_torch_attention
    job = (architecture, objective, train, parallel, optimizer, dp_size, precision, on_gpu)
    kernels = (is_compiled, uses_torch_attention, config.model.dropout > 0)
    partition = _partition(tuple(flops_per_token(architecture, objective).items()), parallel.pipeline)
    return [Stage(*job, *kernels, partition, index) for index in range(len(partition))]


@cache  # the planner asks for the same partition many times
def _partition(layer_flops: tuple[tuple[str, float], ...], num_stages: int) -> list[list[str]]:
    return partition_layers(dict(layer_flops), num_stages)


class MicroBatch(NamedTuple):
    size: int
    reason: str | None = None  # for the log, if the size was chosen automatically


def choose_micro_batch(config: Config, architecture: Architecture, dist_ctx: DistContext, precision: str) -> MicroBatch:
    """Resolves `train.micro_batch`. Every rank must call this, and the one with the least memory decides."""
    on_gpu = dist_ctx.device.type == "cuda"
    requested = config.train.micro_batch_on(on_gpu)
    if isinstance(requested, int):
        return MicroBatch(requested)
    total = min(dist_ctx.all_gather_object(_device_memory(dist_ctx)))
    budget = memory_budget(total, on_gpu)
    stages = stages_of(config, architecture, dist_ctx.world_size, precision, on_gpu)
    limit, why = _micro_batch_limit(stages)
    size = min(dist_ctx.all_gather_object(max_micro_batch(stages, budget, limit)))  # ranks' kernels may differ
    peak = peak_memory(stages, size or 1)
    usage = f"{peak / GIB:.3g} GiB of the {budget / GIB:.3g} usable in a rank's {total / GIB:.3g}"
    if not size:
        remedies = _remedies(config.updated("train", micro_batch=1), dist_ctx, on_host=not on_gpu)
        raise UserError(
            f"train.micro_batch=auto found that not even one sample fits: one needs about {usage}. "
            f"Try {'; '.join(remedies)}; or a shorter data.seq_len. "
            "`megabpdec plan` lists the layouts that fit on GPUs, and train.micro_batch=1 skips this check."
        )
    why = "more would not fit" if size < limit else why
    return MicroBatch(size, f"train.micro_batch=auto chose {size} ({why}): about {usage}")


def check_micro_batch_fits(config: Config, architecture: Architecture, dist_ctx: DistContext, precision: str) -> None:
    """For a later phase, which may have inherited a size that suited shorter samples. Every rank must call this."""
    size, on_gpu = choose_micro_batch(config, architecture, dist_ctx, precision).size, dist_ctx.device.type == "cuda"
    stages = stages_of(config, architecture, dist_ctx.world_size, precision, on_gpu)
    size = MicroBatchSampler.evenly(config.train.global_batch, 0, stages[0].dp_size, size, 1, True).micro_batch
    required, total = peak_memory(stages, size), _device_memory(dist_ctx)
    if required > total and config.train.micro_batch:
        raise UserError(
            f"A micro-batch of {size:,} x {config.data.seq_len:,} tokens needs about {required / GIB:,.1f} GiB, "
            f"and a rank has {total / GIB:,.1f}. Give the phase a smaller train.micro_batch, or `auto`."
        )


def for_memory_estimate(config: Config, attend: Attend) -> Config:
    """PyTorch's attention needs more memory, and may be in use although it wasn't asked for."""
    return config.updated("model", kernels="torch") if attend is torch_attention else config


def micro_batch_setting(
    config: Config, architecture: Architecture, dist_ctx: DistContext, precision: str, is_resumed: bool
) -> int | Literal["auto"] | None:
    """The `train.micro_batch` that the run stores. Every rank must call this, and all get the same.

    A new run replaces a CPU's default if that can't fit at all, since the system would kill it without a message.
    A resumed run has trained with the default, as it can if its samples are short. Another size would round otherwise.
    """
    if config.train.micro_batch or dist_ctx.device.type != "cpu":
        return config.train.micro_batch
    stages = stages_of(config, architecture, dist_ctx.world_size, precision, on_gpu=False)
    default = min(CPU_MICRO_BATCH, math.ceil(config.train.global_batch / stages[0].dp_size))
    own = (_host_memory(dist_ctx), peak_memory(stages, default), peak_memory(stages, 1))
    totals, for_default, for_one = zip(*dist_ctx.all_gather_object(own), strict=True)
    total, required = min(totals), max(for_default)
    if default == 1 or required <= total - CPU_RESERVE:
        return None
    setting: int | Literal["auto"] = "auto" if max(for_one) <= memory_budget(total, on_gpu=False) else 1
    usage = f"{default} full samples need about {required / GIB:,.1f} GiB, and a rank has {total / GIB:,.1f}"
    if is_resumed:
        log.warning("%s. If the run is killed, set train.micro_batch=%s.", usage, setting)
        return None
    log.info("%s, so this run has train.micro_batch=%s.", usage, setting)
    return setting


def _micro_batch_limit(stages: list[Stage]) -> tuple[int, str]:
    """The largest micro-batch size that would be of use with unlimited memory, and why."""
    stage, architecture = stages[0], stages[0].architecture
    limit, why = math.ceil(stage.train.global_batch / stage.dp_size), "the rank's whole share of the batch"
    if len(stages) > 1:
        limit, why = max(1, limit // (MICRO_BATCHES_PER_STAGE * len(stages))), "more would idle the pipeline"
    # A block's widest activation is the largest tensor, since the logits come in chunks.
    up_width = architecture.mlp * (2 if architecture.gated_mlp else 1)
    sharded_width = max(3 * architecture.hidden, up_width) // stage.parallel.tensor
    width = max(sharded_width, architecture.hidden, architecture.embedding_size, architecture.lm_head_size)
    indexable = max(1, MAX_ELEMENTS // (max(stage.objective.max_sizes) * width))
    if stage.on_gpu and indexable < limit:
        return indexable, "more would overflow 32-bit indices"
    return limit, why


def check_model_can_fit(config: Config, architecture: Architecture, dist_ctx: DistContext) -> None:
    """Refuses at once a job that these ranks couldn't hold with any micro-batch size or parallel layout."""
    per_rank = _allowed_host_memory(dist_ctx)
    if dist_ctx.device.type != "cpu":
        per_rank = _device_memory(dist_ctx) + (per_rank if config.parallel.offload else 0)
    parameters = parameter_count(architecture)
    required, available = parameters * BYTES_PER_PARAMETER, per_rank * dist_ctx.world_size
    if required > available:
        raise UserError(
            f"The model has {parameters:,} parameters, which need at least {required / GIB:,.1f} GiB to train, and "
            f"this job has {available / GIB:,.1f} GiB. Use more devices, or {_smaller_model(architecture)}."
        )
    check_batch_can_fit(config, dist_ctx)


def check_batch_can_fit(config: Config, dist_ctx: DistContext) -> None:
    batch_size, seq_len = config.train.global_batch, config.data.seq_len
    required, available = batch_size * seq_len * BYTES_PER_TOKEN / dist_ctx.world_size, _allowed_host_memory(dist_ctx)
    if required > available:
        raise UserError(
            f"train.global_batch={batch_size} samples of data.seq_len={seq_len} need at least {required / GIB:,.1f} "
            f"GiB of main memory on each rank, which has {available / GIB:,.1f} GiB. Lower either, or use more nodes."
        )


def _device_memory(dist_ctx: DistContext) -> float:
    on_gpu = dist_ctx.device.type == "cuda"
    return torch.cuda.get_device_properties(dist_ctx.device).total_memory if on_gpu else _host_memory(dist_ctx)


def _host_memory(dist_ctx: DistContext) -> float:
    """This rank's share of its node's main memory."""
    return min([psutil.virtual_memory().total, *memory_limits()]) / dist_ctx.nodes.count(dist_ctx.nodes[dist_ctx.rank])


def _allowed_host_memory(dist_ctx: DistContext) -> float:
    ulimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([_host_memory(dist_ctx), *(limit for limit in ulimits if limit >= 0)])


@contextmanager
def explain_out_of_memory(
    config: Config, dist_ctx: DistContext, building: Architecture | None = None
) -> Iterator[None]:
    """Turns running out of memory or disk into advice. Pass `building` while that model is being set up."""
    try:
        yield
    except Exception as error:
        if not (message := _explanation(error, config, dist_ctx, building)):
            raise
        raise (SharedError if isinstance(error, SharedError) else UserError)(with_original(message, error)) from None


def _explanation(error: Exception, config: Config, dist_ctx: DistContext, building: Architecture | None) -> str | None:
    text = str(error)
    if isinstance(error, dist.DistError) or "NCCL error" in text:
        # When the network stack runs out of something, neither a smaller batch nor an emptier disk helps.
        cause = nccl_cause(text)
        if cause or not FULL_GPU.search(text):
            return cause
    elif FULL_DISK.search(text):
        return (
            f"The disk is full. The checkpoints already in {config.run.dir} are intact. Free some space on the disk "
            "that the error names (a run needs one checkpoint more than checkpoint.keep), then run the same command "
            "to resume."
        )
    on_host = isinstance(error, MemoryError) or bool(FULL_HOST.search(text))
    if isinstance(error, UserError) or not (on_host or FULL_GPU.search(text)):
        return None
    problem = "Out of main memory" if on_host else "Out of GPU memory"
    if request := re.search(r"ried to allocate ([\d.]+ \w+)", text):
        problem += f", asking for {request[1]} more"
    remedies = "; ".join(_remedies(config, dist_ctx, on_host, in_step=not building))
    if building:
        return f"{problem}, while setting up the model. Try {remedies}; or {_smaller_model(building)}."
    return f"{problem}. Try, in this order: {remedies}. None of these changes what the run computes."


def _remedies(config: Config, dist_ctx: DistContext, on_host: bool, in_step: bool = True) -> list[str]:
    """The changes that could help, cheapest first. `on_host` says that main memory is full, and not a GPU's."""
    train, parallel, has_gpu = config.train, config.parallel, dist_ctx.device.type == "cuda"
    holds_model = not (on_host and has_gpu)  # whether the model is in the memory that is full
    holds_activations = holds_model and in_step
    can_use_zero_3 = parallel.zero < 3 and parallel.pipeline == 1 and dist_ctx.world_size > parallel.tensor
    chose_torch_attention = config.model.kernels == "torch" and "model.kernels" in config.given  # and not a fallback
    micro_batch = train.micro_batch_on(has_gpu)
    could_help = {
        f"a smaller train.micro_batch (now {micro_batch})": holds_activations and micro_batch != 1,
        "model.kernels=auto": holds_activations and chose_torch_attention,
        "train.recompute=true": holds_activations and not train.recompute,
        "parallel.sequence=true": holds_activations and parallel.tensor > 1 and not parallel.sequence,
        "checkpoint.background=false": on_host and in_step and config.checkpoint.background,
        "parallel.zero=3": holds_model and can_use_zero_3,
        "parallel.offload=true": not on_host and not parallel.offload,
        "parallel.offload=false": not holds_model and parallel.offload,
        "more devices, with a larger parallel.tensor or parallel.pipeline": holds_model,
        "more memory for the job": not holds_model,
    }
    return [remedy for remedy, helps in could_help.items() if helps]


def _smaller_model(architecture: Architecture) -> str:
    names = ("hidden", "layers", "mlp", "max_positions")
    sizes = [f"model.{name} (now {getattr(architecture, name)})" for name in names]
    sizes.append(f"decoder.layers (now {architecture.decoder_layers})")
    return f"a smaller {', '.join(sizes)} or vocabulary (data.tokenizer has {architecture.vocab_size:,} tokens)"
