"""Every layout that a cluster allows, each with the settings that make it fastest."""

import math
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.parallel.layout import check_layout
from megabpdec.parallel.memory import Stage, stages_of
from megabpdec.parallel.placement import check_tensor_groups
from megabpdec.parallel.room import GIB, most_rows, needed, usable
from megabpdec.planner.timing import Cluster, Timing, step_time
from megabpdec.training.loader import Dealer

MOST_STAGES = 32


class Candidate(NamedTuple):
    stages: list[Stage]
    rows: int
    timing: Timing


def search(config: Config, architecture: Architecture, cluster: Cluster, given: Collection[str]) -> list[Candidate]:
    """Fastest first. The settings named in `given` stay as the config has them."""
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    room, is_fixed = room_on(cluster), "train.micro_batch" in given and isinstance(config.train.micro_batch, int)
    allowed = _allowed(config, architecture, cluster, given)
    variants = [stages_of(variant, architecture, cluster.gpus, precision, on_gpu=True) for variant in allowed]
    candidates = [
        Candidate(stages, rows, step_time(stages, rows, cluster))
        for stages in variants
        for rows in _micro_batches(stages, room, is_fixed)
        if needed(stages, rows) <= room
    ]
    if not candidates:
        least = min(needed(stages, max(_micro_batches(stages, 0, is_fixed), default=1)) for stages in variants)
        fixed = [key for key in given if key in (*_choices(cluster), "parallel.sequence", "train.micro_batch")]
        raise UserError(
            f"No layout fits: the leanest needs {least / GIB:,.1f} GiB on a GPU, and {room / GIB:.1f} are usable. "
            f"Try {f'''leaving out {' and '.join(fixed)}, ''' if fixed else ''}more or larger GPUs, "
            "or a shorter data.seq_len."
        )
    best: dict[tuple[int, int, int], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.timing.seconds):
        parallel = candidate.stages[0].config.parallel
        # With one replica, ZeRO has nothing to share out.
        zero = parallel.zero if candidate.stages[0].data_ranks > 1 else 0
        best.setdefault((parallel.tensor, parallel.pipeline, zero), candidate)
    return list(best.values())


def room_on(cluster: Cluster) -> float:
    return usable(cluster.gpu.memory_gib * GIB, on_gpu=True)


def _choices(cluster: Cluster) -> dict[str, list[Any]]:
    return {
        "parallel.tensor": [size for size in range(1, cluster.gpus_per_node + 1) if cluster.gpus_per_node % size == 0],
        "parallel.pipeline": [size for size in range(1, MOST_STAGES + 1) if cluster.gpus % size == 0],
        "parallel.zero": [1, 2, 3],
        "parallel.offload": [False, True],
        "train.recompute": [False, True],
    }


def _allowed(config: Config, architecture: Architecture, cluster: Cluster, given: Collection[str]) -> list[Config]:
    settings = config.flat()
    choices = {key: [settings[key]] if key in given else values for key, values in _choices(cluster).items()}
    allowed, refusals = [], []
    for tensor, pipeline, zero, offload, recompute in product(*choices.values()):
        # Sequence parallelism saves memory, and sends next to nothing more.
        sequence = config.parallel.sequence if "parallel.sequence" in given else tensor > 1
        layout = {"tensor": tensor, "sequence": sequence, "pipeline": pipeline, "zero": zero, "offload": offload}
        variant = config.updated("parallel", **layout).updated("train", recompute=recompute)
        try:
            check_layout(variant.parallel, architecture, cluster.gpus)
            check_tensor_groups(tensor, ["any node"] * cluster.gpus_per_node)
            allowed.append(variant)
        except UserError as refusal:
            refusals.append(refusal)
    if not allowed:
        raise refusals[0]  # the plainest variant's
    return allowed


def _micro_batches(stages: list[Stage], room: float, is_fixed: bool) -> Iterator[int]:
    """The largest that fits, evened out as `train` does. A pipeline may be faster with a smaller one."""
    train, data_ranks = stages[0].config.train, stages[0].data_ranks
    if is_fixed and isinstance(train.micro_batch, int):
        most = train.micro_batch
    else:
        most = most_rows(stages, room, math.ceil(train.global_batch / data_ranks))
    while most:
        rows = Dealer.evenly(train.global_batch, 0, data_ranks, most, multiple=1, fixed_shapes=True).micro_batch
        yield rows
        most = rows // 2 if len(stages) > 1 and not is_fixed else 0
