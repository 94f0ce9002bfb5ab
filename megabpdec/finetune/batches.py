"""Rows to padded tensors. A step's rows are drawn at random; only their split into passes follows length."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megabpdec.finetune.head import Row

# A CPU's time goes with the tokens, padding included, and one more pass costs about this many. A GPU would
# rather have few, large passes.
CPU_PADDING = 64
CPU_TOKENS = 2048  # beyond this, activations only fall out of the cache


def shuffled_steps(rows: int, batch: int, seed: int) -> Iterator[np.ndarray]:
    """Each step's row numbers, epoch after epoch. An epoch's last step may be short."""
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(rows)
        yield from np.split(order, range(batch, rows, batch))


def passes(rows: Sequence[Row], chosen: Iterable[int], most_rows: int, device: torch.device) -> list[list[int]]:
    """The chosen rows in groups of like length, longest first."""
    groups: list[list[int]] = []
    width = padding = 0
    for index in sorted(chosen, key=lambda index: -len(rows[index].inputs.ids)):
        length = len(rows[index].inputs.ids)
        padding += width - length
        size = len(groups[-1]) + 1 if groups else most_rows + 1
        if size > most_rows or (device.type == "cpu" and (padding > CPU_PADDING or size * width > CPU_TOKENS)):
            groups.append([])
            width, padding = length, 0
        groups[-1].append(index)
    return groups


def padded(arrays: Iterable[np.ndarray], fill: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True, padding_value=fill).to(device)
