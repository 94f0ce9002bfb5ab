"""`train.micro_batch=auto`. It goes by the memory that exists, never by what is free, so a restart chooses alike."""

import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.parallel.memory import Stage, footprint, stages_of
from megabpdec.parallel.world import World

GIB = 1 << 30
GPU_RESERVE, GPU_MARGIN = 2 * GIB, 0.15  # for CUDA's context, NCCL and cuBLAS; then for the allocator's gaps
CPU_RESERVE, CPU_MARGIN = 1 * GIB, 0.5  # for the libraries; then for the system, and freed memory that malloc keeps
MICRO_BATCHES_PER_STAGE = 4  # so that a pipeline idles for less than a fifth of a step

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in both versions of cgroups


class MicroBatch(NamedTuple):
    rows: int
    reason: str | None = None  # for the log, if it was chosen here


def choose_micro_batch(config: Config, architecture: Architecture, world: World, precision: str) -> MicroBatch:
    """Every rank must call this. The one with the least memory decides."""
    if config.train.micro_batch != "auto":
        return MicroBatch(config.train.micro_batch)
    on_gpu, pipeline = world.device.type == "cuda", config.parallel.pipeline
    total = min(world.exchange(_memory_of_rank(world)))
    room, stages = usable(total, on_gpu), stages_of(config, architecture, world.size, precision, on_gpu)
    most = math.ceil(config.train.global_batch / stages[0].data_ranks)
    if pipeline > 1:
        most = max(1, most // (MICRO_BATCHES_PER_STAGE * pipeline))
    rows = min(world.exchange(most_rows(stages, room, most)))  # ranks may have different attention kernels
    sizes = f"{needed(stages, rows or 1) / GIB:.3g} GiB of the {room / GIB:.3g} usable in a rank's {total / GIB:.3g}"
    if not rows:
        raise UserError(
            f"train.micro_batch=auto finds room for no row: one needs about {sizes}. "
            f"Try {', '.join(_remedies(stages[0]))}. `megabpdec plan` lists layouts that fit on GPUs, "
            "and train.micro_batch=1 tries regardless."
        )
    limit = (
        "more would not fit" if rows < most else "more would idle the pipeline" if pipeline > 1 else "all of its rows"
    )
    return MicroBatch(rows, f"train.micro_batch=auto chose {rows} ({limit}): about {sizes}")


def usable(total: float, on_gpu: bool) -> float:
    """The bytes that tensors may take."""
    reserve, margin = (GPU_RESERVE, GPU_MARGIN) if on_gpu else (CPU_RESERVE, CPU_MARGIN)
    return max(0, total - reserve) * (1 - margin)


def needed(stages: list[Stage], rows: int) -> float:
    """On the fullest rank's device."""
    footprints = [footprint(stage, rows) for stage in stages]
    return max(each.peak + (0 if stages[0].on_gpu else each.host) for each in footprints)


def most_rows(stages: list[Stage], room: float, most: int) -> int:
    """0 if not one fits."""
    return bisect(range(1, most + 1), room, key=lambda rows: needed(stages, rows))


def _memory_of_rank(world: World) -> float:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return min([psutil.virtual_memory().total, *_group_limits()]) / world.nodes.count(world.nodes[world.rank])


def _group_limits() -> Iterator[int]:
    """SLURM and containers can grant less than the machine has, in this control group or in one above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in [group, *group.parents] if controller in LIMIT_FILES else []:
            with suppress(OSError, ValueError):  # no such file, or the limit is `max`
                yield int((GROUPS / controller / folder / LIMIT_FILES[controller]).read_text())


def _remedies(stage: Stage) -> list[str]:
    parallel = stage.config.parallel
    could_help = {
        "train.recompute=true": not stage.config.train.recompute,
        "parallel.sequence=true": parallel.tensor > 1 and not parallel.sequence,
        "parallel.zero=3": parallel.zero < 3 and parallel.pipeline == 1 and stage.data_ranks > 1,
        "parallel.offload=true": stage.on_gpu and not parallel.offload,
        "a shorter data.seq_len": True,
        "or more memory, shared out by parallel.tensor or parallel.pipeline": True,
    }
    return [remedy for remedy, helps in could_help.items() if helps]
