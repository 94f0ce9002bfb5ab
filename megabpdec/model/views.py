"""What a block computes in a batch, and what it sees there."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megabpdec.model.architecture import Architecture
from megabpdec.model.parts import Rotation
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.attention import Packing


class View(NamedTuple):
    rows: Tensor | None  # those that ask, and are computed. None: all of them
    key_rows: Tensor | None  # likewise, those that answer
    packing: Packing
    dropout_keys: Tensor
    rotations: tuple[Rotation, Rotation] | None  # of the queries and of the keys


class Views:
    def __init__(self, batch: Batch, architecture: Architecture, dtype: torch.dtype) -> None:
        self.batch, self._architecture, self._dtype = batch, architecture, dtype
        self._key_offsets = batch.offsets if batch.key_offsets is None else batch.key_offsets
        self._by_level: dict[int, View] = {}

    def tokens(self, level: int) -> View:
        if level not in self._by_level:
            batch = self.batch
            packing = self._packing(batch.offsets, self._key_offsets, batch.limits[level])
            self._by_level[level] = View(None, batch.key_rows, packing, batch.dropout_keys, self._rotations)
        return self._by_level[level]

    def targets(self) -> View:
        """The tokens that are targets, seeing as far as the last layer does."""
        batch, rows = self.batch, self.batch.target_rows
        packing = self._packing(batch.target_offsets, self._key_offsets, batch.target_limits)
        rotations = self._rotations and (self._rotations[0].of_rows(rows), self._rotations[1])
        return View(rows, batch.key_rows, packing, batch.dropout_keys.index_select(0, rows), rotations)

    @cached_property
    def written(self) -> tuple[View, View]:
        """A decoder's own inputs: looking back at one another, and across at the tokens."""
        batch, offsets = self.batch, self.batch.target_offsets
        positions, keys = batch.target_positions, batch.target_dropout_keys
        assert positions is not None and keys is not None
        rotation = self._rotation(positions)
        back = self._packing(offsets, offsets, (positions + 1) * (batch.target_limits > 0))
        across = self._packing(offsets, self._key_offsets, batch.target_limits)
        return View(None, None, back, keys, rotation and (rotation, rotation)), View(None, None, across, keys, None)

    @cached_property
    def _rotations(self) -> tuple[Rotation, Rotation] | None:
        rotation = self._rotation(self.batch.positions)
        return rotation and (rotation, rotation.of_rows(self.batch.key_rows))

    def _rotation(self, positions: Tensor) -> Rotation | None:
        return Rotation.at(positions, self._architecture, self._dtype) if self._architecture.is_modern else None

    def _packing(self, query_offsets: Tensor, key_offsets: Tensor, limits: Tensor) -> Packing:
        return Packing(query_offsets, key_offsets, limits, self.batch.max_length, self.batch.max_length)
