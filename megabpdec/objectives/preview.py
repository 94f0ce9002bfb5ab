"""A batch's sequences as a reader would see them: what `preview --json` prints. docs/objectives.md has the fields."""

from itertools import pairwise
from typing import Any

import numpy as np

from megabpdec.objectives.batch import NO_LABEL, Batch

Written = dict[str, Any]


def written_order(batch: Batch) -> list[Written]:
    is_key = np.full(len(batch.input_ids), batch.key_rows is None)
    if batch.key_rows is not None:
        is_key[batch.key_rows.numpy()] = True
    bounds = zip(pairwise(batch.offsets.tolist()), pairwise(batch.target_offsets.tolist()), strict=True)
    real = [
        (np.arange(*tokens), np.arange(*targets)) for tokens, targets in bounds if tokens[0] < batch.counts["inputs"]
    ]
    return [_sequence(batch, rows[is_key[rows]], targets) for rows, targets in real]


def _sequence(batch: Batch, keys: np.ndarray, targets: np.ndarray) -> Written:
    """A token that only asks isn't listed. Its label goes to the key that has its position."""
    positions, limits, labels = batch.positions.numpy(), batch.limits.numpy(), batch.labels.numpy()
    order = positions[keys].argsort()
    rows = keys[order]
    in_place = targets[(labels[targets] != NO_LABEL) & (batch.target_ids is None)]
    target_rows = batch.target_rows.numpy()[in_place]

    def at_targets(values: np.ndarray, elsewhere: float) -> list[float]:
        spread = np.full(len(rows), elsewhere, values.dtype)
        spread[positions[target_rows]] = values
        return spread.tolist()

    written: Written = {
        "input_ids": batch.input_ids.numpy()[rows].tolist(),
        "token_type_ids": batch.token_types.numpy()[rows].tolist(),
        "labels": at_targets(labels[in_place], NO_LABEL),
        "from_decoder": at_targets(batch.from_decoder.numpy()[in_place], 0),
        "visible": [(order < limit).tolist() for limit in limits[:, keys[-1]]],
    }
    if limits[0, keys[0]] < limits[0, keys[-1]]:
        written["order"], written["sees"] = order.tolist(), limits[0, rows].tolist()
        written["prediction_sees"] = at_targets(limits[0, target_rows], 0)
    if batch.target_ids is not None:
        written["decoder_input_ids"] = batch.target_ids.numpy()[targets].tolist()
        written["decoder_labels"] = labels[targets].tolist()
    if batch.pair_labels is not None:
        written["pair_label"] = int(batch.pair_labels.numpy()[targets].max(initial=NO_LABEL))
    if batch.target_terms is not None:
        written["objective"] = batch.terms.names[batch.target_terms[targets[0]]] if len(targets) else None
    return written
