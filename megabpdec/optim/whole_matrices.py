"""Whole matrices out of ZeRO's and tensor parallelism's shards, and back.

Matrices of one shape are dealt to the ranks that share them: by one all-to-all among the data-parallel ranks, and then
by one among the tensor-parallel ranks. So each matrix is whole on exactly one rank, and a rank sends only its shard.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.distributed.tensor_parallel import Sharding
from megabpdec.optim.sharded import ParamGroup

BATCH_ELEMENTS = 1 << 24  # the most that a rank takes at a time, unless one matrix is larger. It bounds the temporaries


class _Kind(NamedTuple):
    """What the matrices of a batch have in common."""

    rows: int
    columns: int
    splits_columns: bool  # whether the tensor-parallel ranks each hold some columns, and not some rows


class _Matrix(NamedTuple):
    in_shard: slice  # this rank's piece, in the group's flat shard
    data_sizes: list[int]  # the elements that each data-parallel rank holds of this tensor-parallel shard
    tensor_sizes: list[int]  # the elements of each tensor-parallel shard


class _Exchange(NamedTuple):
    """An all-to-all of flat tensors. Piece i goes to, or comes from, rank i modulo the group's size."""

    group: ParallelGroup
    sent: list[int]  # the pieces' sizes
    received: list[int]

    def reversed(self) -> "_Exchange":
        return _Exchange(self.group, self.received, self.sent)

    def __call__(self, flat: Tensor) -> Tensor:
        ranks, pieces, nothing = self.group.size, flat.split_with_sizes(self.sent), flat[:0]
        outgoing = torch.cat([nothing, *(piece for rank in range(ranks) for piece in pieces[rank::ranks])])
        to_rank = [sum(self.sent[rank::ranks]) for rank in range(ranks)]
        from_rank = [sum(self.received[rank::ranks]) for rank in range(ranks)]
        incoming = flat.new_empty(sum(from_rank))
        dist.all_to_all_single(incoming, outgoing, from_rank, to_rank, group=self.group.group)
        parts = incoming.split_with_sizes(from_rank)
        by_rank = [part.split_with_sizes(self.received[rank::ranks]) for rank, part in enumerate(parts)]
        return torch.cat([nothing, *(by_rank[index % ranks][index // ranks] for index in range(len(self.received)))])


class MatrixBatch:
    """Matrices of one shape. All ranks that share them must call `gather` and `scatter` together."""

    def __init__(self, kind: _Kind, matrices: list[_Matrix], dp: ParallelGroup, tp: ParallelGroup) -> None:
        self.shape, self._splits_columns = (kind.rows, kind.columns), kind.splits_columns
        self._tensor_sizes = matrices[0].tensor_sizes
        self._slices = [matrix.in_shard for matrix in matrices]
        by_data_rank = [matrix.data_sizes for matrix in matrices]
        by_tensor_rank = [matrix.tensor_sizes for matrix in matrices[dp.index :: dp.size]]
        self._exchanges = []
        for group, sizes in ((dp, by_data_rank), (tp, by_tensor_rank)):
            if group.size > 1 and sizes:
                received = [size for of_matrix in sizes[group.index :: group.size] for size in of_matrix]
                self._exchanges.append(_Exchange(group, [of_matrix[group.index] for of_matrix in sizes], received))

    def pieces(self, shard: Tensor) -> list[Tensor]:
        """Views of what a flat shard has of each matrix."""
        return [shard[part] for part in self._slices]

    def gather(self, flat: Tensor) -> Tensor:
        """From the concatenated `pieces`, the whole matrices that fall to this rank: [matrices, rows, columns]."""
        for exchange in self._exchanges:
            flat = exchange(flat)
        rows, columns = self.shape
        if not self._splits_columns:
            return flat.view(-1, rows, columns)
        shards = flat.view(-1, rows * columns).split_with_sizes(self._tensor_sizes, 1)
        return torch.cat([shard.unflatten(1, (rows, -1)) for shard in shards], 2)

    def scatter(self, matrices: Tensor) -> Tensor:
        """The inverse of `gather`."""
        if self._splits_columns:
            shards = matrices.split_with_sizes([size // self.shape[0] for size in self._tensor_sizes], 2)
            matrices = torch.cat([shard.flatten(1) for shard in shards], 1)
        flat = matrices.flatten()
        for exchange in reversed(self._exchanges):
            flat = exchange.reversed()(flat)
        return flat


def matrix_batches(group: ParamGroup) -> list[MatrixBatch]:
    """The matrices of a parameter group. Each part of a fused weight, such as Q, K or V, is a matrix of its own."""
    dp, tp = group["data_group"], group["tensor_group"]
    by_kind = defaultdict(list)
    for weight in zip(group["shapes"], group["shardings"], group["slices"], group["cuts"], strict=True):
        for kind, matrix in _parts(*weight, dp=dp, tp=tp):
            by_kind[kind].append(matrix)
    batches = []
    for kind, matrices in by_kind.items():
        count = max(1, BATCH_ELEMENTS // (kind.rows * kind.columns)) * dp.size * tp.size
        batches += [MatrixBatch(kind, matrices[start:][:count], dp, tp) for start in range(0, len(matrices), count)]
    return batches


def _parts(
    shape: torch.Size, sharding: Sharding | None, in_shard: slice, cuts: range, *, dp: ParallelGroup, tp: ParallelGroup
) -> Iterator[tuple[_Kind, _Matrix]]:
    """Offsets count the elements of this rank's flattened tensor-parallel shard, in which the parts are consecutive."""
    dimension, parts = sharding or Sharding(0)
    assert dimension == 0 or len(parts) == 1, "parts that are stacked as columns aren't consecutive"
    start, shift = 0, in_shard.start - max(0, cuts[dp.index])
    for part in parts:
        kind = _Kind(shape[0] // sum(parts) * part, shape[1], splits_columns=dimension == 1 and tp.size > 1)
        length, width = kind[dimension], kind[1 - dimension]
        tensor_sizes = [width * len(range(rank, length, tp.size)) for rank in range(tp.size)]  # as in `Sharding`
        stop = start + tensor_sizes[tp.index]
        bounds = [min(max(cut, start), stop) for cut in cuts]
        first, last = bounds[dp.index : dp.index + 2]
        piece = slice(first + shift, last + shift) if last > first else slice(0, 0)
        yield kind, _Matrix(piece, [high - low for low, high in pairwise(bounds)], tensor_sizes)
        start = stop
