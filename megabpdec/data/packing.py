"""A part of a dataset's documents, cut into rows."""

import math
from typing import NamedTuple

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import DataConfig
from megabpdec.data.indexed_dataset import IndexedDataset, cached
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError

INDEX_VERSION = 3
SPLIT_SEED = 0  # one for all runs, so that they hold out the same documents
TOKENS_PER_PAIR = 32  # a row holds at most one pair for so many of its slots
CACHE_FROM_BYTES = 1 << 24  # of the .bin; a smaller dataset is indexed faster than a cache is written


class Rows(NamedTuple):
    """Rows in written order, as objectives take them."""

    ids: np.ndarray  # int32 [rows, seq_len]
    positions: np.ndarray  # likewise; 0 opens a sequence, and -1 marks an unused slot
    pair_labels: np.ndarray  # int32 [rows, the most pairs in one], which is 0 unless the sequences are pairs
    samples: np.ndarray  # int64 [rows]: each row's number in the run, which seeds its draws
    keys: np.ndarray  # likewise, but for the draws that static copies repeat

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(*(field[chosen] for field in self))


class PackingSpec(NamedTuple):
    """What an objective asks of the rows."""

    free: int = 0  # slots that each row leaves empty, for the objective to grow into
    spare: int = 0  # and so many more for each document after its first
    pair: str = "none"
    static_copies: int = 0


PLAIN = PackingSpec()


def most_pairs(config: DataConfig) -> int:
    """In a row. Each adds to the targets that a batch of fixed size has room for."""
    return math.ceil(config.seq_len / TOKENS_PER_PAIR) if config.has_pairs else 0


class Packer:
    """How text becomes rows."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, reading: PackingSpec = PLAIN, seed: int = 0) -> None:
        self.config, self.tokenizer, self.reading, self.seed = config, tokenizer, reading, seed
        self.framing = _native.Framing(
            cls=tokenizer.id_of("cls_token"),
            sep=tokenizer.id_of("sep_token"),
            pad=tokenizer.id_of("pad_token"),
            vocab_size=tokenizer.vocab_size,
            length=config.seq_len,
            usable=config.seq_len - reading.free,
            spare=reading.spare,
            separate_documents=config.format == "doc-sentences",
        )
        task, singly = getattr(_native.PairTask, reading.pair), config.format == "sentence-pair"
        pairing = _native.Pairing(singly, task, config.short_share, most_pairs(config), seed)
        self.pairing = pairing if config.has_pairs else None

    @property
    def borders(self) -> tuple[object, ...]:
        """All that decides where rows begin."""
        return self.config.seq_len, self.config.format, self.config.short_share, self.reading.free, self.reading.spare


class Source:
    """`documents` are places in the stored order or, if data.split_by is spread, in an order that mixes it evenly."""

    def __init__(self, dataset: IndexedDataset, documents: range, packer: Packer) -> None:
        self.dataset, self.documents, self.packer = dataset, documents, packer
        self.is_spread = packer.config.split_by == "spread" and len(documents) < dataset.documents
        arrays = dataset.tokens, dataset.lengths, dataset.pointers, dataset.boundaries
        self.native = _native.Dataset(*arrays, documents.start, documents.stop, SPLIT_SEED if self.is_spread else None)
        if dataset.tokens.nbytes < CACHE_FROM_BYTES:
            self.starts = self._build_index()
        else:
            key = INDEX_VERSION, dataset.fingerprint, documents, self.is_spread, packer.borders
            self.starts = cached(packer.config.cache, "rows", key, self._build_index)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def _build_index(self) -> np.ndarray:
        try:
            return self.native.index(self.packer.framing, self.packer.pairing)
        except ValueError as error:
            raise _unusable(self.dataset, str(error)) from None


class RowReader:
    """Reads rows of any number of sources in one call."""

    def __init__(self, sources: list[Source], packer: Packer) -> None:
        self._sources = sources
        datasets, indices = [source.native for source in sources], [source.starts for source in sources]
        self._native = _native.Sources(datasets, indices, packer.framing, packer.pairing)

    def read(self, owners: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, positions and pair labels. `owners` says which source each row is from."""
        try:
            return self._native.read(owners, rows, keys)
        except ValueError as error:
            cause, owner = error.args
            raise _unusable(self._sources[owner].dataset, cause) from None


def _unusable(dataset: IndexedDataset, cause: str) -> UserError:
    return UserError(f"Can't use the dataset {dataset.prefix}: {cause}. Preprocess it again.")
