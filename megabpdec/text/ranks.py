"""Preprocessing under MPI: each rank writes one shard, and the first merges them."""

import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from megabpdec.cores import available_cores, fair_share
from megabpdec.discovery import join_mpi, mpi_task
from megabpdec.text.corpus import Shard
from megabpdec.text.encode import Tally
from megabpdec.text.merge import find_parts, merge
from megabpdec.text.outputs import shard_prefix
from megabpdec.text.preprocess import Job, preprocess_shard


class _AnotherRankFailed(Exception):
    pass


def join_ranks() -> "Ranks | None":
    """The ranks that an MPI launcher started with this one, if there are any."""
    task = mpi_task()
    return Ranks(join_mpi(task, "give each task a --shard and `merge` them")) if task else None


class Ranks:
    def __init__(self, world: Any) -> None:
        self.world = world
        self.is_first = world.rank == 0

    def cores_each(self) -> int:
        host, mine = socket.gethostname(), available_cores()
        return fair_share(mine, [cores for other, cores in self.world.allgather((host, mine)) if other == host])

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
