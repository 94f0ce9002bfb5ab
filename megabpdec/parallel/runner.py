"""This rank's layers as one module: a micro-batch in, and one tensor out."""

import torch
from torch import Tensor, nn

from megabpdec.model.ends import Sums
from megabpdec.model.layers import State
from megabpdec.model.network import Model
from megabpdec.objectives.batch import Batch


class Runner(nn.Module):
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
