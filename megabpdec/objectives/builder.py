"""Building batches: `Objective` turns samples into a `Batch`, as a collate function or data collator does elsewhere."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch

from megabpdec import _native
from megabpdec.config.fields import in_steps
from megabpdec.config.schema import SETTINGS_OF_KIND, MixtureComponent, ObjectiveConfig
from megabpdec.data.blend import VALIDATION_SEED, WEIGHT_RESOLUTION
from megabpdec.data.packing import Samples
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import DISCRIMINATOR, Batch, Capacity, LossTerms
from megabpdec.objectives.custom import Example, add_example
from megabpdec.objectives.groups import add_groups, with_targets_of
from megabpdec.objectives.registry import ObjectiveSpec, lm_heads
from megabpdec.objectives.words import word_ends

log = logging.getLogger(__name__)

VALIDATION_BATCH_SIZE = 64  # in validation, a mixture's shares hold within each run of this many samples


class Objective:
    """A run's objective, or mixture of objectives.

    Every random draw is a hash of the seed and the sample's number. So a sample is masked in the same way whatever
    else is in its micro-batch, and on whichever rank.
    """

    def __init__(
        self,
        spec: ObjectiveSpec,
        tokenizer: Tokenizer,
        seed: int,
        global_batch_size: int,
        total_steps: int,
        hands_over_at: Callable[[int], bool] = lambda step: False,
        first_step: int = 1,
    ) -> None:
        """A masking rate that changes does so in the `total_steps` steps from `first_step` on."""
        self._first_step = first_step
        self._seed, self._global_batch_size = seed, global_batch_size
        self._total_steps, self._hands_over_at = total_steps, hands_over_at
        self._settings = [component.settings for component in spec.components]
        needs_words = any(s.unit != "token" and "unit" in SETTINGS_OF_KIND.get(s.kind, ()) for s in self._settings)
        self._builder = BatchBuilder(spec, tokenizer, seed, needs_words)
        self._add_samples = [component.build(tokenizer, seed) for component in spec.components]
        self._mode_ids = [component.mode_token_id(tokenizer) for component in spec.components]
        total_share = sum(settings.share for settings in self._settings)
        self._weights = [max(1, round(settings.share / total_share * WEIGHT_RESOLUTION)) for settings in self._settings]
        self.terms, self._groups, self._hides_keys = self._builder.terms, spec.groups, spec.objective.hides_keys

    @classmethod
    def for_validation(cls, spec: ObjectiveSpec, tokenizer: Tokenizer) -> Self:
        """Gives the same masks whatever the run's seed and batch size, so that runs can be compared."""
        return cls(replace(spec, has_teacher=False), tokenizer, VALIDATION_SEED, VALIDATION_BATCH_SIZE, total_steps=1)

    def __call__(
        self, samples: Samples, capacity: Capacity, step: int | None = None, as_exported: bool = False
    ) -> Batch:
        """Build one micro-batch.

        `step` counts from 1. Without it, a masking rate that changes over training has its final value.
        `as_exported` builds the batch as a hand-over step does: no key is hidden, and the head reads the encoder.
        Also, the exported head then predicts every target.
        """
        hands_over = as_exported or (step is not None and self._hands_over_at(step))
        context = self._builder.handover_context if hands_over else self._builder.context
        parts = dict(enumerate(self._split_by_objective(samples)))
        batch = self._build(parts, context, capacity, step)
        batch.hands_over, batch.step = hands_over, step or 0
        if len(set(self._groups)) > 1 and not as_exported:
            add_groups(batch, self._groups, capacity)
        if self.terms.distilled and not as_exported:
            distilled = {term: part for term, part in parts.items() if self._groups[term].is_distilled}
            batch.for_teacher = self._unsorted(batch, distilled, capacity, step)
        if self.terms.discriminator_weight and self._hides_keys and not hands_over:
            batch.for_discriminator = self._unsorted(batch, parts, capacity, step)
        return batch

    def _unsorted(self, batch: Batch, parts: dict[int, Samples], capacity: Capacity, step: int | None) -> Batch:
        """These samples of `batch` again, in written order and with no hidden keys."""
        unsorted = self._build(parts, self._builder.handover_context, capacity, step)
        unsorted.step = batch.step
        return with_targets_of(batch, unsorted)

    def _build(
        self, parts: dict[int, Samples], context: _native.Context, capacity: Capacity, step: int | None
    ) -> Batch:
        """`parts` has the samples of each objective, by its index."""
        samples = sum(len(part.ids) for part in parts.values())
        buffer, sample_counts = self._builder.start(max(capacity.samples, samples)), {}
        for term, part in parts.items():
            mode_id = self._mode_ids[term]
            if mode_id is not None:
                part = part._replace(ids=np.where(part.positions == 0, np.int32(mode_id), part.ids))
            buffer.term = term
            self._add_samples[term](buffer, context, part, self._rate(self._settings[term], step))
            sample_counts[f"samples/{self.terms.objectives[term]}"] = len(part.ids)
        batch = self._builder.finish(buffer, capacity)
        batch.counts.update(sample_counts)
        return batch

    def _split_by_objective(self, samples: Samples) -> list[Samples]:
        """Each global batch is divided among a mixture's objectives by their shares."""
        if len(self._settings) == 1:
            return [samples]
        terms = _native.assign_objectives(samples.numbers, self._weights, self._global_batch_size, self._seed)
        return [samples.take(terms == term) for term in range(len(self._settings))]

    def _rate(self, settings: MixtureComponent, step: int | None) -> float:
        """The masking rate, which moves linearly from `initial_rate` to `rate`."""
        if step is None or settings.initial_rate is None:
            return settings.rate
        last_step = in_steps(settings.rate_steps or self._total_steps, self._total_steps)
        step += 1 - self._first_step
        if step >= last_step:
            return settings.rate
        return settings.initial_rate + (settings.rate - settings.initial_rate) * (step - 1) / (last_step - 1)


class BatchBuilder:
    """Starts a C++ buffer for objectives to append to, and finishes it as a padded `Batch`."""

    def __init__(self, spec: ObjectiveSpec, tokenizer: Tokenizer, seed: int, needs_words: bool = False) -> None:
        objective, decoder, sizes = spec.objective, spec.decoder, spec.max_sizes
        pair = None if objective.pair == "none" else objective.pair
        distilled = [name for name, group in zip(objective.components, spec.groups, strict=True) if group.is_distilled]
        discriminator_weight = objective.discriminator_weight if objective.detects else 0
        self.terms = LossTerms(tuple(objective.components), pair, tuple(distilled), discriminator_weight)
        self._term_count_names = tuple(f"targets/{name}" for name in filter(None, (*objective.components, pair)))
        self._seq_len, self._is_seq2seq, self._levels = spec.data.seq_len, spec.is_seq2seq, 1 + len(decoder.shares)
        self._has_windows = spec.has_windows
        self._sizes_of = cache(lambda samples: _native.Sizes(*(samples * size for size in sizes)))
        has_query_stream = any(component.has_query_stream for component in spec.components)
        self._max_seqlen = sizes.inputs if has_query_stream else spec.data.seq_len
        self._has = _native.OptionalFields(has_query_stream, spec.is_seq2seq, bool(pair), len(spec.components) > 1)

        heads, tails = word_ends(tokenizer) if needs_words else ([], [])
        mask, pad, sep = map(tokenizer.id_of, ("mask_token", "pad_token", "sep_token"))
        is_special = [token in tokenizer.special_ids for token in range(tokenizer.vocab_size)]
        vocabulary, self._pad_id = _native.Vocabulary(mask, pad, tokenizer.cls_id, sep, is_special, heads, tails), pad
        mix = decoder.mix if decoder.layers else 0
        self.context = _native.Context(vocabulary, seed, objective.hide, decoder.shares, mix, decoder.mix_by)
        self.handover_context = _native.Context(vocabulary, seed, "none", decoder.shares, mix=0, mix_by="token")

    def start(self, samples: int) -> _native.BatchBuffer:
        expected = self._sizes_of(samples + 1)  # the extra one is for padding
        return _native.BatchBuffer(self._levels, self._has, expected)

    def finish(self, buffer: _native.BatchBuffer, capacity: Capacity) -> Batch:
        counts = buffer.counts(self._term_count_names)  # before padding is added
        if self.terms.discriminator_weight:
            counts[f"targets/{DISCRIMINATOR}"] = counts["inputs"]
        arrays = buffer.finish(self._sizes_of(capacity.samples), capacity.multiple, self._pad_id, self._seq_len)
        tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Batch(self.terms, counts, self._max_seqlen, **tensors)

    def from_example(self, example: Example) -> Batch:
        """A batch of one sequence."""
        buffer = self.start(0)
        add_example(buffer, self.context, example, 0, 0, self._is_seq2seq, self._has_windows)
        return self.finish(buffer, Capacity())


def warn_about_unused_settings(objective: ObjectiveConfig) -> None:
    """A mixture's objectives inherit settings, so a setting is unused only if none of them reads it."""
    unused_by_each = [set(component.unused_settings()) for component in objective.components.values()]
    for name in sorted(set.intersection(*unused_by_each)):
        log.warning("objective.%s has no effect on this kind of objective.", name)
    if objective.export_head and not lm_heads(objective):
        log.warning("objective.export_head has no effect, since no objective names a head.")
    for name in objective.overridden_settings():
        log.warning("objective.%s has no effect, since each component of objective.mixture has its own.", name)
