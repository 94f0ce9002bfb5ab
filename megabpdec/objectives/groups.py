"""Which LM head predicts each target of a batch, and where it is in a teacher's or a discriminator's batch."""

import math

import numpy as np
import torch

from megabpdec.objectives.batch import NO_LABEL, Batch, Capacity, TargetGroup
from megabpdec_kernels.cross_entropy import MAX_CHUNK_ROWS


def add_groups(batch: Batch, groups: list[TargetGroup], capacity: Capacity) -> None:
    """Lists the targets of each group. `groups` has the group of each objective."""
    assert batch.target_terms is not None
    terms, has_label = batch.target_terms.numpy(), batch.labels.numpy() != NO_LABEL
    multiple = capacity.multiple
    if capacity.samples:  # the loss is compiled for one size of chunk, and any number of chunks
        multiple = len(terms) if len(terms) <= MAX_CHUNK_ROWS else math.lcm(MAX_CHUNK_ROWS, multiple)
    padded = {}
    for group in dict.fromkeys(groups):
        indices = np.flatnonzero(np.array([each == group for each in groups])[terms] & has_label)
        size = max(1, math.ceil(len(indices) / multiple)) * multiple  # ZeRO needs every weight in every pass
        padded[group] = np.pad(indices, (0, size - len(indices)), constant_values=-1)
    batch.group_sizes = {group: len(indices) for group, indices in padded.items()}
    batch.group_indices = torch.from_numpy(np.concatenate(list(padded.values())))


def with_targets_of(batch: Batch, unsorted: Batch) -> Batch:
    """Puts the targets of `unsorted` in the order of `batch`'s. It has the same sequences, or the distilled ones."""
    if batch.group_sizes and batch.group_indices is not None:
        is_distilled = np.repeat([group.is_distilled for group in batch.group_sizes], list(batch.group_sizes.values()))
        targets = batch.group_indices.numpy()[is_distilled]
    else:
        targets = np.where(batch.labels.numpy() != NO_LABEL, np.arange(len(batch.labels)), -1)
    rows = np.flatnonzero(targets >= 0)
    tokens, cu_seqlens = batch.target_indices.numpy()[targets[rows]], batch.cu_seqlens.numpy()
    as_written = cu_seqlens[cu_seqlens.searchsorted(tokens, side="right") - 1] + batch.positions.numpy()[tokens]
    indices = np.zeros(len(targets), np.int32)
    indices[rows[as_written.argsort()]] = unsorted.target_indices.numpy()[unsorted.labels.numpy() != NO_LABEL]
    unsorted.target_indices = torch.from_numpy(indices)
    return unsorted
