"""Where we reduce gradients: gradient accumulation in fp32, and the reduce-scatter over the data-parallel ranks.

Parameters live in flat buffers (buckets), so that a few large collectives do the work of one for each parameter.
A bucket's reduce-scatter starts as soon as its gradients exist, and overlaps the rest of the backward pass.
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
MAX_IN_FLIGHT = 1  # reduce-scatters that run beside the backward pass. Each holds its bucket's full gradient


class ShardRange(NamedTuple):
    """The part of a parameter that this data-parallel rank updates, which may be empty."""

    in_parameter: slice  # of the flattened parameter
    in_shard: slice  # of its parameter group's flat shard
    cuts: range  # of the flattened parameter: where each rank's shard starts, and where the last one ends


class Bucket:
    """Parameters that are reduced and gathered together. Each data-parallel rank owns an equal shard of the buffer."""

    # This rank's shard in fp32, as views of the parameter group's flat shard. `DistributedOptimizer` sets them.
    master_shard: Tensor
    gradient_shard: Tensor

    def __init__(self, parameters: list[Any], dp: ParallelGroup, dtype: torch.dtype, device: torch.device) -> None:
        """Allocates the buffer, and makes each parameter a view of it."""
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        gaps = [-size % ALIGNMENT for size in sizes]
        self.shard_size = math.ceil((sum(sizes) + sum(gaps)) / (dp.size * ALIGNMENT)) * ALIGNMENT
        gaps[-1] += self.shard_size * dp.size - sum(sizes) - sum(gaps)
        self.weights = torch.zeros(self.shard_size * dp.size, dtype=dtype, device=device)
        self._shard_start = dp.index * self.shard_size
        self.weight_shard = self.weights[self._shard_start :][: self.shard_size]
        self._padding = [self.weights.new_zeros(gap) if gap else None for gap in gaps]
        self._starts, start = [], 0
        for parameter, size, gap in zip(parameters, sizes, gaps, strict=True):
            torch.utils.swap_tensors(parameter, nn.Parameter(self.weights[start:][:size].view(parameter.shape)))
            self._starts.append(start)
            start += size + gap

    def shard_ranges(self, offset: int) -> list[ShardRange]:
        """One for each parameter. This bucket's shard starts at `offset` in the parameter group's flat shard."""
        ranges = []
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            first = max(start, self._shard_start)
            count = max(0, min(start + parameter.numel(), self._shard_start + self.shard_size) - first)
            in_parameter, in_shard = first - start, offset + first - self._shard_start
            parts = slice(in_parameter, in_parameter + count), slice(in_shard, in_shard + count)
            ranges.append(ShardRange(*parts, cuts=range(-start, len(self.weights) - start + 1, self.shard_size)))
        return ranges

    def take_gradients(self, out: Tensor | None = None) -> Tensor:
        """Move the parameters' gradients into one tensor that is laid out like `weights`."""
        pieces = []
        for parameter, padding in zip(self.parameters, self._padding, strict=True):
            pieces.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
            if padding is not None:
                pieces.append(padding)
        if out is not None:
            return torch.cat([piece.flatten() for piece in pieces], out=out)
        return torch._utils._flatten_dense_tensors(pieces)


class GradientReducer:
    """Leaves in each bucket's `gradient_shard` the sum over the micro-batches and the data-parallel ranks."""

    def __init__(self, buckets: list[Bucket], dp: ParallelGroup, reduce_every_micro_batch: bool) -> None:
        """`buckets` come in the order of the backward pass, and every rank reduces them in that order."""
        self._buckets, self._dp, self._reduce_every_micro_batch = buckets, dp, reduce_every_micro_batch
        self._missing: list[int] = []  # for each bucket, how many gradients this backward pass has yet to compute
        self._next_bucket = 0
        self._is_first, self._is_last = True, False  # of the step's micro-batches
        self._accumulated: dict[Bucket, Tensor] = {}  # ZeRO 1 accumulates full gradients, and reduces them once
        self._in_flight: deque[tuple[Any, Tensor, Tensor, Tensor, bool]] = deque()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, bucket in enumerate(buckets)
            for parameter in bucket.parameters
        ]
        # Unless these nodes are referenced, autograd creates them again for every micro-batch.
        self._accumulators = [get_gradient_edge(each).node for bucket in buckets for each in bucket.parameters]

    def backward(self, output: Tensor, gradient: Tensor | None, is_last: bool) -> None:
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        self._next_bucket, self._is_last = 0, is_last
        with torch.autograd.set_multithreading_enabled(False):  # a rank has one device, so a thread would only add cost
            output.backward(gradient)
        while self._next_bucket < len(self._buckets):  # held up by a parameter that got no gradient
            self._process_next_bucket()
        self._is_first = False

    def finish(self) -> None:
        """Wait for the reduce-scatters, after a step's last backward pass. On a GPU the stream waits, not the host."""
        self._wait(max_in_flight=0)
        self._is_first = True

    def close(self) -> None:
        """The hooks and the nodes form cycles that pass through C++, where the garbage collector can't see them."""
        for hook in self._hooks:
            hook.remove()
        self._accumulators.clear()

    def _on_gradient(self, index: int, _: Tensor) -> None:
        self._missing[index] -= 1
        while self._next_bucket < len(self._buckets) and not self._missing[self._next_bucket]:
            self._process_next_bucket()

    def _process_next_bucket(self) -> None:
        bucket = self._buckets[self._next_bucket]
        self._next_bucket += 1
        shard, weights = bucket.gradient_shard, bucket.weights
        same_layout = (shard.shape, shard.dtype, shard.device) == (weights.shape, weights.dtype, weights.device)
        if same_layout and self._is_first and self._reduce_every_micro_batch:
            bucket.take_gradients(out=shard)  # nothing to convert, accumulate or reduce
            return
        gradient = bucket.take_gradients()
        if self._reduce_every_micro_batch or (self._is_first and self._is_last):
            self._reduce_scatter(gradient, shard, accumulate=not self._is_first)
            return
        if bucket not in self._accumulated:
            self._accumulated[bucket] = torch.empty_like(gradient, dtype=torch.float32)
        _store(gradient, self._accumulated[bucket], accumulate=not self._is_first)
        if self._is_last:
            self._reduce_scatter(self._accumulated[bucket], shard, accumulate=False)

    def _reduce_scatter(self, gradient: Tensor, shard: Tensor, accumulate: bool) -> None:
        if self._dp.size == 1:
            _store(gradient, shard, accumulate)
            return
        gradient = gradient.float()  # a sum in half precision would depend on the number of ranks
        result = gradient.new_empty(len(shard)) if accumulate or shard.device != gradient.device else shard
        work = reduce_scatter_into(result, gradient, group=self._dp.group, async_op=True)
        self._in_flight.append((work, gradient, result, shard, accumulate))  # `gradient` must outlive the collective
        self._wait(MAX_IN_FLIGHT)

    def _wait(self, max_in_flight: int) -> None:
        while len(self._in_flight) > max_in_flight:
            work, _gradient, result, shard, accumulate = self._in_flight.popleft()
            work.wait()
            if result is not shard:
                _store(result, shard, accumulate)


def _store(gradient: Tensor, destination: Tensor, accumulate: bool) -> None:
    """The destination is on the CPU if the optimizer is offloaded."""
    if accumulate:
        destination.add_(gradient.to(destination.device))
    else:
        destination.copy_(gradient)
