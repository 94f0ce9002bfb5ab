"""Text for benchmarks whose results hardly depend on it."""

from pathlib import Path

import numpy as np
import tokenizers

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES
from megabpdec.preprocess.writer import write_dataset

VOCABULARY = 30522  # BERT's, in which about one piece in five continues a word
SENTINELS = 100
TOKENS = 1 << 19
SENTENCE = 25  # tokens


def make_tokenizer(folder: Path) -> Tokenizer:
    """Special ids come last, so that a file of zeros is ordinary text."""
    added = [*(f"<extra_id_{index}>" for index in range(SENTINELS)), *BERT_ROLES.values()]
    pieces = [f"{'##' * (index % 5 == 4)}{index}" for index in range(VOCABULARY - len(added))]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *added])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=BERT_ROLES["unk_token"]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens(added)
    tokenizer = Tokenizer(str(folder), backend, BERT_ROLES)
    tokenizer.save(folder)
    return tokenizer


def make_data(prefix: Path, tokenizer: Tokenizer, seq_len: int, ragged: bool = False) -> None:
    """Documents that each fill a row exactly, or `ragged` ones. Ids follow Zipf's law, so that a loss falls."""
    generator, room = np.random.default_rng(0), seq_len - 2
    count = max(2, TOKENS // seq_len)
    lengths = generator.integers(1, room, count, endpoint=True) if ragged else np.full(count, room)
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))
    weights = 1 / np.arange(1, len(ordinary) + 1)
    ids = generator.choice(ordinary, lengths.sum(), p=weights / weights.sum())
    documents = (document.tolist() for document in np.split(ids, lengths.cumsum()[:-1]))
    sentences = ([whole[first : first + SENTENCE] for first in range(0, len(whole), SENTENCE)] for whole in documents)
    write_dataset(prefix, sentences, tokenizer)
