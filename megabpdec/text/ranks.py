"""Preprocessing under MPI: each rank writes one shard, and the first merges them."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.text.corpus import Shard
from megabpdec.text.encode import Tally
from megabpdec.text.merge import find_parts, merge
from megabpdec.text.outputs import shard_prefix
from megabpdec.text.preprocess import Job, preprocess_shard
from megabpdec.text.workers import available_cores

# The variables that hold a task's rank and their number: Open MPI, MPICH or `srun --mpi=pmi2`, and PMIx.
LAUNCHERS = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}


class _AnotherRankFailed(Exception):
    pass


def join_ranks() -> "Ranks | None":
    """The ranks that an MPI launcher started with this one, if there are any."""
    launches = (
        (int(os.environ[rank]), int(os.environ[size]))
        for rank, size in LAUNCHERS.items()
        if rank in os.environ and size in os.environ
    )
    rank, size = next(launches, (0, 1))
    if size == 1:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the latter when it finds no MPI library
        problem = "Running under MPI needs mpi4py and an MPI library: pip install mpi4py"
    else:
        if MPI.COMM_WORLD.size == size:
            return Ranks(MPI.COMM_WORLD)
        problem = f"{size} tasks were started, but mpi4py can't join them. Use its own MPI library's mpirun"
    if rank > 0:
        raise SystemExit(0)  # after a failure, the launcher might kill the first rank before it has reported
    raise UserError(f"{problem}, or give each task a --shard and `merge` them.")


class Ranks:
    def __init__(self, world: Any) -> None:
        self.world = world
        self.is_first = world.rank == 0

    def cores_each(self) -> int:
        """Ranks that the launcher didn't bind to cores of their own divide the ones they share."""
        mine = (socket.gethostname(), available_cores())
        return max(1, len(mine[1]) // int(self.world.allgather(mine).count(mine)))

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave this block together. If any fails, the first of those reports and the rest exit."""
        failure = None
        try:
            yield
        except _AnotherRankFailed:
            pass
        except Exception as error:
            failure = error
            for rank in range(self.world.size):
                self.world.isend(None, dest=rank).Free()
        failed = self.world.allgather(failure is not None)
        for _ in range(sum(failed)):
            self.world.recv()
        if failure is not None and failed.index(True) == self.world.rank:
            raise failure
        if any(failed):
            raise SystemExit(1)

    def stop_if_another_failed(self) -> None:
        if self.world.iprobe():
            raise _AnotherRankFailed

    def preprocess(self, job: Job, prefix: Path, overwrite: bool) -> Tally | None:
        """The first rank gets the counts."""
        shard = Shard(self.world.rank, self.world.size)
        folder = prefix.with_name(f".{prefix.name}.ranks")
        with self.together():
            job.require_free(prefix, overwrite)
        with self.together():
            mine = replace(job, corpus=replace(job.corpus, shard=shard))
            target = shard_prefix(folder / "rank", shard)
            preprocess_shard(mine, target, True, show_progress=self.is_first, poll=self.stop_if_another_failed)
        if not self.is_first:
            return None
        names = [shard_prefix(folder / "rank", Shard(rank, shard.of)) for rank in range(shard.of)]
        tally = merge(find_parts(names, prefix), prefix, overwrite)
        shutil.rmtree(folder)
        return tally
