"""Masked language modelling, with BPDec's hidden keys, unmasking and mix."""

import math

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import DecoderConfig, ObjectiveConfig
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.objectives.words import word_ends


class MaskedLM:
    def __init__(
        self, objective: ObjectiveConfig, decoder: DecoderConfig, tokenizer: Tokenizer, seed: int, steps: int
    ) -> None:
        self._config, self._steps = objective, steps
        self._masker = _native.Masker(
            vocabulary=_vocabulary(tokenizer, with_words=objective.unit != "token"),
            choice=_native.Choice(getattr(_native.Unit, objective.unit), _cumulative_run_lengths(objective)),
            mask_share=objective.mask_share,
            random_share=objective.random_share,
            visibility=_native.Visibility(
                hide=getattr(_native.Hide, objective.hide),
                unmask=decoder.shares,
                mix=decoder.mix if decoder.layers else 0,
                mix_by=getattr(_native.MixBy, decoder.mix_by),
            ),
            seed=seed,
        )

    def __call__(self, rows: Rows, capacity: Capacity, step: int | None = None) -> Batch:
        config, length = self._config, rows.ids.shape[1]
        copies = config.static_copies
        keys = rows.origins * copies + rows.epochs % copies if copies else rows.samples
        most_targets = math.floor(max(config.rate, config.initial_rate or 0) * length) + 1
        sizes = capacity.rows * length, capacity.rows * most_targets, capacity.multiple
        built = self._masker.mask(rows.ids, rows.positions, rows.samples, keys, self._rate(step), *sizes)
        return Batch.from_arrays(*built, length)

    def _rate(self, step: int | None) -> float:
        config = self._config
        if step is None or config.initial_rate is None:
            return config.rate
        span = config.rate_steps or self._steps
        last_step = round(span * self._steps) if span < 1 else span
        if step >= last_step:
            return config.rate
        return config.initial_rate + (config.rate - config.initial_rate) * (step - 1) / (last_step - 1)


def _vocabulary(tokenizer: Tokenizer, with_words: bool) -> _native.Vocabulary:
    heads, tails = word_ends(tokenizer) if with_words else ([], [])
    is_special = [token in tokenizer.special_ids for token in range(tokenizer.vocab_size)]
    return _native.Vocabulary(tokenizer.id_of("mask_token"), tokenizer.id_of("pad_token"), is_special, heads, tails)


def _cumulative_run_lengths(config: ObjectiveConfig) -> list[float]:
    """The chance that at most 1, 2, ... words are masked together."""
    if config.unit == "ngram":
        weights = [1 / words for words in range(1, config.ngram_words + 1)]
    elif config.unit == "span":
        weights = [(1 - config.span_p) ** extra_words for extra_words in range(config.span_words)]
    else:
        weights = [1]
    return list(np.cumsum(weights) / sum(weights))
