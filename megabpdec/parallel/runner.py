"""The module that DeepSpeed drives: one tensor in, one tensor out."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from megabpdec.model.ends import Sums
from megabpdec.model.layers import State
from megabpdec.model.network import Model
from megabpdec.objectives.batch import Batch


class Runner(nn.Module):
    """Takes the next micro-batch through this rank's layers.

    Every stage builds its own copy of the batches, so only activations travel. They go as one tensor,
    because DeepSpeed runs a stage's backward pass again for each float tensor that it sends.
    """

    def __init__(self, model: Model, token_shares: int) -> None:
        super().__init__()
        self.model = model
        self._token_shares = token_shares
        self._batches: Iterator[Batch] = iter(())
        self._loss_weight = 1.0
        self.sums: Sums = {}

    def begin(self, batches: list[Batch], loss_weight: float = 1) -> None:
        self._batches, self._loss_weight, self.sums = iter(batches), loss_weight, {}

    def forward(self, received: Tensor) -> Tensor:
        batch = next(self._batches).to(received.device)
        targets = len(batch.labels) // self._token_shares
        result = self.model(batch, None if self.model.embeddings else self.model.received(received, targets))
        if isinstance(result, State):
            return torch.cat([part for part in result if part is not None])
        for name, value in result.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().double()
        loss = result["loss"]
        # Times 0, so that a loss that isn't finite spoils the gradient, and every rank skips the step.
        return loss * (self._loss_weight + 0 * loss.detach())
