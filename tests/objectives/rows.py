"""Made-up rows over a made-up WordPiece vocabulary, in which odd ids go on with a word."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import tokenizers
from hypothesis import strategies as st

from megabpdec.config import Config
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.factory import build_objective
from megabpdec.text.backends import BERT_ROLES

VOCABULARY, MASK = 200, 4
UNITS = ["token", "word", "ngram", "span"]

row_lengths = st.lists(st.lists(st.integers(1, 8), min_size=1, max_size=4), min_size=1, max_size=4)


@cache
def vocabulary(pad=0):
    special = {pad: "[PAD]", 2: "[CLS]", 3: "[SEP]", MASK: "[MASK]", 5: "[UNK]", 150: "[EXTRA]"}
    pieces = {special.get(token, "##" * (token % 2) + str(token)): token for token in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token="[UNK]"))
    backend.add_special_tokens(list(special.values()))
    return Tokenizer("made up", backend, BERT_ROLES)


def as_rows(ids, positions=None, first_sample=0):
    ids = np.array(ids, np.int32)
    positions = np.indices(ids.shape, np.int32)[1] if positions is None else positions
    samples = first_sample + np.arange(len(ids))
    return Rows(ids, positions, samples, origins=samples, epochs=0 * samples)


def rows_of(lengths, width, first_sample=0):
    """`lengths` has each row's sequences. Ids are random, special ones included."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (len(lengths), width), dtype=np.int32)
    ids[ids == MASK] = 5
    positions = np.full_like(ids, -1)
    for row, sequences in enumerate(lengths):
        written = [position for length in sequences for position in range(length)]
        positions[row, : len(written)] = written
    return as_rows(ids, positions, first_sample)


def objective(seed=0, pad=0, decoder=None, tokenizer=None, held_out=False, **settings):
    config = Config(objective=settings, decoder=decoder or {}, run={"seed": seed}, train={"steps": 101})
    return build_objective(config, tokenizer or vocabulary(pad), held_out)


def flattened(batch):
    sequences = batch.written_order()
    fields = ("input_ids", "labels", "from_decoder", "visible")
    return SimpleNamespace(**{name: np.concatenate([s[name] for s in sequences], axis=-1) for name in fields})
