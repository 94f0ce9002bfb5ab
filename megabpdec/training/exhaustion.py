"""Running out of memory or of disk, told as the settings to change."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megabpdec.config import Config
from megabpdec.errors import UserError, with_original
from megabpdec.parallel.nccl_errors import nccl_cause
from megabpdec.parallel.world import SharedError, World

# By their text, since every library has its own exception for them.
FULL_DISK = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
FULL_HOST = re.compile(rf"DefaultCPUAllocator|bad_alloc|{os.strerror(errno.ENOMEM)}")
FULL_GPU = re.compile("out of memory|STATUS_ALLOC_FAILED")


@contextmanager
def explain_exhaustion(config: Config, world: World) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (message := _explanation(error, config, world)):
            raise
        raise (SharedError if isinstance(error, SharedError) else UserError)(with_original(message, error)) from None


def _explanation(error: Exception, config: Config, world: World) -> str | None:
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
    return (
        f"Out of {'main' if on_host else 'GPU'} memory{f', asking for {wanted[1]} more' if wanted else ''}. "
        f"Try, in this order: {'; '.join(remedies(config, world, on_host))}. None changes what the run computes."
    )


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
