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
from megabpdec.data.overlap import find_inside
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
    sampled_identity: list[str]  # as version 1 recorded it, which knew no data.split_by
    cutter: Cutter

    @property
    def size(self) -> int:
        return sum(map(len, self.sources))

    def matches(self, stored: list[str]) -> bool:
        """Whether a run recorded this corpus, by its `identity` or by the sampled fingerprints of version 1."""
        is_spread = any(source.is_spread for source in self.sources)
        return stored == self.identity or (stored == self.sampled_identity and not is_spread)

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
    """Refuse held-out text that would be trained on. It is judged by content, whatever the files are called."""
    if held_out is None:
        return
    config, train, valid = held_out.cutter.config, _datasets(corpus), _datasets(held_out)
    if not config.valid:
        if len(train) > 1 and (found := find_inside(train, train, config.cache)):
            raise UserError(
                f"data.train has the text of {found[0].prefix} again in {found[1].prefix}, so what data.split holds "
                "out of one would be trained on in the other. Leave one of them out of data.train."
            )
    elif found := find_inside(valid, train, config.cache) or find_inside(valid, train, config.cache, any_order=True):
        raise _not_held_out(*found)
    elif found := find_inside(train, valid, config.cache):
        raise _not_held_out(found[1], found[0])


def _datasets(corpus: Corpus) -> list[IndexedDataset]:
    """Copies count once: data.split holds out the same documents of each."""
    return list({source.dataset.fingerprint: source.dataset for source in corpus.sources}.values())


def _not_held_out(valid: IndexedDataset, train: IndexedDataset) -> UserError:
    where = "is also" if valid.prefix == train.prefix else f"has the text of {train.prefix}, which is"
    return UserError(
        f"data.valid is not held out: {valid.prefix} {where} in data.train. "
        "Take that text out of data.train, or use data.split instead of data.valid."
    )


def training_blend(config: DataConfig) -> Blend:
    if not config.train:
        raise UserError("There is no data to train on. Set data.train to a PREFIX from `megabpdec preprocess`.")
    return config.train


def recorded_tokenizer(config: DataConfig) -> str:
    dataset = open_dataset(parse_blend(training_blend(config), "data.train")[0].shards[0], config.cache)
    if "tokenizer" not in dataset.metadata:
        raise UserError(f"The dataset {dataset.prefix} doesn't record its tokenizer. Set data.tokenizer.")
    return str(dataset.metadata["tokenizer"]["name"])


def _open(blend: Blend, key: str, part: int, cutter: Cutter) -> Corpus:
    entries = parse_blend(blend, key)
    total_weight = sum(entry.weight or 0 for entry in entries)
    sources, weights, names, identity, sampled_identity = [], [], [], [], []
    for name, prefixes, weight in entries:
        shards = _sources(name, [open_dataset(prefix, cutter.config.cache) for prefix in prefixes], part, cutter)
        per_row = weight / total_weight * WEIGHT_RESOLUTION / sum(map(len, shards)) if weight else 1
        sources += shards
        weights += [max(1, round(per_row * len(shard))) for shard in shards]
        names += [name] * len(shards)
        share = f"{weight / total_weight:.9f}" if weight else "by size"
        for shard in shards:
            taken = f"[{shard.documents.start}:{shard.documents.stop}] {share}"
            identity.append(f"{shard.dataset.fingerprint}{' spread' if shard.is_spread else ''}{taken}")
            sampled_identity.append(f"{shard.dataset.sampled_fingerprint}{taken}")
    return Corpus(sources, weights, names, identity, sampled_identity, cutter)


def _sources(name: str, datasets: list[IndexedDataset], part: int, cutter: Cutter) -> list[Source]:
    """Of one entry of a blend, without the shards that are too small to have a share in this part."""
    split, purpose, sources = cutter.config.split or [1], ("training", "validation")[part], []
    for dataset in datasets:
        _check_tokenizer(dataset, cutter.tokenizer)
        cuts = [0, *(round(share / sum(split) * dataset.documents) for share in accumulate(split))]
        if source := Source(dataset, range(cuts[part], cuts[part + 1]), cutter):
            sources.append(source)
    if unrecorded := [dataset.prefix for dataset in datasets if "tokenizer" not in dataset.metadata]:
        which = unrecorded[0] if len(unrecorded) == 1 else f"{name} ({len(unrecorded):,} of its shards)"
        log.warning("%s doesn't record its tokenizer, so only the range of its ids is checked.", which)
    if not sources:
        raise UserError(
            f"data.split leaves none of the {sum(dataset.documents for dataset in datasets):,} documents in {name} "
            f"for {purpose}. Give that part a larger share, or use data.valid."
        )
    if cutter.config.has_pairs:
        _check_pairs(name, sources, cutter, purpose)
    return sources


def _check_pairs(name: str, sources: list[Source], cutter: Cutter, purpose: str) -> None:
    for dataset in (source.dataset for source in sources):
        if len(dataset.lengths) <= dataset.documents:
            raise UserError(
                f"data.format={cutter.config.format} needs sentences, and the documents of {dataset.prefix} aren't "
                "split into them. Preprocess the text again with --split-sentences."
            )
        if len(dataset.lengths) < 1.5 * dataset.documents:
            log.warning("Most documents of %s are one sentence, so few of its pairs are true ones.", name)
    if sum(len(source.documents) for source in sources) < 2 and cutter.reading.pair != "none":
        raise UserError(
            f"objective.pair={cutter.reading.pair} draws sentences from other documents, and {name} has one "
            f"document for {purpose}. Preprocess the text as many documents, or give that part a larger data.split."
        )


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
