"""Which datasets a setting such as `data.train` names, and with what weights.

The training and validation data of a run, as endless numbered samples.
"""

import glob
import logging
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import Blend, DataConfig
from megabpdec.data.indexed_dataset import IndexedDataset, dataset_file, is_empty_shard, open_dataset
from megabpdec.data.overlap import find_inside
from megabpdec.data.packing import PLAIN, Packer, PackingSpec, RowReader, Rows, Source
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    name: str
    shards: list[Path]
    weight: float | None  # None, for every entry of a blend, means by size


def parse_blend(blend: Blend, key: str) -> list[Entry]:
    words = _words(blend, key)
    if not words:
        raise UserError(f"{key} names no dataset.")
    if len(words) % 2 or not _is_number(words[0]) or _is_dataset(words[0]):
        return [Entry(word, _shards(word, key), None) for word in words]
    for weight in words[::2]:
        if not _is_number(weight) or not 0 < float(weight) < math.inf:
            raise UserError(f"{key} has `{weight}` where a positive weight belongs. Write it like `30 a 70 b`.")
    return [
        Entry(name, _shards(name, key), float(weight)) for weight, name in zip(words[::2], words[1::2], strict=True)
    ]


def with_absolute_paths(blend: Blend, key: str) -> list[str]:
    """The same blend, in a form that holds from any folder."""
    words = _words(blend, key)
    is_weighted = parse_blend(blend, key)[0].weight is not None
    return [
        word if is_weighted and index % 2 == 0 else str(Path(word).expanduser().absolute())
        for index, word in enumerate(words)
    ]


def _words(blend: Blend, key: str) -> list[str]:
    if isinstance(blend, dict):
        return [word for name, weight in blend.items() for word in (str(weight), name)]
    if isinstance(blend, list):
        return blend
    if _is_dataset(blend) or not any(map(str.isspace, blend)):
        return [blend]
    try:
        return shlex.split(blend)
    except ValueError:
        raise UserError(f"{key}={blend} is no dataset's prefix, and has an unclosed quote as a blend.") from None


def _shards(name: str, key: str) -> list[Path]:
    path = Path(name).expanduser()
    if _is_dataset(name) or not glob.has_magic(name):
        return [path]
    pattern = str(path).removesuffix(".bin").removesuffix(".idx") + ".idx"
    found = [Path(name).with_suffix("") for name in sorted(glob.glob(pattern))]  # noqa: PTH207 (it may be absolute)
    if not found:
        raise UserError(f"{key}: no file matches {pattern}.")
    return [prefix for prefix in found if not is_empty_shard(prefix)] or found


def _is_dataset(name: str) -> bool:
    path = Path(name).expanduser()
    try:
        return bool(path.name) and (path.is_file() or dataset_file(path, ".idx").is_file())
    except OSError:  # a long blend is too long for a file's name
        return False


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


WEIGHT_RESOLUTION = 1 << 32
VALIDATION_SEED = 1 << 63  # no run has it; runs with any seed are judged on the same rows and masks


@dataclass(frozen=True)
class BlendedDataset:
    """Sample n is a function of n: sources take turns by weight, and each is shuffled anew every epoch."""

    sources: list[Source]
    weights: list[int]
    names: list[str]  # of each source's entry in the blend; the shards of a glob share one
    identity: list[str]  # what must stay the same for a run to go on; the files may move
    sampled_identity: list[str]  # as version 1 recorded it, which knew no data.split_by
    packer: Packer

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
        copies = self.packer.reading.static_copies
        keys = (self._first_rows[owners] + rows) * copies + epochs % copies if copies else samples
        return Rows(*self._reader.read(owners, rows, keys), samples, keys)

    @cached_property
    def _sampler(self) -> _native.Sampler:
        return _native.Sampler(self.weights, list(map(len, self.sources)), self.packer.seed)

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self.sources, self.packer)

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.sources)])


def training_corpus(
    config: DataConfig, tokenizer: Tokenizer, seed: int, reading: PackingSpec = PLAIN
) -> BlendedDataset:
    return _open(training_blend(config), "data.train", 0, Packer(config, tokenizer, reading, seed))


def validation_corpus(config: DataConfig, tokenizer: Tokenizer, reading: PackingSpec = PLAIN) -> BlendedDataset | None:
    packer = Packer(config, tokenizer, reading._replace(static_copies=0), VALIDATION_SEED)
    if config.valid:
        return _open(config.valid, "data.valid", 0, packer)
    if config.split and config.split[1] > 0:
        return _open(training_blend(config), "data.train", 1, packer)
    return None


def require_held_out(corpus: BlendedDataset, held_out: BlendedDataset | None) -> None:
    """Refuse held-out text that would be trained on. It is judged by content, whatever the files are called."""
    if held_out is None:
        return
    config, train, valid = held_out.packer.config, _datasets(corpus), _datasets(held_out)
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


def _datasets(corpus: BlendedDataset) -> list[IndexedDataset]:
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


def _open(blend: Blend, key: str, part: int, packer: Packer) -> BlendedDataset:
    entries = parse_blend(blend, key)
    total_weight = sum(entry.weight or 0 for entry in entries)
    sources, weights, names, identity, sampled_identity = [], [], [], [], []
    for name, prefixes, weight in entries:
        shards = _sources(name, [open_dataset(prefix, packer.config.cache) for prefix in prefixes], part, packer)
        per_row = weight / total_weight * WEIGHT_RESOLUTION / sum(map(len, shards)) if weight else 1
        sources += shards
        weights += [max(1, round(per_row * len(shard))) for shard in shards]
        names += [name] * len(shards)
        share = f"{weight / total_weight:.9f}" if weight else "by size"
        for shard in shards:
            taken = f"[{shard.documents.start}:{shard.documents.stop}] {share}"
            identity.append(f"{shard.dataset.fingerprint}{' spread' if shard.is_spread else ''}{taken}")
            sampled_identity.append(f"{shard.dataset.sampled_fingerprint}{taken}")
    return BlendedDataset(sources, weights, names, identity, sampled_identity, packer)


def _sources(name: str, datasets: list[IndexedDataset], part: int, packer: Packer) -> list[Source]:
    """Of one entry of a blend, without the shards that are too small to have a share in this part."""
    split, purpose, sources = packer.config.split or [1], ("training", "validation")[part], []
    for dataset in datasets:
        _check_tokenizer(dataset, packer.tokenizer)
        cuts = [0, *(round(share / sum(split) * dataset.documents) for share in accumulate(split))]
        if source := Source(dataset, range(cuts[part], cuts[part + 1]), packer):
            sources.append(source)
    if unrecorded := [dataset.prefix for dataset in datasets if "tokenizer" not in dataset.metadata]:
        which = unrecorded[0] if len(unrecorded) == 1 else f"{name} ({len(unrecorded):,} of its shards)"
        log.warning("%s doesn't record its tokenizer, so only the range of its ids is checked.", which)
    if not sources:
        raise UserError(
            f"data.split leaves none of the {sum(dataset.documents for dataset in datasets):,} documents in {name} "
            f"for {purpose}. Give that part a larger share, or use data.valid."
        )
    if packer.config.has_pairs:
        _check_pairs(name, sources, packer, purpose)
    return sources


def _check_pairs(name: str, sources: list[Source], packer: Packer, purpose: str) -> None:
    for dataset in (source.dataset for source in sources):
        if len(dataset.lengths) <= dataset.documents:
            raise UserError(
                f"data.format={packer.config.format} needs sentences, and the documents of {dataset.prefix} aren't "
                "split into them. Preprocess the text again with --split-sentences."
            )
        if len(dataset.lengths) < 1.5 * dataset.documents:
            log.warning("Most documents of %s are one sentence, so few of its pairs are true ones.", name)
    if sum(len(source.documents) for source in sources) < 2 and packer.reading.pair != "none":
        raise UserError(
            f"objective.pair={packer.reading.pair} draws sentences from other documents, and {name} has one "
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
