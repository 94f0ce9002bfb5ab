"""Made-up samples over a made-up WordPiece vocabulary, in which odd ids go on with a word."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import tokenizers
from hypothesis import strategies as st

from megabpdec.config.schema import DataConfig, DecoderConfig, ObjectiveConfig
from megabpdec.data.packing import Samples
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES
from megabpdec.objectives.builder import Objective
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.objectives.registry import ObjectiveSpec

VOCABULARY, CLS, SEP, MASK = 200, 2, 3, 4
SENTINELS = list(range(299, 199, -1))
UNITS = ["token", "word", "ngram", "span"]

sample_lengths = st.lists(st.lists(st.integers(1, 8), min_size=1, max_size=4), min_size=1, max_size=4)


@cache
def vocabulary(pad=0, sentinels=False):
    special = {pad: "[PAD]", 2: "[CLS]", 3: "[SEP]", MASK: "[MASK]", 5: "[UNK]", 150: "[EXTRA]"}
    pieces = {special.get(token, "##" * (token % 2) + str(token)): token for token in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token="[UNK]"))
    backend.add_special_tokens(list(special.values()))
    backend.add_special_tokens([f"<extra_id_{index}>" for index in reversed(range(100 * sentinels))])
    return Tokenizer("made up", backend, BERT_ROLES)


def as_samples(ids, positions=None, first_sample=0):
    ids = np.array(ids, np.int32)
    positions = np.indices(ids.shape, np.int32)[1] if positions is None else positions
    numbers = first_sample + np.arange(len(ids))
    return Samples(ids, positions, np.zeros((len(ids), 0), np.int32), numbers, mask_seeds=numbers)


def samples_of(lengths, width, first_sample=0):
    """`lengths` has each sample's sequences. Ids are random, special ones included."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (len(lengths), width), dtype=np.int32)
    ids[ids == MASK] = 5
    positions = np.full_like(ids, -1)
    for sample, sequences in enumerate(lengths):
        written = [position for length in sequences for position in range(length)]
        positions[sample, : len(written)] = written
    return as_samples(ids, positions, first_sample)


def objective(seed=0, pad=0, decoder=None, tokenizer=None, **settings):
    """An objective that takes samples of any length."""

    @cache
    def for_samples_of(length):
        data = DataConfig(seq_len=max(3, length))
        spec = ObjectiveSpec(ObjectiveConfig(**settings), data, DecoderConfig(**decoder or {}))
        return Objective(spec, tokenizer or vocabulary(pad), seed, global_batch_size=256, total_steps=101)

    return lambda samples, *rest: for_samples_of(samples.ids.shape[1])(samples, *rest)


def flattened(batch):
    sequences = unpack_sequences(batch)
    fields = ("input_ids", "labels", "from_decoder", "visible")
    return SimpleNamespace(**{name: np.concatenate([s[name] for s in sequences], axis=-1) for name in fields})
