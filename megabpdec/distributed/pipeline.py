"""Which layers each pipeline stage holds.

This rank's layers as one module: a micro-batch in, and one tensor out.

The order of a step's forward and backward passes: 1F1B, which on a single stage is plain gradient accumulation.
"""

from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import accumulate, groupby, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.model.decoders import State
from megabpdec.model.heads import Sums
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Batch


def partition_layers(costs: dict[str, float], stages: int) -> list[list[str]]:
    """Cut the layers, in order, so that the slowest stage is as fast as it can be, then the next slowest."""
    names, totals = list(costs), [0.0, *accumulate(costs.values())]

    @cache
    def best(end: int, count: int) -> tuple[list[float], list[int]]:
        """The loads, largest first, and the cuts for the first `end` layers on `count` stages."""
        if count == 1:
            return [totals[end]], [0, end]
        options = ((start, *best(start, count - 1)) for start in range(count - 1, end))
        return min(
            (sorted([*loads, totals[end] - totals[start]], reverse=True), [*cuts, end])
            for start, loads, cuts in options
        )

    layers = [names[start:end] for start, end in pairwise(best(len(names), stages)[1])]
    layers[0].insert(0, "embeddings")
    return layers


class StageModule(nn.Module):
    """Gives the loss to differentiate or, before a pipeline's last stage, the state for the next."""

    def __init__(self, model: Model, token_shares: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self._token_shares, self._dtype, self._device = token_shares, dtype, device
        self._loss_weight = 1.0
        self.sums: Sums = {}
        for module in model.modules():  # the parameters get their memory from ZeRO
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def begin(self, loss_weight: float = 1) -> None:
        self._loss_weight, self.sums = loss_weight, {}

    def empty_input(self, batch: Batch) -> Tensor:
        """Room for what the stage before sends."""
        rows = sum(self._state_rows(batch))
        return torch.empty(rows, self.model.architecture.hidden, dtype=self._dtype, device=self._device)

    def forward(self, batch: Batch, received: Tensor | None) -> Tensor:
        state = None if received is None else State(*received.split(self._state_rows(batch)))
        result = self.model(batch.to(self._device), state)
        if isinstance(result, State):
            return torch.cat([part for part in result if part is not None])
        for name, value in result.items():
            total = value.detach().double()
            self.sums[name] = self.sums[name] + total if name in self.sums else total
        loss = result["loss"]
        # Times 0, so that a loss that isn't finite spoils the gradient, and every rank skips the step.
        return loss * (self._loss_weight + 0 * loss.detach())

    def _state_rows(self, batch: Batch) -> list[int]:
        return [rows // self._token_shares for rows in self.model.state_rows(batch)]


Forward = Callable[[Batch, Tensor | None], Tensor]  # given what the stage before sent
Backward = Callable[[Tensor, Tensor | None, bool], None]  # an output, its gradient, and whether it is the step's last

FORWARD, BACKWARD = 1, -1  # also the direction in which each pass sends its result


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[int]:
    warm_up = min(stages - 1 - stage, micro_batches)
    return [FORWARD] * warm_up + [FORWARD, BACKWARD] * (micro_batches - warm_up) + [BACKWARD] * warm_up


class Pipeline:
    """Every stage builds its own copy of the batches, so only activations travel, and their shapes are known."""

    def __init__(self, axis: ParallelGroup, device: torch.device, empty_input: Callable[[Batch], Tensor]) -> None:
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
