"""Unpacking a batch into its sequences, in the order of the text: what `megabpdec preview --json` prints.

docs/objectives.md describes the fields.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from megabpdec.objectives.batch import NO_LABEL, Batch

SequenceDict = dict[str, Any]


def unpack_sequences(batch: Batch) -> list[SequenceDict]:
    """The batch's sequences, without its padding."""
    key_indices = np.arange(len(batch.input_ids)) if batch.key_indices is None else batch.key_indices.numpy()
    key_cu_seqlens = batch.cu_seqlens if batch.key_cu_seqlens is None else batch.key_cu_seqlens
    key_spans, target_spans = pairwise(key_cu_seqlens.tolist()), pairwise(batch.target_cu_seqlens.tolist())
    sequences = []
    for start, keys, targets in zip(batch.cu_seqlens[:-1].tolist(), key_spans, target_spans, strict=True):
        if start < batch.counts["inputs"]:
            sequences.append(_unpack(batch, key_indices[slice(*keys)], np.arange(*targets)))
    return sequences


def _unpack(batch: Batch, keys: np.ndarray, targets: np.ndarray) -> SequenceDict:
    """Only attention keys are listed. A query-stream token gives its label to the key at its position."""
    positions, key_limits, labels = batch.positions.numpy(), batch.key_limits.numpy(), batch.labels.numpy()
    order = positions[keys].argsort()
    indices = keys[order]
    encoder_targets = targets[labels[targets] != NO_LABEL] if batch.target_ids is None else targets[:0]
    target_indices = batch.target_indices.numpy()[encoder_targets]

    def by_position(target_values: np.ndarray, default: float) -> list[float]:
        values = np.full(len(indices), default, target_values.dtype)
        values[positions[target_indices]] = target_values
        return values.tolist()

    sequence: SequenceDict = {
        "input_ids": batch.input_ids.numpy()[indices].tolist(),
        "token_type_ids": batch.token_types.numpy()[indices].tolist(),
        "labels": by_position(labels[encoder_targets], NO_LABEL),
        "from_decoder": by_position(batch.from_decoder.numpy()[encoder_targets], 0),
        "visible": [(order < limit).tolist() for limit in key_limits[:, keys[-1]]],
    }
    if key_limits[0, keys[0]] < key_limits[0, keys[-1]]:  # an ordered objective, such as a causal LM
        sequence["order"], sequence["sees"] = order.tolist(), key_limits[0, indices].tolist()
        sequence["prediction_sees"] = by_position(key_limits[0, target_indices], 0)
    if batch.target_ids is not None:
        sequence["decoder_input_ids"] = batch.target_ids.numpy()[targets].tolist()
        sequence["decoder_labels"] = labels[targets].tolist()
    if batch.pair_labels is not None:
        sequence["pair_label"] = int(batch.pair_labels.numpy()[targets].max(initial=NO_LABEL))
    if batch.target_terms is not None:
        sequence["objective"] = batch.terms.names[batch.target_terms[targets[0]]] if len(targets) else None
    return sequence
