"""Gradient accumulation in fp32, and the reduce-scatter over the data ranks that overlaps the backward pass."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megabpdec.parallel.buckets import Bucket
from megabpdec.parallel.collectives import reduce_scatter_into
from megabpdec.parallel.layout import Axis

IN_FLIGHT = 1  # reductions that run beside the backward pass. Each holds its bucket's whole gradient


class Reduction(NamedTuple):
    work: Any
    whole: Tensor  # must outlive the transfer
    result: Tensor
    destination: Tensor
    accumulates: bool


class GradientReducer:
    """Takes each bucket's gradients as autograd finishes them, and leaves their sum in its `gradient_shard`."""

    def __init__(self, buckets: list[Bucket], data: Axis, every_micro_batch: bool) -> None:
        """`buckets` come in the order of the backward pass, and every rank reduces them in that order."""
        self._buckets, self._data, self._every_micro_batch = buckets, data, every_micro_batch
        self._missing: list[int] = []  # for each bucket, the gradients still to come in this pass
        self._next, self._passes, self._is_last = 0, 0, False
        self._accumulated: dict[Bucket, Tensor] = {}  # whole, between the micro-batches of ZeRO 1
        self._in_flight: deque[Reduction] = deque()
        for index, bucket in enumerate(buckets):
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
        # Unless they are held, autograd makes these nodes again for every micro-batch.
        self._accumulators = [get_gradient_edge(each).node for bucket in buckets for each in bucket.parameters]

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        """One micro-batch's backward pass."""
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        self._next, self._is_last = 0, is_last
        with torch.autograd.set_multithreading_enabled(False):  # a rank has one device, so a thread would only add cost
            output.backward(gradient)
        while self._next < len(self._buckets):  # held up by a parameter that took no part
            self._take_next()
        self._passes += 1

    def finish(self) -> None:
        """Call once after a step's last backward pass. On a GPU it is the stream that waits, not the host."""
        self._wait(leaving=0)
        self._passes = 0

    def _on_gradient(self, index: int, _: Tensor) -> None:
        self._missing[index] -= 1
        while self._next < len(self._buckets) and not self._missing[self._next]:
            self._take_next()

    def _take_next(self) -> None:
        bucket, self._next = self._buckets[self._next], self._next + 1
        is_first, shard, weights = self._passes == 0, bucket.gradient_shard, bucket.weights
        is_alike = (shard.shape, shard.dtype, shard.device) == (weights.shape, weights.dtype, weights.device)
        if is_alike and is_first and self._every_micro_batch:
            bucket.take_gradients(out=shard)  # nothing to convert or to add up
            return
        gradient = bucket.take_gradients()
        if self._every_micro_batch or (is_first and self._is_last):
            self._reduce(gradient, shard, accumulates=not is_first)
            return
        if bucket not in self._accumulated:
            self._accumulated[bucket] = torch.empty_like(gradient, dtype=torch.float32)
        _deliver(gradient, self._accumulated[bucket], accumulates=not is_first)
        if self._is_last:
            self._reduce(self._accumulated[bucket], shard, accumulates=False)

    def _reduce(self, whole: Tensor, shard: Tensor, accumulates: bool) -> None:
        if self._data.size == 1:
            _deliver(whole, shard, accumulates)
            return
        whole = whole.float()  # sums in half precision would depend on the number of ranks
        result = whole.new_empty(len(shard)) if accumulates or shard.device != whole.device else shard
        work = reduce_scatter_into(result, whole, group=self._data.group, async_op=True)
        self._in_flight.append(Reduction(work, whole, result, shard, accumulates))
        self._wait(leaving=IN_FLIGHT)

    def _wait(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            reduction = self._in_flight.popleft()
            reduction.work.wait()
            if reduction.result is not reduction.destination:
                _deliver(reduction.result, reduction.destination, reduction.accumulates)


def _deliver(gradient: Tensor, destination: Tensor, accumulates: bool) -> None:
    """The destination may be in main memory, if the optimizer is offloaded."""
    if accumulates:
        destination.add_(gradient.to(destination.device))
    else:
        destination.copy_(gradient)
