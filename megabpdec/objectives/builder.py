"""Starting and finishing a batch, whatever is put into it.

A run's objective: a mixture, often of one, whose members share out the rows.
"""

import logging
from functools import cache
from typing import Any, Self

import numpy as np
import torch

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.config.schema import MixtureComponent, in_steps
from megabpdec.data.blend import VALIDATION_SEED, WEIGHT_RESOLUTION
from megabpdec.data.packing import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import Batch, Capacity, LossTerms
from megabpdec.objectives.registry import adder, mode_id, needs_words, row_sizes
from megabpdec.objectives.words import word_ends

log = logging.getLogger(__name__)


class BatchBuilder:
    def __init__(self, config: Config, tokenizer: Tokenizer, with_words: bool = False) -> None:
        objective, decoder, members = config.objective, config.decoder, config.objective.members
        pair = None if objective.pair == "none" else objective.pair
        self.terms = LossTerms(tuple(members), pair)
        self._count_names = ["tokens", "inputs", "masks", f"targets/{pair}", *(f"targets/{name}" for name in members)]
        sizes, self._length, self._levels = row_sizes(config), config.data.seq_len, 1 + len(decoder.shares)
        self._sizes_of = cache(lambda rows: _native.Sizes(*(rows * size for size in sizes)))
        self._pad = tokenizer.id_of("pad_token")
        has_query_stream = any(member.kind == "permutation" for member in members.values())
        self._max_length = sizes.inputs if has_query_stream else self._length
        self._extras = _native.Extras(has_query_stream, decoder.kind == "cross", bool(pair), len(members) > 1)
        visibility = _native.Visibility(
            hide=getattr(_native.Hide, objective.hide),
            unmask=decoder.shares,
            mix=decoder.mix if decoder.layers else 0,
            mix_by=getattr(_native.MixBy, decoder.mix_by),
        )
        as_exported = _native.Visibility(_native.Hide.none, decoder.shares, mix=0, mix_by=_native.MixBy.token)
        vocabulary = _vocabulary(tokenizer, with_words)
        self.context = _native.Context(vocabulary, visibility, config.run.seed)
        self.handover_context = _native.Context(vocabulary, as_exported, config.run.seed)

    def start(self, rows: int) -> _native.Draft:
        return _native.Draft(self._levels, self._extras, self._sizes_of(rows + 1))  # and room for some filler

    def finish(self, draft: _native.Draft, capacity: Capacity) -> Batch:
        draft.term = len(self.terms.objectives) - 1  # so that every term is counted
        arrays, numbers = draft.finish(self._sizes_of(capacity.rows), capacity.multiple, self._pad, self._length)
        counts = dict(zip(self._count_names, numbers, strict=True), targets=sum(numbers[4:]))
        counts.pop("targets/None", None)
        tensors: list[Any] = [None if array is None else torch.from_numpy(array) for array in arrays]
        return Batch(self.terms, counts, self._max_length, *tensors)


def _vocabulary(tokenizer: Tokenizer, with_words: bool) -> _native.Vocabulary:
    heads, tails = word_ends(tokenizer) if with_words else ([], [])
    mask, pad, cls, sep = map(tokenizer.id_of, ("mask_token", "pad_token", "cls_token", "sep_token"))
    is_special = [token in tokenizer.special_ids for token in range(tokenizer.vocab_size)]
    return _native.Vocabulary(mask, pad, cls, sep, is_special, heads, tails)


HELD_OUT_BLOCK = 64  # rows among which the shares hold, as they do among each step's in training


class Objective:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._members = config, list(config.objective.members.values())
        self._drafter = BatchBuilder(config, tokenizer, with_words=any(map(needs_words, self._members)))
        self.terms, self.hides_keys = self._drafter.terms, config.objective.hides_keys
        self._adders = [adder(member, config, tokenizer) for member in self._members]
        self._modes = [mode_id(member, tokenizer) for member in self._members]
        total = sum(member.share for member in self._members)
        self._weights = [max(1, round(member.share / total * WEIGHT_RESOLUTION)) for member in self._members]

    @classmethod
    def held_out(cls, config: Config, tokenizer: Tokenizer) -> Self:
        """Gives the same masks whatever the run's seed and batch, so that runs can be compared."""
        return cls(config.updated("run", seed=VALIDATION_SEED).updated("train", global_batch=HELD_OUT_BLOCK), tokenizer)

    def __call__(self, rows: Rows, capacity: Capacity, step: int | None = None, as_exported: bool = False) -> Batch:
        """A function of its arguments alone, which treats a row alike in any company.

        `step` is the training step, counted from 1. Without one, whatever changes over training has its final value.
        A capacity that holds the rows gives the same shapes at every step.
        `as_exported` hides no key and has the head read the encoder, as the steps of the hand-over do.
        """
        hands_over = as_exported or (step is not None and self._config.hands_over_at(step))
        context = self._drafter.handover_context if hands_over else self._drafter.context
        draft, dealt = self._drafter.start(max(capacity.rows, len(rows.ids))), {}
        for term, own_rows in enumerate(self._shared_out(rows)):
            if (mode := self._modes[term]) is not None:
                own_rows = own_rows._replace(ids=np.where(own_rows.positions == 0, np.int32(mode), own_rows.ids))
            draft.term, dealt[f"rows/{self.terms.objectives[term]}"] = term, len(own_rows.ids)
            self._adders[term](draft, context, own_rows, self._rate(self._members[term], step))
        batch = self._drafter.finish(draft, capacity)
        batch.counts.update(dealt)
        batch.hands_over = hands_over
        return batch

    def _shared_out(self, rows: Rows) -> list[Rows]:
        if len(self._members) == 1:
            return [rows]
        takers = _native.deal(rows.samples, self._weights, self._config.train.global_batch, self._config.run.seed)
        return [rows.take(takers == term) for term in range(len(self._members))]

    def _rate(self, member: MixtureComponent, step: int | None) -> float:
        if step is None or member.initial_rate is None:
            return member.rate
        steps = self._config.train.steps
        last_step = in_steps(member.rate_steps or steps, steps)
        if step >= last_step:
            return member.rate
        return member.initial_rate + (member.rate - member.initial_rate) * (step - 1) / (last_step - 1)


def warn_of_idle_keys(config: Config) -> None:
    """A mixture's members inherit keys, so one counts as idle only if no member reads it."""
    for key in sorted(set.intersection(*(set(member.idle_keys()) for member in config.objective.members.values()))):
        log.warning("objective.%s has no effect on this kind of objective.", key)
    for key in config.objective.overridden_keys():
        log.warning("objective.%s has no effect, since each member of objective.mixture has its own.", key)
