"""The order of a step's forward and backward passes: 1F1B, which on a single stage is plain gradient accumulation."""

from collections import deque
from collections.abc import Callable
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.objectives.batch import Batch
from megabpdec.parallel.layout import Axis

Forward = Callable[[Batch, Tensor | None], Tensor]  # given what the stage before sent
Backward = Callable[[Tensor, Tensor | None, bool], None]  # an output, its gradient, and whether it is the step's last

FORWARD, BACKWARD = 1, -1  # also the direction in which each pass sends its result


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[int]:
    warm_up = min(stages - 1 - stage, micro_batches)
    return [FORWARD] * warm_up + [FORWARD, BACKWARD] * (micro_batches - warm_up) + [BACKWARD] * warm_up


class Pipeline:
    """Every stage builds its own copy of the batches, so only activations travel, and their shapes are known."""

    def __init__(self, axis: Axis, device: torch.device, empty_input: Callable[[Batch], Tensor]) -> None:
        self._axis, self._empty_input = axis, empty_input
        self._unsent: list[dist.P2POp] = []
        if axis.size > 1:  # NCCL needs every rank in a group's first operation, and a transfer has only two
            dist.all_reduce(torch.zeros(1, device=device), group=axis.group)

    def train(self, batches: list[Batch], forward: Forward, backward: Backward) -> None:
        waiting, started = deque(batches), deque[tuple[Tensor | None, Tensor]]()
        for direction in one_forward_one_backward(self._axis.index, self._axis.size, len(batches)):
            if direction == FORWARD:
                started.append(self._forward(waiting.popleft(), forward))
            else:
                self._backward(*started.popleft(), backward, is_last=not waiting and not started)
        self._transfer()

    def evaluate(self, batches: list[Batch], forward: Forward) -> None:
        for batch in batches:
            self._forward(batch, forward)
        self._transfer()

    def _forward(self, batch: Batch, forward: Forward) -> tuple[Tensor | None, Tensor]:
        received = self._receive(FORWARD, lambda: self._empty_input(batch))
        if received is not None:
            received.requires_grad_(torch.is_grad_enabled())
        output = forward(batch, received)
        self._send(FORWARD, output)
        return received, output

    def _backward(self, received: Tensor | None, output: Tensor, backward: Backward, is_last: bool) -> None:
        backward(output, self._receive(BACKWARD, lambda: torch.empty_like(output)), is_last)
        if received is not None:
            assert received.grad is not None
            self._send(BACKWARD, received.grad)

    def _send(self, direction: int, tensor: Tensor) -> None:
        """It leaves with the next `_transfer`."""
        if (peer := self._neighbour(direction)) is not None:
            self._unsent.append(dist.P2POp(dist.isend, tensor.detach().contiguous(), peer, self._axis.group))

    def _receive(self, direction: int, empty: Callable[[], Tensor]) -> Tensor | None:
        if (peer := self._neighbour(-direction)) is None:
            self._transfer()
            return None
        tensor = empty()
        self._transfer(dist.P2POp(dist.irecv, tensor, peer, self._axis.group))
        return tensor

    def _transfer(self, *receives: dist.P2POp) -> None:
        """Neighbours that both send first would deadlock, so a send and a receive with one peer go as one batch."""
        operations, self._unsent = [*self._unsent, *receives], []
        for _, with_one_peer in groupby(operations, key=lambda operation: operation.peer):
            for work in dist.batch_isend_irecv(list(with_one_peer)):
                work.wait()

    def _neighbour(self, direction: int) -> int | None:
        stage = self._axis.index + direction
        return self._axis.ranks[stage] if 0 <= stage < self._axis.size else None
