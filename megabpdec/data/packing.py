"""Sequence packing: cutting a dataset's documents into samples of up to `data.seq_len` tokens.

A sample is one training example. It may pack several sequences, which never attend to each other. The work is done in
C++ (csrc/data), which builds a sample index like Megatron's and then reads samples through it.
"""

import math
from typing import NamedTuple

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import DataConfig
from megabpdec.data.indexed_dataset import IndexedDataset, cached
from megabpdec.data.tokenizer import NO_ID, Tokenizer
from megabpdec.errors import UserError

INDEX_VERSION = 3
SPLIT_SEED = 0  # the same for all runs, so that they validate on the same documents
TOKENS_PER_PAIR = 32  # a sample holds at most one sentence pair for this many tokens of `data.seq_len`
CACHE_FROM_BYTES = 1 << 24  # of the .bin file; a smaller dataset is indexed faster than a cache is written


class Samples(NamedTuple):
    """Packed samples, before an objective masks them. Each has `seq_len` slots for tokens."""

    ids: np.ndarray  # int32 [samples, seq_len]
    positions: np.ndarray  # int32 [samples, seq_len]; 0 starts a sequence, and -1 marks padding
    pair_labels: np.ndarray  # int32 [samples, max_pairs]: the NSP or SOP label of each sentence pair
    numbers: np.ndarray  # int64 [samples]: each sample's number in the run, which seeds dropout and unmasking
    mask_seeds: np.ndarray  # int64 [samples]: seeds targets and pairs. Equals `numbers` unless masking is static

    def take(self, chosen: np.ndarray | slice) -> "Samples":
        return Samples(*(field[chosen] for field in self))


class PackingSpec(NamedTuple):
    """What an objective requires of the samples."""

    reserved: int = 0  # slots that each sample leaves empty, for tokens that the objective adds
    reserved_per_document: int = 0  # further empty slots for each document after a sample's first
    pair: str = "none"  # `objective.pair`
    static_copies: int = 0  # `objective.static_copies`


DEFAULT_PACKING = PackingSpec()


def max_pairs(config: DataConfig) -> int:
    """The most sentence pairs in one sample."""
    return math.ceil(config.seq_len / TOKENS_PER_PAIR) if config.has_pairs else 0


class Packer:
    """The settings by which documents become samples, with their C++ form."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, spec: PackingSpec, seed: int) -> None:
        self.config, self.tokenizer, self.spec, self.seed = config, tokenizer, spec, seed
        self.sample_format = _native.SampleFormat(
            cls=tokenizer.cls_id,
            sep=tokenizer.id_of("sep_token"),
            pad=tokenizer.id_of("pad_token"),
            vocab_size=tokenizer.vocab_size,
            length=config.seq_len,
            usable=config.seq_len - spec.reserved,
            reserved_per_document=spec.reserved_per_document,
            separate_documents=config.format == "doc-sentences",
        )
        self.pair_format = None
        if config.has_pairs:
            if tokenizer.cls_id == NO_ID:
                raise UserError(
                    f"data.format={config.format} needs a [CLS] token, and the tokenizer {tokenizer.name} has none. "
                    "Set data.format=full-sentences objective.pair=none."
                )
            is_single = config.format == "sentence-pair"
            self.pair_format = _native.PairFormat(is_single, spec.pair, config.short_share, max_pairs(config), seed)

    @property
    def name(self) -> str:
        """The same for two packers that cut a dataset into the same samples. Checkpoints store it."""
        config, spec = self.config, self.spec
        short_share = f" {config.short_share}" if config.format == "segment-pair" else ""
        return f"{config.format}{short_share} {config.seq_len}-{spec.reserved}-{spec.reserved_per_document}"


class PackedDataset:
    """The training or validation split of one dataset, with its sample index.

    `documents` is a range of the stored order or, with `data.split_by=spread`, of an order that mixes it evenly.
    """

    def __init__(self, dataset: IndexedDataset, documents: range, packer: Packer) -> None:
        self.dataset, self.documents = dataset, documents
        self.is_spread = packer.config.split_by == "spread" and len(documents) < dataset.documents
        arrays = dataset.tokens, dataset.lengths, dataset.pointers, dataset.boundaries
        self.native = _native.Dataset(*arrays, documents.start, documents.stop, SPLIT_SEED if self.is_spread else None)
        if dataset.tokens.nbytes < CACHE_FROM_BYTES:
            self.sample_index = self._build_index(packer)
        else:
            config, spec = packer.config, packer.spec
            settings = config.seq_len, config.format, config.short_share, spec.reserved, spec.reserved_per_document
            framing = ("no [CLS]",) if packer.tokenizer.cls_id == NO_ID else ()
            key = INDEX_VERSION, dataset.fingerprint, documents, self.is_spread, settings, *framing
            self.sample_index = cached(config.cache, "rows", key, lambda: self._build_index(packer))

    def __len__(self) -> int:
        return len(self.sample_index) - 1

    @property
    def part(self) -> str:
        """Which of the dataset's documents these are."""
        return f"{' spread' if self.is_spread else ''}[{self.documents.start}:{self.documents.stop}]"

    def _build_index(self, packer: Packer) -> np.ndarray:
        try:
            return self.native.index(packer.sample_format, packer.pair_format)
        except ValueError as error:
            raise self.damaged(str(error)) from None

    def damaged(self, cause: str) -> UserError:
        return UserError(f"Can't use the dataset {self.dataset.prefix}: {cause}. Preprocess it again.")
