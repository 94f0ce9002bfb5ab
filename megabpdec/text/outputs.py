"""The names of datasets and their shards, and the checks that keep other files from being replaced."""

import os
from collections.abc import Iterable
from pathlib import Path

from megabpdec.data.hashing import DatasetFile
from megabpdec.data.indexed import dataset_file, is_empty_shard, open_dataset, read_metadata
from megabpdec.errors import UserError
from megabpdec.text.corpus import Shard

SUFFIXES = (".bin", ".idx", ".json")


def shard_prefix(prefix: Path, shard: Shard) -> Path:
    return dataset_file(prefix, f"-{shard.number:05}-of-{shard.of:05}")


def require_free(prefix: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if prefix.name in ("", ".."):
        raise UserError(f"--output {prefix} is a folder. Add a name for the files, as in {prefix / 'corpus'}.")
    existing = [path for suffix in SUFFIXES if os.path.lexists(path := dataset_file(prefix, suffix))]
    for path in inputs if existing else ():
        if path.exists() and any(output.exists() and path.samefile(output) for output in existing):
            raise UserError(f"--output {prefix} would replace the input {path}. Choose another --output.")
    for path in existing:
        if not is_ours(prefix, path.suffix):
            raise UserError(
                f"--output {prefix} would replace {path}, which megabpdec didn't write or which has changed since. "
                "Choose another --output, or remove it."
            )
    if existing and not overwrite:
        raise UserError(f"{existing[0]} already exists. Choose another --output, or pass --overwrite.")


def is_ours(prefix: Path, suffix: str) -> bool:
    """Whether this file of a dataset is there as we wrote it."""
    path, metadata = dataset_file(prefix, suffix), read_metadata(prefix)
    if not metadata or not path.is_file():
        return False
    if suffix == ".json":
        return True
    if entry := metadata["files"].get(suffix):
        file = DatasetFile.at(path)
        return bool(file.size == entry["size"] and file.hash(entry, None) == entry["hash"])
    try:  # version 1
        return is_empty_shard(prefix) or open_dataset(prefix).is_described
    except UserError:
        return False
