"""The one description of a micro-batch. Models and kernels never ask which objective made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

NO_LABEL = -100


class Capacity(NamedTuple):
    """A batch is filled to the size of `rows` full rows (0: no more than it needs), then to a multiple."""

    rows: int = 0
    multiple: int = 1


@dataclass(frozen=True)
class Batch:
    """Sequences back to back, each in the order in which its tokens become visible, and then filler."""

    # One for each token.
    input_ids: Tensor
    positions: Tensor  # where the token was written in its sequence
    token_types: Tensor
    dropout_keys: Tensor
    limits: Tensor  # [1 + decoder layers, tokens]: the keys it sees in the encoder, then in each decoder layer
    # One for each target.
    target_rows: Tensor  # its index among the tokens
    target_limits: Tensor  # the keys it sees in the last decoder layer
    labels: Tensor  # NO_LABEL for filler
    from_decoder: Tensor  # the decoder's weight in the mix
    masked: Tensor  # whether its input is the mask token
    # One for each sequence, and the end. Filler makes sequences whose limits are 0.
    offsets: Tensor
    target_offsets: Tensor

    max_length: int
    counts: dict[str, int]  # of real tokens, targets and masks; on the host, so reading them never waits

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], tokens: int, targets: int, masks: int, max_length: int) -> Self:
        """From one array for each tensor, in the order of the fields. Nothing is copied."""
        counts = {"tokens": tokens, "targets": targets, "masks": masks}
        fields: list[Any] = [*map(torch.from_numpy, arrays), max_length, counts]
        return cls(*fields)

    def to(self, device: torch.device) -> Self:
        return self._with_each_tensor(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self) -> Self:
        """In page-locked memory, from which `to` copies without holding up the host."""
        return self._with_each_tensor(Tensor.pin_memory)

    def _with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **changed)

    def written_order(self) -> list[dict[str, Any]]:
        """Each real sequence as a reader would see it: what `preview --json` prints."""
        labels = np.full(len(self.input_ids), NO_LABEL)
        from_decoder = np.zeros(len(self.input_ids))
        real = slice(self.counts["targets"])
        labels[self.target_rows[real].numpy()] = self.labels[real].numpy()
        from_decoder[self.target_rows[real].numpy()] = self.from_decoder[real].numpy()

        sequences = []
        for start, end in zip(self.offsets[:-1].tolist(), self.offsets[1:].tolist(), strict=True):
            if start >= self.counts["tokens"]:
                break
            slots = self.positions[start:end].numpy().argsort()
            sequences.append(
                {
                    "input_ids": self.input_ids.numpy()[start + slots].tolist(),
                    "token_type_ids": self.token_types.numpy()[start + slots].tolist(),
                    "labels": labels[start + slots].tolist(),
                    "from_decoder": from_decoder[start + slots].tolist(),
                    "visible": [(slots < limit).tolist() for limit in self.limits[:, start].tolist()],
                }
            )
        return sequences
