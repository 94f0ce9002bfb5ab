"""Each rank's number, GPU and threads, worked out from what all ranks see and not from a launcher's variables."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from megabpdec.cores import fair_share, physical_cores
from megabpdec.errors import UserError
from megabpdec.parallel.device import visible_gpus
from megabpdec.parallel.meeting import Meeting


class Seat(NamedTuple):
    """What one process has to work with."""

    node: str
    cores: list[int]
    gpus: list[str]  # by UUID, since SLURM can show each task another GPU as number 0
    is_first: bool = False
    cuda_failure: str | None = None


class Place(NamedTuple):
    rank: int
    local_rank: int
    gpu: int  # among those that it sees
    threads: int
    nodes: tuple[str, ...]  # of each rank


def find_place(meeting: Meeting) -> Place:
    store, (task, size) = meeting.store, meeting.task
    try:
        gpus, cuda_failure = visible_gpus(), None
    except UserError as error:  # the first rank reports it, for all
        gpus, cuda_failure = [], str(error)
    mine = Seat(meeting.node, sorted(physical_cores()), gpus, meeting.is_first, cuda_failure)
    store.set(f"seat/{task}", json.dumps(mine))
    seats = [Seat(*json.loads(value)) for value in store.multi_get([f"seat/{other}" for other in range(size)])]
    if problem := gpu_problem(seats):
        store.set(f"leaving/{task}", "")
        if not mine.is_first:
            raise SystemExit(0)  # after a failure, the launcher might kill the first rank before it has reported
        store.wait([f"leaving/{other}" for other in range(size)])
        raise UserError(problem)
    return place(seats, task)


def place(seats: list[Seat], task: int) -> Place:
    """Ranks are numbered node by node, however the launcher dealt its tasks."""
    nodes = list(dict.fromkeys(seat.node for seat in sorted(seats, key=lambda seat: not seat.is_first)))
    order = sorted(range(len(seats)), key=lambda index: nodes.index(seats[index].node))
    mine = seats[task]
    earlier = [seat for seat in seats[:task] if seat.node == mine.node]
    return Place(
        rank=order.index(task),
        local_rank=len(earlier),
        gpu=sum(seat.gpus == mine.gpus for seat in earlier),
        threads=fair_share(mine.cores, [seat.cores for seat in seats if seat.node == mine.node]),
        nodes=tuple(seats[index].node for index in order),
    )


def gpu_problem(seats: list[Seat]) -> str | None:
    if failed := next((seat for seat in seats if seat.cuda_failure), None):
        return f"On {failed.node}: {failed.cuda_failure}"
    for (node, gpus), ranks in Counter((seat.node, tuple(seat.gpus)) for seat in seats).items():
        if not gpus and any(seat.gpus for seat in seats):
            return f"A rank on {node} sees no GPU, while others do. Give every rank one, or check that node."
        if 0 < len(gpus) < ranks:
            return f"{ranks} ranks on {node} share {len(gpus)} GPU{'s' * (len(gpus) > 1)}. Start one rank for each GPU."
    return None


def check_tensor_groups(tensor: int, nodes: Sequence[str]) -> None:
    """Tensor neighbours exchange activations in every layer, which is too slow between nodes."""
    counts = Counter(nodes).values()
    if uneven := [count for count in counts if count % tensor]:
        fits = max(size for size in range(1, tensor) if all(count % size == 0 for count in [*counts, tensor]))
        raise UserError(
            f"parallel.tensor={tensor} would split a tensor-parallel group between nodes, since a node has "
            f"{uneven[0]} rank{'s' * (uneven[0] > 1)}. Start a multiple of {tensor} on each, "
            f"or set parallel.tensor={fits}."
        )
