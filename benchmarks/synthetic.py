"""Data for benchmarks whose results don't depend on the text."""

from pathlib import Path

import numpy as np
import tokenizers

from megabpdec.data.tokenizer import ROLES, Tokenizer
from megabpdec.text.writer import write_dataset

VOCABULARY = 30522  # BERT's
ORDINARY = VOCABULARY - len(ROLES)  # special ids come last, so that a file of zeros is ordinary text


def make_tokenizer(folder: Path) -> Tokenizer:
    vocabulary = {word: index for index, word in enumerate([*map(str, range(ORDINARY)), *ROLES])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "unk_token"))
    tokenizer = Tokenizer(str(folder / "tokenizer"), backend, dict(zip(ROLES, ROLES, strict=True)))
    tokenizer.save(folder / "tokenizer")
    return tokenizer


def make_data(folder: Path) -> None:
    """`folder/data`: long documents of random tokens."""
    documents = np.random.default_rng(0).integers(0, ORDINARY, (20, 1, 64260)).tolist()
    write_dataset(folder / "data", documents, make_tokenizer(folder))
