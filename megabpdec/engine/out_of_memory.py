"""Running out of memory or of disk, told as the settings to change.

`train.micro_batch=auto`. It goes by the memory that exists, never by what is free, so a restart chooses alike.
"""

import errno
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from megabpdec.config import Config
from megabpdec.distributed.context import DistContext, SharedError, nccl_cause
from megabpdec.engine.memory import GIB, max_micro_batch, needed, stages_of, usable
from megabpdec.errors import UserError, with_original
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import parameter_count
from megabpdec.objectives.registry import row_sizes
from megabpdec.utils.resources import memory_limits

# By their text, since every library has its own exception for them.
FULL_DISK = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
FULL_HOST = re.compile(rf"DefaultCPUAllocator|bad_alloc|{os.strerror(errno.ENOMEM)}")
FULL_GPU = re.compile("out of memory|STATUS_ALLOC_FAILED")
FOR_STEPS = re.compile(r"micro_batch|recompute|sequence|background")  # remedies that leave the weights as large

# The least that any layout needs.
BYTES_PER_PARAMETER = 16  # its value, gradient and two moments
BYTES_PER_TOKEN = 100  # of a step's batch, several of which are prepared ahead


def device_memory(dist_ctx: DistContext) -> float:
    """This rank's share, in bytes."""
    on_gpu = dist_ctx.device.type == "cuda"
    return torch.cuda.get_device_properties(dist_ctx.device).total_memory if on_gpu else _host_memory(dist_ctx)


def _host_memory(dist_ctx: DistContext) -> float:
    return min([psutil.virtual_memory().total, *memory_limits()]) / dist_ctx.nodes.count(dist_ctx.nodes[dist_ctx.rank])


def _allowed_host_memory(dist_ctx: DistContext) -> float:
    caps = [cap for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (cap := resource.getrlimit(kind)[0]) >= 0]
    return min([_host_memory(dist_ctx), *caps])


def check_it_can_fit(config: Config, architecture: Architecture, dist_ctx: DistContext) -> None:
    """Refuses at once what no micro-batch and no layout could fit on these ranks."""
    host = _allowed_host_memory(dist_ctx)
    memory = host if dist_ctx.device.type == "cpu" else device_memory(dist_ctx) + host * config.parallel.offload
    parameters = parameter_count(architecture)
    if (needed := parameters * BYTES_PER_PARAMETER) > memory * dist_ctx.world_size:
        raise UserError(
            f"The model has {parameters:,} parameters, which need at least {needed / GIB:,.1f} GiB to train, and this "
            f"job has {memory * dist_ctx.world_size / GIB:,.1f} GiB. "
            f"Use more devices, or {_smaller_model(architecture)}."
        )
    check_batch_can_fit(config, dist_ctx)


def check_batch_can_fit(config: Config, dist_ctx: DistContext) -> None:
    rows, length, host = config.train.global_batch, config.data.seq_len, _allowed_host_memory(dist_ctx)
    if (needed := rows * length * BYTES_PER_TOKEN / dist_ctx.world_size) > host:
        raise UserError(
            f"train.global_batch={rows} rows of data.seq_len={length} need at least {needed / GIB:,.1f} GiB of main "
            f"memory on each rank, which has {host / GIB:,.1f} GiB. Lower either, or use more machines."
        )


def _smaller_model(architecture: Architecture) -> str:
    sizes = [f"model.{key} (now {getattr(architecture, key)})" for key in ("hidden", "layers", "mlp", "max_positions")]
    sizes += [f"decoder.layers (now {architecture.decoder_layers})"]
    return f"a smaller {', '.join(sizes)} or vocabulary (data.tokenizer has {architecture.vocab_size:,} tokens)"


@contextmanager
def explain_exhaustion(config: Config, dist_ctx: DistContext, building: Architecture | None = None) -> Iterator[None]:
    """`building` is a model that the block sets up, before there is any batch to blame."""
    try:
        yield
    except Exception as error:
        if not (message := _explanation(error, config, dist_ctx, building)):
            raise
        raise (SharedError if isinstance(error, SharedError) else UserError)(with_original(message, error)) from None


def _explanation(error: Exception, config: Config, dist_ctx: DistContext, building: Architecture | None) -> str | None:
    text = str(error)
    if isinstance(error, dist.DistError) or "NCCL error" in text:
        # What the network stack lacks, no smaller batch and no emptier disk would give it.
        if (cause := nccl_cause(text)) or not FULL_GPU.search(text):
            return cause
    elif FULL_DISK.search(text):
        return (
            f"The disk is full. The checkpoints that {config.run.dir} already has are whole. Make room where the error "
            "points (the run needs one checkpoint more than checkpoint.keep), then run the same command to resume."
        )
    if isinstance(error, UserError):
        return None
    on_host = isinstance(error, MemoryError) or bool(FULL_HOST.search(text))
    if not on_host and not FULL_GPU.search(text):
        return None
    wanted = re.search(r"ried to allocate ([\d.]+ \w+)", text)
    lack = f"Out of {'main' if on_host else 'GPU'} memory{f', asking for {wanted[1]} more' if wanted else ''}"
    could_help = [each for each in remedies(config, dist_ctx, on_host) if not (building and FOR_STEPS.search(each))]
    if building:
        return f"{lack}, while setting up the model. Try {'; '.join(could_help)}; or {_smaller_model(building)}."
    return f"{lack}. Try, in this order: {'; '.join(could_help)}. None changes what the run computes."


def remedies(config: Config, dist_ctx: DistContext, on_host: bool) -> list[str]:
    """Those that could help, cheapest first."""
    train, parallel, has_gpu = config.train, config.parallel, dist_ctx.device.type == "cuda"
    holds_model = not (on_host and has_gpu)
    could_help = {
        f"a smaller train.micro_batch (now {train.micro_batch_on(has_gpu)})": holds_model and train.micro_batch != 1,
        "train.recompute=true": holds_model and not train.recompute,
        "parallel.sequence=true": holds_model and parallel.tensor > 1 and not parallel.sequence,
        "checkpoint.background=false": on_host and config.checkpoint.background,
        "parallel.zero=3": holds_model
        and parallel.zero < 3
        and parallel.pipeline == 1
        and dist_ctx.world_size > parallel.tensor,
        "parallel.offload=true": not on_host and not parallel.offload,
        "parallel.offload=false": not holds_model and parallel.offload,
        "more devices, with a larger parallel.tensor or parallel.pipeline": holds_model,
        "more memory for the job": not holds_model,
    }
    return [remedy for remedy, helps in could_help.items() if helps]


MICRO_BATCHES_PER_STAGE = 4  # so that a pipeline idles for less than a fifth of a step
MOST_ELEMENTS = 2**31 - 1  # in one tensor. Past this, GPU kernels need 64-bit indices, which not all have


class MicroBatch(NamedTuple):
    rows: int
    reason: str | None = None  # for the log, if it was chosen here


def choose_micro_batch(config: Config, architecture: Architecture, dist_ctx: DistContext, precision: str) -> MicroBatch:
    """Every rank must call this. The one with the least memory decides."""
    on_gpu, pipeline = dist_ctx.device.type == "cuda", config.parallel.pipeline
    requested = config.train.micro_batch_on(on_gpu)
    if requested != "auto":
        return MicroBatch(requested)
    total = min(dist_ctx.all_gather_object(device_memory(dist_ctx)))
    room, stages = usable(total, on_gpu), stages_of(config, architecture, dist_ctx.world_size, precision, on_gpu)
    most, limit = math.ceil(config.train.global_batch / stages[0].data_ranks), "all of its rows"
    if pipeline > 1:
        most, limit = max(1, most // (MICRO_BATCHES_PER_STAGE * pipeline)), "more would idle the pipeline"
    if on_gpu and (indexable := most_indexable_rows(config, architecture)) < most:
        most, limit = indexable, "more would outgrow 32-bit indices"
    rows = min(
        dist_ctx.all_gather_object(max_micro_batch(stages, room, most))
    )  # ranks may have different attention kernels
    sizes = f"{needed(stages, rows or 1) / GIB:.3g} GiB of the {room / GIB:.3g} usable in a rank's {total / GIB:.3g}"
    if not rows:
        could_help = remedies(config.updated("train", micro_batch=1), dist_ctx, on_host=not on_gpu)
        raise UserError(
            f"train.micro_batch=auto finds room for no row: one needs about {sizes}. "
            f"Try {'; '.join(could_help)}; or a shorter data.seq_len. "
            "`megabpdec plan` lists layouts that fit on GPUs, "
            "and train.micro_batch=1 tries regardless."
        )
    limit = "more would not fit" if rows < most else limit
    return MicroBatch(rows, f"train.micro_batch=auto chose {rows} ({limit}): about {sizes}")


def most_indexable_rows(config: Config, architecture: Architecture) -> int:
    """By a block's widest activation. The head's logits come in chunks of a fixed size."""
    up = architecture.mlp * (2 if architecture.is_modern else 1)
    width = max(max(3 * architecture.hidden, up) // config.parallel.tensor, architecture.hidden)
    return max(1, MOST_ELEMENTS // (max(row_sizes(config)) * width))
