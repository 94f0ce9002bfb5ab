"""Running out of memory or of disk, told as the settings to change."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist

from megabpdec.cgroups import memory_limits
from megabpdec.config import Config
from megabpdec.errors import UserError, with_original
from megabpdec.model.architecture import Architecture
from megabpdec.model.weights import parameter_count
from megabpdec.parallel.nccl_errors import nccl_cause
from megabpdec.parallel.room import GIB
from megabpdec.parallel.world import SharedError, World

# By their text, since every library has its own exception for them.
FULL_DISK = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
FULL_HOST = re.compile(rf"DefaultCPUAllocator|bad_alloc|{os.strerror(errno.ENOMEM)}")
FULL_GPU = re.compile("out of memory|STATUS_ALLOC_FAILED")
FOR_STEPS = re.compile(r"micro_batch|recompute|sequence|background")  # remedies that leave the weights as large

# The least that any layout needs.
BYTES_PER_PARAMETER = 16  # its value, gradient and two moments
BYTES_PER_TOKEN = 100  # of a step's batch, several of which are prepared ahead


def device_memory(world: World) -> float:
    """This rank's share, in bytes."""
    on_gpu = world.device.type == "cuda"
    return torch.cuda.get_device_properties(world.device).total_memory if on_gpu else _host_memory(world)


def _host_memory(world: World) -> float:
    return min([psutil.virtual_memory().total, *memory_limits()]) / world.nodes.count(world.nodes[world.rank])


def _allowed_host_memory(world: World) -> float:
    caps = [cap for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (cap := resource.getrlimit(kind)[0]) >= 0]
    return min([_host_memory(world), *caps])


def check_it_can_fit(config: Config, architecture: Architecture, world: World) -> None:
    """Refuses at once what no micro-batch and no layout could fit on these ranks."""
    host = _allowed_host_memory(world)
    memory = host if world.device.type == "cpu" else device_memory(world) + host * config.parallel.offload
    parameters = parameter_count(architecture)
    if (needed := parameters * BYTES_PER_PARAMETER) > memory * world.size:
        raise UserError(
            f"The model has {parameters:,} parameters, which need at least {needed / GIB:,.1f} GiB to train, and this "
            f"job has {memory * world.size / GIB:,.1f} GiB. Use more devices, or {_smaller_model(architecture)}."
        )
    check_batch_can_fit(config, world)


def check_batch_can_fit(config: Config, world: World) -> None:
    rows, length, host = config.train.global_batch, config.data.seq_len, _allowed_host_memory(world)
    if (needed := rows * length * BYTES_PER_TOKEN / world.size) > host:
        raise UserError(
            f"train.global_batch={rows} rows of data.seq_len={length} need at least {needed / GIB:,.1f} GiB of main "
            f"memory on each rank, which has {host / GIB:,.1f} GiB. Lower either, or use more machines."
        )


def _smaller_model(architecture: Architecture) -> str:
    sizes = [f"model.{key} (now {getattr(architecture, key)})" for key in ("hidden", "layers", "mlp", "max_positions")]
    sizes += [f"decoder.layers (now {architecture.decoder_layers})"]
    return f"a smaller {', '.join(sizes)} or vocabulary (data.tokenizer has {architecture.vocab_size:,} tokens)"


@contextmanager
def explain_exhaustion(config: Config, world: World, building: Architecture | None = None) -> Iterator[None]:
    """`building` is a model that the block sets up, before there is any batch to blame."""
    try:
        yield
    except Exception as error:
        if not (message := _explanation(error, config, world, building)):
            raise
        raise (SharedError if isinstance(error, SharedError) else UserError)(with_original(message, error)) from None


def _explanation(error: Exception, config: Config, world: World, building: Architecture | None) -> str | None:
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
    could_help = [each for each in remedies(config, world, on_host) if not (building and FOR_STEPS.search(each))]
    if building:
        return f"{lack}, while setting up the model. Try {'; '.join(could_help)}; or {_smaller_model(building)}."
    return f"{lack}. Try, in this order: {'; '.join(could_help)}. None changes what the run computes."


def remedies(config: Config, world: World, on_host: bool) -> list[str]:
    """Those that could help, cheapest first."""
    train, parallel, has_gpu = config.train, config.parallel, world.device.type == "cuda"
    holds_model = not (on_host and has_gpu)
    could_help = {
        f"a smaller train.micro_batch (now {train.micro_batch_on(has_gpu)})": holds_model and train.micro_batch != 1,
        "train.recompute=true": holds_model and not train.recompute,
        "parallel.sequence=true": holds_model and parallel.tensor > 1 and not parallel.sequence,
        "checkpoint.background=false": on_host and config.checkpoint.background,
        "parallel.zero=3": holds_model
        and parallel.zero < 3
        and parallel.pipeline == 1
        and world.size > parallel.tensor,
        "parallel.offload=true": not on_host and not parallel.offload,
        "parallel.offload=false": not holds_model and parallel.offload,
        "more devices, with a larger parallel.tensor or parallel.pipeline": holds_model,
        "more memory for the job": not holds_model,
    }
    return [remedy for remedy, helps in could_help.items() if helps]
