"""Parameters laid out in flat buffers, so that a few large operations stand in for one on each.

Gradient accumulation in fp32, and the reduce-scatter over the data ranks that overlaps the backward pass.
"""

import math
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from megabpdec.distributed.collectives import reduce_scatter_into
from megabpdec.distributed.parallel_dims import ParallelGroup

# Every parameter and every rank's shard starts at a multiple of this many elements. Blocks share compiled code,
# which assumes that a weight is aligned as the first block's was.
ALIGNMENT = 64


class Placement(NamedTuple):
    """This rank's part of a parameter, which may be empty."""

    in_parameter: slice  # of its elements, flattened
    in_shard: slice  # of its group's flat shard


class Bucket:
    """Parameters that are reduced and gathered together. Each data rank owns an equal stretch of their buffer."""

    gradient_shard: Tensor  # in fp32, like the next: this rank's stretch, as a view of its group's flat shard
    master_shard: Tensor

    def __init__(self, parameters: list[Any], data: ParallelGroup, dtype: torch.dtype, device: torch.device) -> None:
        """Gives the parameters their memory."""
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        gaps = [-size % ALIGNMENT for size in sizes]
        self.shard_size = math.ceil((sum(sizes) + sum(gaps)) / (data.size * ALIGNMENT)) * ALIGNMENT
        gaps[-1] += self.shard_size * data.size - sum(sizes) - sum(gaps)
        self.weights = torch.zeros(self.shard_size * data.size, dtype=dtype, device=device)
        self._first_own = data.index * self.shard_size
        self.own_weights = self.weights[self._first_own :][: self.shard_size]
        self._padding = [self.weights.new_zeros(gap) if gap else None for gap in gaps]
        self._starts, start = [], 0
        for parameter, size, gap in zip(parameters, sizes, gaps, strict=True):
            torch.utils.swap_tensors(parameter, nn.Parameter(self.weights[start:][:size].view(parameter.shape)))
            self._starts.append(start)
            start += size + gap

    def placements(self, offset: int) -> list[Placement]:
        """For each parameter, given where this bucket's stretch starts in the group's flat shard."""
        placements = []
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            first = max(start, self._first_own)
            count = max(0, min(start + parameter.numel(), self._first_own + self.shard_size) - first)
            in_parameter, in_shard = first - start, offset + first - self._first_own
            placements.append(Placement(slice(in_parameter, in_parameter + count), slice(in_shard, in_shard + count)))
        return placements

    def take_gradients(self, out: Tensor | None = None) -> Tensor:
        """Moves the parameters' gradients into one tensor that is laid out like `weights`."""
        pieces = []
        for parameter, padding in zip(self.parameters, self._padding, strict=True):
            pieces.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
            if padding is not None:
                pieces.append(padding)
        if out is not None:
            return torch.cat([piece.flatten() for piece in pieces], out=out)
        return torch._utils._flatten_dense_tensors(pieces)


def split_into_buckets(parameters: dict[str, Any], elements: int) -> list[list[str]]:
    """Runs of neighbours, each closed once it has `elements`.

    The embeddings' gradients come last, when nothing is left to overlap, so nothing else waits for them.
    """
    buckets: list[list[str]] = []
    filled, was_embedding = elements, False
    for name, parameter in parameters.items():
        is_embedding = name.startswith("embeddings.")
        if filled >= elements or is_embedding != was_embedding:
            buckets.append([])
            filled = 0
        buckets[-1].append(name)
        filled, was_embedding = filled + parameter.numel(), is_embedding
    return buckets


IN_FLIGHT = 1  # reductions that run beside the backward pass. Each holds its bucket's whole gradient


class Reduction(NamedTuple):
    work: Any
    whole: Tensor  # must outlive the transfer
    result: Tensor
    destination: Tensor
    accumulates: bool


class GradientReducer:
    """Takes each bucket's gradients as autograd finishes them, and leaves their sum in its `gradient_shard`."""

    def __init__(self, buckets: list[Bucket], data: ParallelGroup, every_micro_batch: bool) -> None:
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
