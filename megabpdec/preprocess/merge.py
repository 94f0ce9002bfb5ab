"""`megabpdec merge`: joining the shards of a job, or any datasets with one tokenizer, into a single dataset."""

import glob
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megabpdec.data.dataset_tokenizer import merged_entry
from megabpdec.data.indexed_dataset import IndexedDataset, dataset_file, is_empty_shard, open_dataset, read_metadata
from megabpdec.errors import UserError
from megabpdec.preprocess import writer
from megabpdec.preprocess.writer import BLOCK, SUFFIXES, Block, DatasetCounts, DatasetWriter, check_output
from megabpdec.utils.logging import ProgressBar


class MergeInput(NamedTuple):
    prefix: Path
    metadata: dict[str, Any]
    dataset: IndexedDataset | None  # None for an empty shard

    @property
    def shard(self) -> dict[str, Any]:
        return dict(self.metadata.get("shard", {}))


def find_parts(names: Sequence[Path], output: Path) -> list[MergeInput]:
    """Each name is a dataset, one of its files, or the --output that shards were written for."""
    prefixes: list[Path] = []
    for name in names:
        if name.suffix in SUFFIXES and name.is_file():
            prefixes.append(name.with_suffix(""))
        elif name != output and dataset_file(name, ".idx").exists():
            prefixes.append(name)
        else:
            shards = sorted(name.parent.glob(f"{glob.escape(name.name)}-[0-9]*-of-[0-9]*.idx"))
            prefixes += [shard.with_suffix("") for shard in shards] or [name]
    parts = []
    for prefix in dict.fromkeys(prefixes):
        dataset = None if is_empty_shard(prefix) else open_dataset(prefix)
        parts.append(MergeInput(prefix, dataset.metadata if dataset else read_metadata(prefix), dataset))
    return parts


def merge(parts: Sequence[MergeInput], prefix: Path, overwrite: bool = False) -> DatasetCounts:
    check = partial(check_output, prefix, [dataset_file(part.prefix, ".bin") for part in parts], overwrite)
    check()
    datasets = [part.dataset for part in _in_shard_order(parts) if part.dataset]
    tokenizer = merged_entry({str(part.prefix): part.metadata.get("tokenizer", {}) for part in parts})
    counts, counts_of_parts = DatasetCounts(), list(map(_counts_of, parts))
    for each in counts_of_parts:
        counts.add(each)
    if any(each.tokens and not each.characters for each in counts_of_parts):  # so the share that was lost is unknown
        counts.characters = counts.lost_characters = 0
    counts.require_tokens()

    dtype = np.result_type(*(dataset.tokens.dtype for dataset in datasets))
    if dtype.kind == "f":  # NumPy's answer for uint64 with a signed type
        dtype = np.dtype("int64")
    metadata: dict[str, Any] = {"tokenizer": tokenizer} if tokenizer else {}
    if all(part.metadata.get("split_sentences") for part in parts):
        metadata["split_sentences"] = True
    with (
        writer.temporary_folder(prefix) as folder,
        DatasetWriter(Path(folder), dtype) as merged,
        ProgressBar("Merging", sum(dataset.tokens.nbytes for dataset in datasets) / 1e6, "MB") as progress,
    ):
        done = 0
        for dataset in datasets:
            for block in _blocks(dataset):
                merged.append(block)
                done += block.tokens.nbytes
                progress.update(done / 1e6)
        merged.publish(prefix, metadata | {"counts": counts.to_json()}, check)
    return counts


def _in_shard_order(parts: Sequence[MergeInput]) -> list[MergeInput]:
    """The parts as given, except that each job's shards come together and in order."""
    jobs: dict[str | Path, list[MergeInput]] = {}
    for part in parts:
        jobs.setdefault(part.shard.get("job", part.prefix), []).append(part)
    for group in jobs.values():
        if group[0].shard:
            group.sort(key=lambda part: part.shard["number"])
            _require_each_shard_once(group)
    return [part for group in jobs.values() for part in group]


def _require_each_shard_once(shards: list[MergeInput]) -> None:
    count = shards[0].shard["of"]
    if len(shards) > count or any(part.shard["of"] != count for part in shards):
        raise UserError(f"The text of {shards[0].prefix} is in more than one set of shards. Merge only one.")
    missing = sorted(set(range(count)) - {part.shard["number"] for part in shards})
    if missing:
        raise UserError(
            f"The job that wrote {shards[0].prefix} has {count} shards. These are missing, or were made "
            f"from other input or options: {', '.join(map(str, missing))}. Run their tasks again."
        )


def _counts_of(part: MergeInput) -> DatasetCounts:
    if part.dataset and "counts" not in part.metadata:
        return DatasetCounts(part.dataset.documents, len(part.dataset.lengths), len(part.dataset.tokens))
    return DatasetCounts.from_json(part.metadata["counts"])


def _blocks(dataset: IndexedDataset) -> Iterator[Block]:
    if dataset.lengths.sum(dtype=np.int64) != len(dataset.tokens):
        raise UserError(f"The sequences of {dataset.prefix} aren't stored back to back, so it can't be merged.")
    for start in range(0, max(len(dataset.tokens), len(dataset.lengths), dataset.documents), BLOCK):
        end = start + BLOCK
        yield Block(dataset.tokens[start:end], dataset.lengths[start:end], np.diff(dataset.boundaries[start : end + 1]))
