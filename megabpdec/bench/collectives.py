"""Checking the collectives that training uses, on the ranks at hand or on new ones."""

import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import torch
import torch.distributed as dist

from megabpdec.bench.apart import Apart
from megabpdec.bench.results import Row, require
from megabpdec.parallel.collectives import add, add_own_rows, all_rows
from megabpdec.parallel.layout import Axis
from megabpdec.parallel.world import World, join_world

SHARE = 1 << 14  # values for each rank
PATIENCE = 120  # seconds


def check_collectives(world: World) -> Row:
    """All of them run before any is judged, so that no rank leaves the others waiting."""
    size, rank = world.size, world.rank

    def values_of(other: int) -> torch.Tensor:
        return (torch.arange(size * SHARE, device=world.device) * (other + 1) % 251).float()

    mine, everyone = values_of(rank), Axis(rank, list(range(size)), None)
    total = sum(map(values_of, range(1, size)), values_of(0))
    from_last, from_previous = mine.clone(), mine.clone()
    dist.broadcast(from_last, size - 1)
    if size > 1:
        ring = [
            dist.P2POp(dist.isend, mine, (rank + 1) % size),
            dist.P2POp(dist.irecv, from_previous, (rank - 1) % size),
        ]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # newer PyTorch renames two of them
        results = {
            "all-reduce": (add(mine, everyone), total),
            "all-gather": (all_rows(mine[:SHARE], everyone), torch.cat([values_of(r)[:SHARE] for r in range(size)])),
            "reduce-scatter": (add_own_rows(mine, everyone), total.chunk(size)[rank]),
            "broadcast": (from_last, values_of(size - 1)),
            **({"send": (from_previous, values_of((rank - 1) % size))} if size > 1 else {}),
        }
    wrong = [name for name, (actual, expected) in results.items() if not torch.equal(actual, expected)]
    require(not wrong, f"{' and '.join(wrong)} gave wrong values")
    return {"detail": f"{', '.join(results)}; {dist.get_backend()}, ranks: {size}"}


def check_on_new_ranks() -> Row:
    """One for each GPU, or two on a CPU."""
    size = torch.cuda.device_count() or 2
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    meeting["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # under torchrun, they would look for its store at our port
    with ExitStack() as closing:
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
        ranks = [closing.enter_context(Apart(_as_rank, meeting | place)) for place in places]
        first, *_ = [rank.receive(PATIENCE) for rank in ranks]
    return first


def _as_rank(environment: dict[str, str]) -> Iterator[Row]:
    os.environ.update(environment)
    with join_world() as world:
        row = check_collectives(world)
        world.barrier()
    yield row
