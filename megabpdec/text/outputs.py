"""The names of datasets and their shards, and the checks that keep other files from being replaced."""

import os
from collections.abc import Iterable
from pathlib import Path

from megabpdec.data.indexed import dataset_file, read_metadata
from megabpdec.errors import UserError
from megabpdec.text.corpus import Shard

SUFFIXES = (".bin", ".idx", ".json")


def shard_prefix(prefix: Path, shard: Shard) -> Path:
    return dataset_file(prefix, f"-{shard.number:05}-of-{shard.of:05}")


def require_free(prefix: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if prefix.name in ("", ".."):
        raise UserError(f"--output {prefix} is a folder. Add a name for the files, as in {prefix / 'corpus'}.")
    existing = [path for suffix in SUFFIXES if (path := dataset_file(prefix, suffix)).exists()]
    for path in inputs if existing else ():
        if path.exists() and any(os.path.samefile(path, output) for output in existing):  # noqa: PTH121
            raise UserError(f"--output {prefix} would replace the input {path}. Choose another --output.")
    if (path := dataset_file(prefix, ".json")) in existing and not read_metadata(prefix):
        raise UserError(f"--output {prefix} would replace {path}, which is not a dataset's. Choose another --output.")
    if existing and not overwrite:
        raise UserError(f"{existing[0]} already exists. Choose another --output, or pass --overwrite.")
