"""Dealing samples to ranks and micro-batches, ahead of the step that needs them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from megabpdec.data.blend import BlendedDataset
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.objectives.builder import Objective

T = TypeVar("T")

ALIGNMENT = 8  # rows, for tensor cores


@dataclass(frozen=True)
class MicroBatchSampler:
    rank: int
    ranks: int
    micro_batch: int
    multiple: int  # of tokens and of targets
    fixed_shapes: bool

    @classmethod
    def evenly(
        cls, rows: int, rank: int, ranks: int, most: int, multiple: int, fixed_shapes: bool
    ) -> "MicroBatchSampler":
        """The fewest micro-batches of at most `most` rows, each no larger than it has to be."""
        per_rank = math.ceil(rows / ranks)
        return cls(rank, ranks, math.ceil(per_rank / math.ceil(per_rank / most)), multiple, fixed_shapes)

    def count(self, rows: int) -> int:
        """Every rank has this many micro-batches, empty ones if need be, so that collectives pair up."""
        return math.ceil(rows / (self.ranks * self.micro_batch))

    def share(self, samples: range) -> list[range]:
        mine, size = samples[self.rank :: self.ranks], self.micro_batch
        return [mine[index * size : (index + 1) * size] for index in range(self.count(len(samples)))]

    def batches(
        self,
        samples: range,
        corpus: BlendedDataset,
        objective: Objective,
        step: int | None = None,
        as_exported: bool = False,
    ) -> list[Batch]:
        capacity = Capacity(self.micro_batch if self.fixed_shapes else 0, self.multiple)
        return [objective(corpus.rows(np.array(part)), capacity, step, as_exported) for part in self.share(samples)]


def prefetched(build: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Iterator[T]:
    """A thread is enough: the C++ code releases the GIL."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        for step in steps:
            pending.append(pool.submit(build, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
