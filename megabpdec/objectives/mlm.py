"""Masked language modelling, with BPDec's hidden keys, unmasking and mix."""

import math

from megabpdec import _native
from megabpdec.config.schema import DecoderConfig, ObjectiveConfig
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import Batch, Capacity


class MaskedLM:
    def __init__(self, objective: ObjectiveConfig, decoder: DecoderConfig, tokenizer: Tokenizer, seed: int) -> None:
        self._rate = objective.rate
        masking = _native.Masking(
            rate=objective.rate,
            mask_share=objective.mask_share,
            random_share=objective.random_share,
            hide=objective.hide,
            unmask=decoder.shares,
            mix=decoder.mix if decoder.layers else 0,
            mix_by=decoder.mix_by,
            mask_id=tokenizer.id_of("mask_token"),
            pad_id=tokenizer.id_of("pad_token"),
            is_special=[token in tokenizer.special_ids for token in range(tokenizer.vocab_size)],
            seed=seed,
        )
        self._masker = _native.Masker(masking)

    def __call__(self, rows: Rows, capacity: Capacity, step: int | None = None) -> Batch:
        length = rows.ids.shape[1]
        most_targets = math.floor(self._rate * length) + 1
        arrays = self._masker.mask(
            *rows, tokens=capacity.rows * length, targets=capacity.rows * most_targets, multiple=capacity.multiple
        )
        return Batch.from_arrays(arrays, length)
