"""Other kernels on our job, in which all of a sequence's queries see the same prefix of its keys.

Each gets its inputs in the layout that suits it. Making that layout, and any mask, is not timed.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from megabpdec.bench.results import Skip


class Job(NamedTuple):
    query: Tensor  # [tokens, heads, head size], as are the next two
    key: Tensor
    value: Tensor
    lengths: list[int]
    visible: list[int]  # keys, in each sequence
    dropout: float

    def sequences(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each one's queries, with only the keys and values that they see."""
        parts = zip(*(tensor.split(self.lengths) for tensor in self[:3]), self.visible, strict=True)
        return [(query, key[:seen], value[:seen]) for query, key, value, seen in parts]


class Calls(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    inputs: list[list[Tensor]]  # the query, key and value of each call
    packed: Callable[[list[Tensor]], Tensor] = torch.cat  # their outputs, in the job's layout


def dense_mask(job: Job, backend: SDPBackend | None = None) -> Calls:
    longest, device = max(job.lengths), job.query.device
    is_hidden = torch.arange(longest, device=device) >= torch.tensor(job.visible, device=device)[:, None, None, None]
    mask = job.query.new_zeros(len(job.lengths), 1, longest, longest).masked_fill(is_hidden, -torch.inf)
    return _padded(job, _sdpa(job, backend, mask))


def by_shape(job: Job, backend: SDPBackend | None = None) -> Calls:
    """One call, with no mask, for the sequences of each shape. Full rows have only two."""
    sequences, groups = job.sequences(), defaultdict(list)
    for index, shape in enumerate(zip(job.lengths, job.visible, strict=True)):
        groups[shape].append(index)
    inputs = [
        [torch.stack([sequences[index][part] for index in group]).transpose(1, 2) for part in range(3)]
        for group in groups.values()
    ]

    def packed(outputs: list[Tensor]) -> Tensor:
        order = [index for group in groups.values() for index in group]
        by_index = dict(zip(order, (rows for output in outputs for rows in output.transpose(1, 2)), strict=True))
        return torch.cat([by_index[index] for index in sorted(by_index)])

    return Calls(_sdpa(job, backend), inputs, packed)


def flash(job: Job) -> Calls:
    """The operator behind `varlen_attn`, which itself has no dropout."""
    offsets = [
        torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=job.query.device)
        for counts in (job.lengths, job.visible)
    ]
    settings = (*offsets, max(job.lengths), max(job.visible), job.dropout, False, False)  # not causal; no debug mask
    inputs = [torch.cat(parts) for parts in zip(*job.sequences(), strict=True)]
    return Calls(lambda *tensors: torch.ops.aten._flash_attention_forward(*tensors, *settings)[0], [inputs])


def flex(job: Job) -> Calls:
    if job.dropout:
        raise Skip("it has no dropout")
    longest, visible = max(job.lengths), torch.tensor(job.visible, dtype=torch.int32, device=job.query.device)

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key < visible[sequence]

    mask = create_block_mask(sees, len(visible), None, longest, longest, device=visible.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return _padded(job, partial(compiled, block_mask=mask))


def _sdpa(job: Job, backend: SDPBackend | None, mask: Tensor | None = None) -> Callable[..., Tensor]:
    # cuDNN drops in sixteenths, and newer PyTorch refuses it any other rate.
    rate = round(job.dropout * 16) / 16 if backend == SDPBackend.CUDNN_ATTENTION else job.dropout

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, mask, rate)

    return attend


def _padded(job: Job, attend: Callable[..., Tensor]) -> Calls:
    inputs = [pad_sequence(list(tensor.split(job.lengths)), batch_first=True).transpose(1, 2) for tensor in job[:3]]

    def packed(outputs: list[Tensor]) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(outputs[0].transpose(1, 2), job.lengths, strict=True)])

    return Calls(attend, [inputs], packed)
