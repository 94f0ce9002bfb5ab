"""Starting and finishing a batch, whatever is put into it."""

from functools import cache
from typing import Any

import torch

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import Batch, Capacity, Terms
from megabpdec.objectives.sizes import row_sizes
from megabpdec.objectives.words import word_ends


class Drafter:
    def __init__(self, config: Config, tokenizer: Tokenizer, with_words: bool = False) -> None:
        objective, decoder, members = config.objective, config.decoder, config.objective.members
        pair = None if objective.pair == "none" else objective.pair
        self.terms = Terms(tuple(members), pair)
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
