"""The training and validation data of a run, as endless numbered samples."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import Blend, DataConfig
from megabpdec.data.blend import parse_blend
from megabpdec.data.indexed import IndexedDataset, open_dataset
from megabpdec.data.rows import PLAIN, Cutter, Reading, RowReader, Rows, Source
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

WEIGHT_RESOLUTION = 1 << 32
VALIDATION_SEED = 1 << 63  # no run has it; runs with any seed are judged on the same rows and masks


@dataclass(frozen=True)
class Corpus:
    """Sample n is a function of n: sources take turns by weight, and each is shuffled anew every epoch."""

    sources: list[Source]
    weights: list[int]
    names: list[str]  # of each source's entry in the blend; the shards of a glob share one
    identity: list[str]  # what must stay the same for a run to go on; the files may move
    cutter: Cutter

    @property
    def size(self) -> int:
        return sum(map(len, self.sources))

    def matches(self, stored: list[str]) -> bool:
        """Whether a run recorded this corpus, by its `identity` or by the sampled fingerprints of version 1."""
        return stored == self.identity

    def entries(self) -> Iterator[tuple[str, float, Self]]:
        """Each entry of the blend: a short name, its share of the samples, and a corpus of it alone."""
        names = list(dict.fromkeys(self.names))
        are_distinct = len({Path(name).name for name in names}) == len(names)
        for name in names:
            chosen = [index for index, other in enumerate(self.names) if other == name]
            sources, weights = [self.sources[i] for i in chosen], [self.weights[i] for i in chosen]
            alone = replace(self, sources=sources, weights=weights, names=[name] * len(chosen))
            yield Path(name).name if are_distinct else name, sum(weights) / sum(self.weights), alone

    def rows(self, samples: np.ndarray) -> Rows:
        samples = np.ascontiguousarray(samples, np.int64)
        owners, rows, epochs = self._sampler.locate(samples)
        copies = self.cutter.reading.static_copies
        keys = (self._first_rows[owners] + rows) * copies + epochs % copies if copies else samples
        return Rows(*self._reader.read(owners, rows, keys), samples, keys)

    @cached_property
    def _sampler(self) -> _native.Sampler:
        return _native.Sampler(self.weights, list(map(len, self.sources)), self.cutter.seed)

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self.sources, self.cutter)

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.sources)])


def training_corpus(config: DataConfig, tokenizer: Tokenizer, seed: int, reading: Reading = PLAIN) -> Corpus:
    return _open(training_blend(config), "data.train", 0, Cutter(config, tokenizer, reading, seed))


def validation_corpus(config: DataConfig, tokenizer: Tokenizer, reading: Reading = PLAIN) -> Corpus | None:
    cutter = Cutter(config, tokenizer, reading._replace(static_copies=0), VALIDATION_SEED)
    if config.valid:
        return _open(config.valid, "data.valid", 0, cutter)
    if config.split and config.split[1] > 0:
        return _open(training_blend(config), "data.train", 1, cutter)
    return None


def require_held_out(corpus: Corpus, held_out: Corpus | None) -> None:
    """Refuse a data.valid that is part of data.train."""
    if held_out is None or not held_out.cutter.config.valid:
        return


def training_blend(config: DataConfig) -> Blend:
    if not config.train:
        raise UserError("There is no data to train on. Set data.train to a PREFIX from `megabpdec preprocess`.")
    return config.train


def recorded_tokenizer(config: DataConfig) -> str:
    dataset = open_dataset(parse_blend(training_blend(config), "data.train")[0].shards[0])
    if not dataset.metadata:
        raise UserError(f"The dataset {dataset.prefix} doesn't record its tokenizer. Set data.tokenizer.")
    return str(dataset.metadata["tokenizer"]["name"])


def _open(blend: Blend, key: str, part: int, cutter: Cutter) -> Corpus:
    entries = parse_blend(blend, key)
    total_weight = sum(entry.weight or 0 for entry in entries)
    sources, weights, names, identity = [], [], [], []
    for name, prefixes, weight in entries:
        shards = [_source(open_dataset(prefix), part, cutter) for prefix in prefixes]
        per_row = weight / total_weight * WEIGHT_RESOLUTION / sum(map(len, shards)) if weight else 1
        sources += shards
        weights += [max(1, round(per_row * len(shard))) for shard in shards]
        names += [name] * len(shards)
        share = f"{weight / total_weight:.9f}" if weight else "by size"
        identity += [f"{s.dataset.fingerprint}[{s.documents.start}:{s.documents.stop}] {share}" for s in shards]
    return Corpus(sources, weights, names, identity, cutter)


def _source(dataset: IndexedDataset, part: int, cutter: Cutter) -> Source:
    _check_tokenizer(dataset, cutter.tokenizer)
    split = cutter.config.split or [1]
    cuts = [0, *(round(share / sum(split) * dataset.documents) for share in accumulate(split))]
    source = Source(dataset, range(cuts[part], cuts[part + 1]), cutter)
    if len(source) == 0:
        raise UserError(
            f"data.split leaves none of the {dataset.documents:,} documents in {dataset.prefix} for "
            f"{('training', 'validation')[part]}. Give that part a larger share, or use data.valid."
        )
    if cutter.config.has_pairs:
        _check_pairs(source, cutter, ("training", "validation")[part])
    return source


def _check_pairs(source: Source, cutter: Cutter, purpose: str) -> None:
    dataset, documents = source.dataset, source.documents
    sentences = dataset.boundaries[documents.stop] - dataset.boundaries[documents.start]
    if sentences <= len(documents):
        raise UserError(
            f"data.format={cutter.config.format} needs sentences, and the documents of {dataset.prefix} aren't split "
            "into them. Preprocess the text again with --split-sentences."
        )
    if len(documents) < 2 and cutter.reading.pair != "none":
        raise UserError(
            f"objective.pair={cutter.reading.pair} draws sentences from other documents, and {dataset.prefix} has one "
            f"document for {purpose}. Preprocess the text as many documents, or give that part a larger data.split."
        )
    if sentences < 1.5 * len(documents):
        log.warning("Most documents of %s are one sentence, so few of its pairs are true ones.", dataset.prefix)


def _check_tokenizer(dataset: IndexedDataset, tokenizer: Tokenizer) -> None:
    made_with = dataset.metadata.get("tokenizer")
    if made_with and made_with["fingerprint"] != tokenizer.fingerprint:
        raise UserError(
            f"The dataset {dataset.prefix} was made with the tokenizer {made_with['name']} "
            f"(fingerprint {made_with['fingerprint']}), but this run uses {tokenizer.name} "
            f"({tokenizer.fingerprint}). Set data.tokenizer to the first, or preprocess the text again."
        )
    if (largest := int(dataset.sample_of_tokens().max())) >= tokenizer.vocab_size:
        raise UserError(
            f"The dataset {dataset.prefix} holds the id {largest:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size:,} tokens. Set data.tokenizer to the one that the dataset was made with."
        )
    if not made_with:
        log.warning("%s doesn't record its tokenizer, so only the range of its ids is checked.", dataset.prefix)
