"""How a step's samples are split over data-parallel ranks and micro-batches, and prefetching."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from megabpdec.data.blend import BlendedDataset
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.objectives.builder import Objective

T = TypeVar("T")

ALIGNMENT = 8  # tensor cores want the token and target counts to be multiples of this


class StepData(NamedTuple):
    micro_batches: list[Batch]  # this rank's
    flops_per_token: float
    wait_for_counts: Callable[[], dict[str, float]]  # of tokens and targets, over all ranks


@dataclass(frozen=True)
class MicroBatchSampler:
    """Gives one data-parallel rank its part of a global batch, as micro-batches for gradient accumulation."""

    dp_rank: int
    dp_size: int
    micro_batch: int  # the micro-batch size
    multiple: int  # token and target counts are padded to a multiple of this
    fixed_shapes: bool  # pad every micro-batch to the largest possible shape

    @classmethod
    def evenly(
        cls, batch_size: int, dp_rank: int, dp_size: int, max_micro_batch: int, multiple: int, fixed_shapes: bool
    ) -> Self:
        """Uses the fewest micro-batches that `max_micro_batch` allows, each no larger than it has to be."""
        per_rank = math.ceil(batch_size / dp_size)
        num_micro_batches = math.ceil(per_rank / max_micro_batch)
        return cls(dp_rank, dp_size, math.ceil(per_rank / num_micro_batches), multiple, fixed_shapes)

    def num_micro_batches(self, batch_size: int) -> int:
        """The gradient accumulation steps. Every rank takes as many, empty if need be, so that collectives pair up."""
        return math.ceil(batch_size / (self.dp_size * self.micro_batch))

    def split(self, samples: range) -> list[range]:
        """This rank's samples, one range for each micro-batch."""
        mine, size = samples[self.dp_rank :: self.dp_size], self.micro_batch
        return [mine[index * size : (index + 1) * size] for index in range(self.num_micro_batches(len(samples)))]

    def batches(
        self,
        samples: range,
        dataset: BlendedDataset,
        objective: Objective,
        step: int | None = None,
        as_exported: bool = False,
    ) -> list[Batch]:
        capacity = Capacity(self.micro_batch if self.fixed_shapes else 0, self.multiple)
        return [objective(dataset.read(np.array(part)), capacity, step, as_exported) for part in self.split(samples)]


def prefetched(build: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Iterator[T]:
    """Yields `build(step)` for each step, built ahead of time. One thread is enough: the C++ code releases the GIL."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        for step in steps:
            pending.append(pool.submit(build, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
