"""Pipeline parallelism: which layers each stage holds, and the 1F1B schedule of forward and backward passes.

A run without a pipeline has one stage, on which 1F1B is plain gradient accumulation.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import accumulate, groupby, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.model.heads import Sums
from megabpdec.model.model import Sent, Task
from megabpdec.objectives.batch import Batch

FORWARD, BACKWARD = 1, -1  # also the direction in which each pass sends its result

ForwardStep = Callable[[Batch, Tensor | None], Tensor]  # a micro-batch, and what the previous stage sent
BackwardStep = Callable[[Tensor, Tensor | None, bool], None]  # an output, its gradient, and whether it is the last


def partition_layers(costs: dict[str, float], stages: int) -> list[list[str]]:
    """The layers of each stage. The slowest stage is made as fast as it can be, then the next slowest, and so on."""
    names, totals = list(costs), [0.0, *accumulate(costs.values())]

    @cache
    def best(end: int, count: int) -> tuple[list[float], list[int]]:
        """The stages' costs, largest first, and the cuts, for the first `end` layers on `count` stages."""
        if count == 1:
            return [totals[end]], [0, end]
        options = []
        for start in range(count - 1, end):
            loads, cuts = best(start, count - 1)
            options.append((sorted([*loads, totals[end] - totals[start]], reverse=True), [*cuts, end]))
        return min(options)

    layers = [names[start:end] for start, end in pairwise(best(len(names), stages)[1])]
    layers[0].insert(0, "embeddings")
    return layers


class StageModule(nn.Module):
    """This rank's layers, returning one tensor: the loss on the last stage, and else the activations to send on."""

    def __init__(self, task: Task, sequence_shards: int, dtype: torch.dtype, device: torch.device) -> None:
        """`sequence_shards` is the number of ranks among which sequence parallelism splits the tokens."""
        super().__init__()
        self.task = task
        self._sequence_shards, self._dtype, self._device = sequence_shards, dtype, device
        self._loss_weight = 1.0
        self.sums: Sums = {}  # the task's named sums, over the micro-batches since `reset`
        for module in task.modules():  # only buffers, since ZeRO allocates the parameters
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def reset(self, loss_weight: float = 1) -> None:
        self._loss_weight, self.sums = loss_weight, {}

    def empty_input(self, batch: Batch) -> Tensor:
        """A buffer in which to receive the previous stage's activations."""
        shapes = self.task.input_shapes(batch, self._sequence_shards)
        return torch.empty(sum(map(math.prod, shapes)), dtype=self._dtype, device=self._device)

    def forward(self, batch: Batch, received: Tensor | None) -> Tensor:
        inputs = () if received is None else self._unpack(received, batch)
        result = self.task(batch.to(self._device), inputs)
        for name, value in (result.sums if isinstance(result, Sent) else result).items():
            total = value.detach().double()
            self.sums[name] = self.sums[name] + total if name in self.sums else total
        if isinstance(result, Sent):
            return torch.cat([tensor.flatten() for tensor in result.activations])
        loss = result["loss"]
        # `0 * loss` is NaN if the loss isn't finite. That spoils the gradient, so every rank skips the step.
        return loss * (self._loss_weight + 0 * loss.detach())

    def _unpack(self, received: Tensor, batch: Batch) -> list[Tensor]:
        shapes = self.task.input_shapes(batch, self._sequence_shards)
        parts = received.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[int]:
    """The order of a stage's passes under 1F1B: warm-up, steady state and cool-down."""
    warm_up = min(stages - 1 - stage, micro_batches)
    return [FORWARD] * warm_up + [FORWARD, BACKWARD] * (micro_batches - warm_up) + [BACKWARD] * warm_up


class PipelineSchedule:
    """Every stage builds its own copy of the batches, so only activations travel, and their shapes are known."""

    def __init__(self, pp: ParallelGroup, device: torch.device, empty_input: Callable[[Batch], Tensor]) -> None:
        self._pp, self._empty_input = pp, empty_input
        self._queued_sends: list[dist.P2POp] = []
        if pp.size > 1:  # NCCL needs every rank in a group's first operation, and a send involves only two
            dist.all_reduce(torch.zeros(1, device=device), group=pp.group)

    def forward_backward(self, batches: list[Batch], forward: ForwardStep, backward: BackwardStep) -> None:
        waiting = deque(batches)
        in_flight: deque[tuple[Tensor | None, Tensor]] = deque()  # inputs and outputs that await their backward pass
        for direction in one_forward_one_backward(self._pp.index, self._pp.size, len(batches)):
            if direction == FORWARD:
                in_flight.append(self._forward(waiting.popleft(), forward))
            else:
                self._backward(*in_flight.popleft(), backward, is_last=not waiting and not in_flight)
        self._communicate()

    def forward_only(self, batches: list[Batch], forward: ForwardStep) -> None:
        for batch in batches:
            self._forward(batch, forward)
        self._communicate()

    def _forward(self, batch: Batch, forward: ForwardStep) -> tuple[Tensor | None, Tensor]:
        received = self._receive(FORWARD, lambda: self._empty_input(batch))
        if received is not None:
            received.requires_grad_(torch.is_grad_enabled())
        output = forward(batch, received)
        self._queue_send(FORWARD, output)
        return received, output

    def _backward(self, received: Tensor | None, output: Tensor, backward: BackwardStep, is_last: bool) -> None:
        backward(output, self._receive(BACKWARD, lambda: torch.empty_like(output)), is_last)
        if received is not None:
            assert received.grad is not None
            self._queue_send(BACKWARD, received.grad)

    def _queue_send(self, direction: int, tensor: Tensor) -> None:
        peer = self._neighbour(direction)
        if peer is not None:
            self._queued_sends.append(dist.P2POp(dist.isend, tensor.detach().contiguous(), peer, self._pp.group))

    def _receive(self, direction: int, allocate: Callable[[], Tensor]) -> Tensor | None:
        """None at the end of the pipeline where a pass in this direction starts."""
        peer = self._neighbour(-direction)
        if peer is None:
            self._communicate()
            return None
        tensor = allocate()
        self._communicate(dist.P2POp(dist.irecv, tensor, peer, self._pp.group))
        return tensor

    def _communicate(self, *receives: dist.P2POp) -> None:
        """Neighbours that both send first would deadlock, so a send and a receive with one peer go as one batch."""
        operations, self._queued_sends = [*self._queued_sends, *receives], []
        for _, with_one_peer in groupby(operations, key=lambda operation: operation.peer):
            for work in dist.batch_isend_irecv(list(with_one_peer)):
                work.wait()

    def _neighbour(self, direction: int) -> int | None:
        stage = self._pp.index + direction
        return self._pp.ranks[stage] if 0 <= stage < self._pp.size else None
