"""Folders of Hugging Face `datasets`: those that `save_to_disk` writes, and copies of a repository on the Hub."""

import re
from fnmatch import fnmatch
from pathlib import Path

from megabpdec.errors import UserError
from megabpdec.readers import COMPRESSED_SUFFIXES, named_format
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

INFO_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
CACHE_FILES = "cache-*.arrow"  # what `map` and `filter` made of the rows
LICENCES = ("licen[cs]e", "licen[cs]e.md", "licen[cs]e.txt")
NOT_DATA = (*INFO_FILES, *LICENCES, CACHE_FILES, "state.json", "readme.md", "*.py", "*.lock")
OTHER_DATA = (".txt", ".tar", ".tgz", ".zip", *COMPRESSED_SUFFIXES)
DATASET_CARD = re.compile(r"---\n((?!---).*\n)*?(license|language|dataset_info|configs|pretty_name|\w+_categories):")
# The words by which `datasets` finds a split in a file's path.
TRAINING = re.compile(r"(?<![a-z])(train|training)(?![a-z])")
HELD_OUT = re.compile(r"(?<![a-z])(validation|valid|dev|val|test|testing|eval|evaluation)(?![a-z])")


def saved_splits(folder: Path) -> dict[str, list[Path]]:
    """Each split's Arrow files, in order. A single `Dataset` is the split "", and any other folder has none."""
    if (folder / "dataset_dict.json").is_file():
        names = read_json(folder / "dataset_dict.json").get("splits", [])
        return {name: _saved_files(folder / name) for name in names}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"": _saved_files(folder)}
    return {}


def _saved_files(folder: Path) -> list[Path]:
    state = read_json(_require(folder / "state.json"))
    if "_data_files" not in state or state.get("_indices_data_files"):
        raise UserError(f"{folder} is in an old layout of `datasets`. Load it, and call `save_to_disk` again.")
    return [_require(folder / entry["filename"]) for entry in state["_data_files"]]


def _require(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing from a folder that `datasets` saved. Copy the folder again.")
    return path


def is_repository(folder: Path) -> bool:
    """Whether the folder is a dataset from the Hub, or the cache of one, in which some files only describe the data."""
    if any((folder / name).is_file() for name in INFO_FILES):
        return True
    card = folder / "README.md"
    if not card.is_file():
        return False
    return bool(DATASET_CARD.match(read_text(card, lenient=True))) or any(folder.glob("*/*-of-*.parquet"))


def describes_data(path: Path, repository: Path) -> bool:
    return path.parent == repository and any(fnmatch(path.name.lower(), pattern) for pattern in NOT_DATA)


def extras(files: list[Path]) -> list[Path]:
    """The scripts, pictures and the like that lie beside a repository's tables or JSON."""
    others = [file for file in files if not named_format(file)]
    return [file for file in others if file.suffix.lower() not in OTHER_DATA] if len(others) < len(files) else []


def snapshot(folder: Path) -> Path | None:
    """Where a repository's files have their names, if the folder is its entry in the Hub's cache."""
    if not ((folder / "blobs").is_dir() and (folder / "snapshots").is_dir()):
        return None
    revisions = list((folder / "snapshots").glob("[!.]*"))
    if len(revisions) != 1:
        raise UserError(f"{folder} holds {len(revisions)} revisions. Name one of the folders in its `snapshots`.")
    return revisions[0]


def is_held_out(name: str) -> bool:
    """Whether a split's name, or a file's path within its dataset, says that it is for validation or testing."""
    return bool(HELD_OUT.search(name.lower())) and not TRAINING.search(name.lower())
