"""The processes of one job, and how they agree on small things and on failure."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megabpdec.errors import UserError

T = TypeVar("T")

# Set by srun and mpirun, which would start unconnected copies of one run.
FOREIGN_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class SharedError(UserError):
    """A user's mistake that every rank knows of, so that only one need print it."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host_group: Any = None  # on gloo, so that agreeing never waits for a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_rank) if torch.cuda.is_available() else torch.device("cpu")

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. Raises instead if a rank has failed inside `together`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        for other in values:
            if isinstance(other, SharedError):
                raise other from None
        return values

    def barrier(self) -> None:
        self.exchange(None)

    def add_up(self, values: dict[str, float]) -> dict[str, float]:
        """Sums over all ranks, which must give the same keys."""
        totals = torch.tensor(list(values.values()), dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.host_group)
        return dict(zip(values, totals.tolist(), strict=True))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. Inside, ranks may communicate only by `exchange`."""
        try:
            yield
        except SharedError:
            raise
        except (UserError, OSError) as error:
            self.exchange(SharedError(str(error)))
        self.barrier()

    @contextmanager
    def one_rank_per_node_first(self) -> Iterator[None]:
        """For work that fills a cache, which the other ranks then find."""
        if self.local_rank > 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


@contextmanager
def join_world() -> Iterator[World]:
    """Meet the ranks that `deepspeed` or `torchrun` started, or stand alone."""
    is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if not is_launched:
        if any(int(os.environ.get(name, 1)) > 1 for name in FOREIGN_SIZES):
            raise UserError("srun and mpirun can't start the ranks directly. Start them with deepspeed or torchrun.")
        os.environ["LOCAL_RANK"] = "0"  # DeepSpeed reads it
    elif missing := [name for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Set all five, or none.")
    local_rank = int(os.environ["LOCAL_RANK"])
    if torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            raise UserError(f"This node has {torch.cuda.device_count()} GPUs. Start no more ranks than that on it.")
        torch.cuda.set_device(local_rank)
    _share_cores()

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if is_launched:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield World(dist.get_rank(), dist.get_world_size(), local_rank, dist.new_group(backend="gloo"))
    # Not after an error: this could wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


def _share_cores() -> None:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
