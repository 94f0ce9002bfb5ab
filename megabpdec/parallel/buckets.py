"""Parameters laid out in flat buffers, so that a few large operations stand in for one on each."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megabpdec.parallel.layout import Axis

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

    def __init__(self, parameters: list[Any], data: Axis, dtype: torch.dtype, device: torch.device) -> None:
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
