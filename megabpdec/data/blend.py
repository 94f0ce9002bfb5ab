"""Blends: the training and validation data of a run, as an endless, shuffled, weighted mix of datasets.

The first half of this file builds a `BlendedDataset`. The second half parses `data.train` and `data.valid`.
"""

import glob
import logging
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import Blend, DataConfig
from megabpdec.data.dataset_tokenizer import check_tokenizer
from megabpdec.data.indexed_dataset import (
    IndexedDataset,
    dataset_file,
    dataset_prefix,
    is_empty_shard,
    open_dataset,
    read_metadata,
)
from megabpdec.data.old_datasets import load_tokenizer_as_before, warn_of_spelt_out_tokens
from megabpdec.data.order import Cuts, Position, SampleOrder
from megabpdec.data.overlap import find_overlap
from megabpdec.data.packing import DEFAULT_PACKING, PackedDataset, Packer, PackingSpec, Samples
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

WEIGHT_RESOLUTION = 1 << 32  # weights are scaled to integers that add up to about this
VALIDATION_SEED = 1 << 63  # outside the range of `run.seed`; all runs validate on the same samples and masks
SPLITS = ("training", "validation")  # in the order of `data.split`


@dataclass(frozen=True)
class BlendedDataset:
    """Sample n is a function of n alone: datasets take turns by weight, and each is reshuffled every epoch."""

    sources: list[PackedDataset]
    weights: list[int]
    names: list[str]  # each source's entry in the blend; the shards of a glob share one
    identity: list[str]  # fingerprints, splits and weights, which must not change on a resume; paths may change
    sampled_identity: list[str]  # the identity as version 1 checkpoints recorded it
    packer: Packer
    start: Position = field(default_factory=Position)  # where an earlier phase left the datasets
    cuts: Cuts = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of samples in one pass over every source."""
        return sum(map(len, self.sources))

    def read(self, numbers: np.ndarray | range) -> Samples:
        """The samples with these numbers, which count from the start of the run."""
        numbers = np.ascontiguousarray(numbers, np.int64)
        sources, indices, epochs, bounds = self._sampler.locate(numbers + self.order.turn_offset)
        mask_seeds, copies = numbers, self.packer.spec.static_copies
        if copies:  # static masking: a sample's masks come back every `copies` epochs
            mask_seeds = (self._first_indices[sources] + indices) * copies + epochs % copies
        try:
            ids, positions, pair_labels = self._reader.read(sources, indices, bounds, mask_seeds)
        except ValueError as error:
            cause, source = error.args
            raise self.sources[source].damaged(cause) from None
        return Samples(ids, positions, pair_labels, numbers, mask_seeds)

    def with_seed(self, seed: int) -> Self:
        """The same data, shuffled in another order."""
        return replace(self, packer=Packer(self.packer.config, self.packer.tokenizer, self.packer.spec, seed))

    def matches(self, stored: list[str]) -> bool:
        """Whether a checkpoint's stored identity is that of this data. Version 1 had no `data.split_by=spread`."""
        is_spread = any(source.is_spread for source in self.sources)
        return stored == self.identity or (stored == self.sampled_identity and not is_spread)

    def entries(self) -> Iterator[tuple[str, float, Self]]:
        """For each entry of the blend: a short name, its share of the samples, and a dataset of that entry alone."""
        by_name = defaultdict(list)
        for index, name in enumerate(self.names):
            by_name[name].append(index)
        are_distinct, total = len({Path(name).name for name in by_name}) == len(by_name), sum(self.weights)
        for name, chosen in by_name.items():
            sources, weights = [self.sources[i] for i in chosen], [self.weights[i] for i in chosen]
            alone = replace(self, sources=sources, weights=weights, names=[name] * len(chosen))
            yield Path(name).name if are_distinct else name, sum(weights) / total, alone

    @cached_property
    def keys(self) -> list[str]:
        """For each source, a name that follows its content into any blend. A dataset may be listed twice."""
        uses, keys = Counter[str](), []
        for source in self.sources:
            key = source.dataset.fingerprint + source.part
            uses[key] += 1
            keys.append(key if uses[key] == 1 else f"{key} {uses[key]}")
        return keys

    @cached_property
    def order(self) -> SampleOrder:
        offsets = {key: source.sample_index[:, 0] for key, source in zip(self.keys, self.sources, strict=True)}
        return SampleOrder(offsets, self.weights, self.packer.name, self.packer.config.has_pairs, self.start, self.cuts)

    @cached_property
    def _sampler(self) -> _native.Sampler:
        return self.order.sampler(self.packer.seed)

    @cached_property
    def _reader(self) -> _native.BlendReader:
        datasets, indices = [source.native for source in self.sources], [source.sample_index for source in self.sources]
        return _native.BlendReader(datasets, indices, self.packer.sample_format, self.packer.pair_format)

    @cached_property
    def _first_indices(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.sources)])


def build_training_dataset(
    config: DataConfig, tokenizer: Tokenizer, seed: int, packing: PackingSpec = DEFAULT_PACKING
) -> BlendedDataset:
    return _open_blend(training_blend(config), "data.train", 0, Packer(config, tokenizer, packing, seed))


def build_validation_dataset(
    config: DataConfig, tokenizer: Tokenizer, packing: PackingSpec = DEFAULT_PACKING
) -> BlendedDataset | None:
    """`data.valid`, or the validation split of `data.train`, or None if there is neither."""
    packer = Packer(config, tokenizer, packing._replace(static_copies=0), VALIDATION_SEED)
    if config.valid:
        return _open_blend(config.valid, "data.valid", 0, packer)
    if config.split and config.split[1] > 0:
        return _open_blend(training_blend(config), "data.train", 1, packer)
    return None


def training_blend(config: DataConfig) -> Blend:
    if not config.train:
        raise UserError("There is no data to train on. Set data.train to a PREFIX from `megabpdec preprocess`.")
    return config.train


def recorded_tokenizer(config: DataConfig) -> str:
    """The name of the tokenizer that made the first training dataset."""
    dataset = open_dataset(parse_blend(training_blend(config), "data.train")[0].shards[0], config.cache)
    if "tokenizer" not in dataset.metadata:
        raise UserError(f"The dataset {dataset.prefix} doesn't record its tokenizer. Set data.tokenizer.")
    return str(dataset.metadata["tokenizer"]["name"])


def recorded_vocab_size(config: DataConfig) -> int | None:
    """The size of the tokenizer that made the first training dataset, if it is recorded."""
    dataset = open_dataset(parse_blend(training_blend(config), "data.train")[0].shards[0], config.cache)
    return dataset.metadata.get("tokenizer", {}).get("vocab_size")


def load_data_tokenizer(config: DataConfig, stored: Tokenizer | None = None) -> Tokenizer:
    """`data.tokenizer`, or else the one that made the training data. `stored` is a resumed run's copy."""
    blend = parse_blend(training_blend(config), "data.train")
    blend += parse_blend(config.valid, "data.valid") if config.valid else []
    shards = [shard for entry in blend for shard in entry.shards]
    entries = [read_metadata(dataset_prefix(shard)).get("tokenizer", {}) for shard in shards]
    name = config.tokenizer or recorded_tokenizer(config)
    if all("rules" in entry for entry in entries):
        return load_tokenizer(name)
    return load_tokenizer_as_before(name, list(filter(None, entries)), stored)


def _open_blend(blend: Blend, setting: str, split: int, packer: Packer) -> BlendedDataset:
    entries, cache = parse_blend(blend, setting), packer.config.cache
    temperature = packer.config.temperature if setting == "data.train" else None
    if temperature is not None and len(entries) == 1:
        entries = _sources_of_glob(entries[0])
    packed = [
        _pack_entry(name, [open_dataset(each, cache) for each in found], split, packer) for name, found, _ in entries
    ]
    entry_weights = [entry.weight for entry in entries]
    if temperature is not None:
        sizes = [sum(len(shard.dataset.tokens) for shard in shards) for shards in packed]
        entry_weights = [(weight or size) ** temperature for weight, size in zip(entry_weights, sizes, strict=True)]
    total_weight = sum(weight or 0 for weight in entry_weights)
    sources, weights, names, identity, sampled_identity = [], [], [], [], []
    for (name, _, _), shards, weight in zip(entries, packed, entry_weights, strict=True):
        weight_per_sample = weight / total_weight * WEIGHT_RESOLUTION / sum(map(len, shards)) if weight else 1
        share = f"{weight / total_weight:.9f}" if weight else "by size"
        for shard in shards:
            sources.append(shard)
            weights.append(max(1, round(weight_per_sample * len(shard))))
            names.append(name)
            identity.append(f"{shard.dataset.fingerprint}{shard.part} {share}")
            sampled_identity.append(f"{shard.dataset.sampled_fingerprint}{shard.part.removeprefix(' spread')} {share}")
    return BlendedDataset(sources, weights, names, identity, sampled_identity, packer)


def _sources_of_glob(entry: "BlendEntry") -> list["BlendEntry"]:
    """A temperature needs several sources: the folders that a lone glob matches, or the datasets in its one folder."""
    by_folder = defaultdict(list)
    for shard in entry.shards:
        by_folder[shard.parent].append(shard)
    groups = by_folder if len(by_folder) > 1 else {shard: [shard] for shard in entry.shards}
    return [BlendEntry(str(name), shards, None) for name, shards in groups.items()]


def _pack_entry(name: str, datasets: list[IndexedDataset], split: int, packer: Packer) -> list[PackedDataset]:
    """One split of each shard of a blend's entry. Shards that are too small to have a sample in it are left out."""
    check_tokenizer(datasets, packer.tokenizer)
    if split == 0:
        warn_of_spelt_out_tokens(datasets, packer.tokenizer)
    shares, sources = packer.config.split or [1], []
    for dataset in datasets:
        cuts = [0, *(round(share / sum(shares) * dataset.documents) for share in accumulate(shares))]
        source = PackedDataset(dataset, range(cuts[split], cuts[split + 1]), packer)
        if len(source) > 0:
            sources.append(source)
    unrecorded = [dataset.prefix for dataset in datasets if "tokenizer" not in dataset.metadata]
    if unrecorded:
        which = unrecorded[0] if len(unrecorded) == 1 else f"{name} ({len(unrecorded):,} of its shards)"
        log.warning("%s doesn't record its tokenizer, so only the range of its ids is checked.", which)
    if not sources:
        raise UserError(
            f"data.split leaves none of the {sum(dataset.documents for dataset in datasets):,} documents in {name} "
            f"for {SPLITS[split]}. Give that part a larger share, or use data.valid."
        )
    if packer.config.has_pairs:
        _check_pairs(name, sources, packer, split)
    return sources


def _check_pairs(name: str, sources: list[PackedDataset], packer: Packer, split: int) -> None:
    for dataset in (source.dataset for source in sources):
        if len(dataset.lengths) <= dataset.documents:
            advice = "Preprocess the text again with --split-sentences."
            if dataset.metadata.get("split_sentences"):
                advice = (
                    "--split-sentences found no sentence boundary in them. Put each sentence on its own line (with "
                    "--documents block), or give each document as a JSON list of sentences."
                )
            raise UserError(
                f"data.format={packer.config.format} needs sentences, and the documents of {dataset.prefix} aren't "
                f"split into them. {advice}"
            )
        if len(dataset.lengths) < 1.5 * dataset.documents:
            log.warning("Most documents of %s are one sentence, so few of its pairs are consecutive text.", name)
    if sum(len(source.documents) for source in sources) < 2 and packer.spec.pair != "none":
        raise UserError(
            f"objective.pair={packer.spec.pair} draws sentences from other documents, and {name} has one document "
            f"for {SPLITS[split]}. Preprocess the text as many documents, or give that part a larger data.split."
        )


def check_validation_overlap(
    training: BlendedDataset, validation: BlendedDataset | None, other_phases: Sequence[BlendedDataset] = ()
) -> None:
    """Refuse validation text that is also trained on. Contents are compared, whatever the files are called."""
    if validation is None:
        return
    config, valid = validation.packer.config, _distinct_datasets(validation)
    train = _distinct_datasets(training, *other_phases)
    if not config.valid:
        repeated = find_overlap(train, train, config.cache) if len(train) > 1 else None
        if repeated:
            raise UserError(
                f"data.train has the text of {repeated[0].prefix} again in {repeated[1].prefix}, so what data.split "
                "holds out of one would be trained on in the other. Leave one of them out of data.train."
            )
        return
    overlap = find_overlap(valid, train, config.cache) or find_overlap(valid, train, config.cache, any_order=True)
    overlap = overlap or find_overlap(train, valid, config.cache)[::-1]
    if overlap:
        leaked, holder = (dataset.prefix for dataset in overlap)
        where = "is also" if leaked == holder else f"has the text of {holder}, which is"
        raise UserError(
            f"data.valid is not held out: {leaked} {where} in data.train. "
            "Take that text out of data.train, or use data.split instead of data.valid."
        )


def _distinct_datasets(*blends: BlendedDataset) -> list[IndexedDataset]:
    """Identical copies count once, since `data.split` takes the same documents from each."""
    return list({source.dataset.fingerprint: source.dataset for blend in blends for source in blend.sources}.values())


class BlendEntry(NamedTuple):
    name: str  # a dataset's prefix, or a glob
    shards: list[Path]  # the prefixes that `name` matches
    weight: float | None  # None if the blend has no weights, and datasets are weighted by size


def parse_blend(blend: Blend, setting: str) -> list[BlendEntry]:
    """Read `a`, `a b`, `30 a 70 b` (Megatron's --data-path) or `{a: 30, b: 70}`. `setting` is for error messages."""
    words = _words(blend, setting)
    if not words:
        raise UserError(f"{setting} names no dataset.")
    if len(words) % 2 or not _is_number(words[0]) or _is_dataset(words[0]):
        return [BlendEntry(word, _shards(word, setting), None) for word in words]
    weights, names = words[::2], words[1::2]
    for weight in weights:
        if not _is_number(weight) or not 0 < float(weight) < math.inf:
            raise UserError(f"{setting} has `{weight}` where a positive weight belongs. Write it like `30 a 70 b`.")
    pairs = zip(weights, names, strict=True)
    return [BlendEntry(name, _shards(name, setting), float(weight)) for weight, name in pairs]


def with_absolute_paths(blend: Blend, setting: str) -> list[str]:
    """The same blend, in a form that holds from any working directory."""
    is_weighted = parse_blend(blend, setting)[0].weight is not None
    return [
        word if is_weighted and index % 2 == 0 else str(Path(word).expanduser().absolute())
        for index, word in enumerate(_words(blend, setting))
    ]


def _words(blend: Blend, setting: str) -> list[str]:
    if isinstance(blend, dict):
        return [word for name, weight in blend.items() for word in (str(weight), name)]
    if isinstance(blend, list):
        return blend
    if _is_dataset(blend) or not any(map(str.isspace, blend)):
        return [blend]
    try:
        return shlex.split(blend)
    except ValueError:
        raise UserError(f"{setting}={blend} is neither a dataset nor a blend: it has an unclosed quote.") from None


def _shards(name: str, setting: str) -> list[Path]:
    path = Path(name).expanduser()
    if _is_dataset(name) or not glob.has_magic(name):
        return [path]
    pattern = str(path).removesuffix(".bin").removesuffix(".idx") + ".idx"
    found = [Path(name).with_suffix("") for name in sorted(glob.glob(pattern))]  # noqa: PTH207 (it may be absolute)
    if not found:
        raise UserError(f"{setting}: no file matches {pattern}.")
    return [prefix for prefix in found if not is_empty_shard(prefix)] or found


def _is_dataset(name: str) -> bool:
    path = Path(name).expanduser()
    try:
        return bool(path.name) and (path.is_file() or dataset_file(path, ".idx").is_file())
    except OSError:  # a long blend is too long for a file name
        return False


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
