"""A range of a dataset's documents, cut into rows."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import DataConfig
from megabpdec.data.indexed import IndexedDataset, dataset_file
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.files import atomic

log = logging.getLogger(__name__)

INDEX_VERSION = 2
CACHE_FROM_BYTES = 1 << 24  # of the .bin; a smaller dataset is indexed faster than a cache is written


class Rows(NamedTuple):
    """Rows in written order, as objectives take them."""

    ids: np.ndarray  # int32 [rows, seq_len]
    positions: np.ndarray  # likewise; 0 opens a sequence, and -1 marks an unused slot
    samples: np.ndarray  # int64 [rows]: each row's number in the run, which seeds its draws
    origins: np.ndarray  # likewise: its number in the corpus, which is the same in every epoch
    epochs: np.ndarray  # likewise: how many times it has been a sample before


class Source:
    def __init__(self, dataset: IndexedDataset, documents: range, tokenizer: Tokenizer, config: DataConfig) -> None:
        self.dataset, self.documents = dataset, documents
        framing = _native.Framing(
            cls=tokenizer.id_of("cls_token"),
            sep=tokenizer.id_of("sep_token"),
            pad=tokenizer.id_of("pad_token"),
            vocab_size=tokenizer.vocab_size,
            length=config.seq_len,
            separate_documents=config.format == "doc-sentences",
        )
        self.native = _native.Dataset(dataset.tokens, dataset.lengths, dataset.pointers, dataset.boundaries, framing)
        is_large = dataset.tokens.nbytes >= CACHE_FROM_BYTES
        self.starts = self._cached_index(self._cache_file(config)) if is_large else self._build_index()

    def __len__(self) -> int:
        return len(self.starts) - 1

    def _build_index(self) -> np.ndarray:
        try:
            return self.native.index(self.documents.start, self.documents.stop)
        except ValueError as error:
            raise _unusable(self.dataset, str(error)) from None

    def _cached_index(self, path: Path) -> np.ndarray:
        """Writers need no lock: they all build the same bytes, and publish them in one step."""
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path, mmap_mode="r"))
        starts = self._build_index()
        try:
            with atomic(path) as draft, draft.open("wb") as file:
                np.save(file, starts)
        except OSError as error:
            log.warning("Keeping the row index in memory: %s. Set data.cache to a writable folder.", error)
            return starts
        return np.asarray(np.load(path, mmap_mode="r"))

    def _cache_file(self, config: DataConfig) -> Path:
        # The fingerprint only samples the content; these times notice any rewrite.
        status = dataset_file(self.dataset.prefix, ".idx").stat()
        content = (self.dataset.fingerprint, status.st_mtime_ns, status.st_ctime_ns)
        key = repr((INDEX_VERSION, content, self.documents, config.seq_len, config.format))
        folder = Path(config.cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "megabpdec")
        return folder.expanduser() / f"rows-{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"


class RowReader:
    """Reads rows of any number of sources in one call."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._native = _native.Sources([source.native for source in sources], [source.starts for source in sources])

    def read(self, owners: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ids and positions. `owners` says which source each row is from."""
        try:
            return self._native.read(owners, rows)
        except ValueError as error:
            cause, owner = error.args
            raise _unusable(self._sources[owner].dataset, cause) from None


def _unusable(dataset: IndexedDataset, cause: str) -> UserError:
    return UserError(f"Can't use the dataset {dataset.prefix}: {cause}. Preprocess it again.")
