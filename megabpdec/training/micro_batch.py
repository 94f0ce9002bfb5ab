"""`train.micro_batch=auto`. It goes by the memory that exists, never by what is free, so a restart chooses alike."""

import math
from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.objectives.sizes import row_sizes
from megabpdec.parallel.memory import stages_of
from megabpdec.parallel.room import GIB, most_rows, needed, usable
from megabpdec.parallel.world import World
from megabpdec.training.exhaustion import device_memory, remedies

MICRO_BATCHES_PER_STAGE = 4  # so that a pipeline idles for less than a fifth of a step
MOST_ELEMENTS = 2**31 - 1  # in one tensor. Past this, GPU kernels need 64-bit indices, which not all have


class MicroBatch(NamedTuple):
    rows: int
    reason: str | None = None  # for the log, if it was chosen here


def choose_micro_batch(config: Config, architecture: Architecture, world: World, precision: str) -> MicroBatch:
    """Every rank must call this. The one with the least memory decides."""
    on_gpu, pipeline = world.device.type == "cuda", config.parallel.pipeline
    requested = config.train.micro_batch_on(on_gpu)
    if requested != "auto":
        return MicroBatch(requested)
    total = min(world.exchange(device_memory(world)))
    room, stages = usable(total, on_gpu), stages_of(config, architecture, world.size, precision, on_gpu)
    most, limit = math.ceil(config.train.global_batch / stages[0].data_ranks), "all of its rows"
    if pipeline > 1:
        most, limit = max(1, most // (MICRO_BATCHES_PER_STAGE * pipeline)), "more would idle the pipeline"
    if on_gpu and (indexable := most_indexable_rows(config, architecture)) < most:
        most, limit = indexable, "more would outgrow 32-bit indices"
    rows = min(world.exchange(most_rows(stages, room, most)))  # ranks may have different attention kernels
    sizes = f"{needed(stages, rows or 1) / GIB:.3g} GiB of the {room / GIB:.3g} usable in a rank's {total / GIB:.3g}"
    if not rows:
        could_help = remedies(config.updated("train", micro_batch=1), world, on_host=not on_gpu)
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
