"""Finding the files of a corpus, each only once."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megabpdec.data.indexed_dataset import read_metadata
from megabpdec.errors import UserError
from megabpdec.readers import COMPRESSED_SUFFIXES, hf_datasets
from megabpdec.readers.archives import is_hidden
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

STANDARD_INPUT = "-"


@dataclass(frozen=True)
class TextFile:
    name: str
    argument: str  # the file, folder or glob that named it
    size: int | None  # None for standard input and pipes, which can be read only once

    def __str__(self) -> str:
        return "standard input" if self.name == STANDARD_INPUT else self.name

    @property
    def extent(self) -> int:
        return self.size or 1  # so that pipes and empty files belong to a shard too


def find_sources(arguments: Sequence[str], warn: bool = True) -> list[TextFile]:
    """Arguments in the order given, and the files of each folder or glob in the order of their names."""
    finder = _Finder()
    sources: dict[object, TextFile] = {}
    repeated = []
    for argument in arguments:
        for identity, source in finder.sources(argument):
            if sources.setdefault(identity, source) is not source:
                repeated.append(str(source))
    if repeated:
        finder.warnings.append(f"A file that is named or linked twice is read once: {list_some(repeated)}.")
    if warn:
        for warning in [*finder.warnings, *_doubts([source.name for source in sources.values()])]:
            log.warning("%s", warning)
    return list(sources.values())


def _doubts(names: list[str]) -> Iterator[str]:
    """Warnings about files that are read, though the user may not want them."""
    known = set(names)
    copies = [name + suffix for name in names for suffix in COMPRESSED_SUFFIXES if name + suffix in known]
    copies += [name for name in names if len(names) > 1 and Path(name).match(hf_datasets.CACHE_FILES)]
    if copies:
        yield f"These files are read, but may repeat the text of those beside them: {list_some(copies)}."
    # The folder that holds them all says nothing about a split.
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    held_out = [name for name in names if hf_datasets.is_held_out(name[start:])]
    if held_out and any(hf_datasets.is_training(name[start:]) for name in names):
        yield mixed_splits_warning("The input", held_out)


def mixed_splits_warning(container: str, held_out: Sequence[str]) -> str:
    return f"{container} has training files, but these that look held out are read too: {list_some(held_out)}."


class _Finder:
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def sources(self, argument: str) -> Iterator[tuple[object, TextFile]]:
        """Each file, after a value that is the same for all of its names."""
        if argument == STANDARD_INPUT:
            yield argument, TextFile(argument, argument, None)
            return
        for file in self._files(argument):
            if not file.exists():
                raise UserError(f"{file} is a link to a file that doesn't exist. Restore the file, or remove the link.")
            status = file.stat()
            # Some network file systems give every file the number 0.
            identity = (status.st_dev, status.st_ino, status.st_size) if status.st_ino else file.resolve()
            yield identity, TextFile(str(file), argument, status.st_size if file.is_file() else None)

    def _files(self, argument: str) -> list[Path]:
        names = [argument] if Path(argument).exists() else sorted(glob.glob(argument, recursive=True))  # noqa: PTH207
        if not names:
            raise UserError(f"{argument} doesn't exist. Give files, folders, globs, or - for standard input.")
        matches = dict.fromkeys(map(Path, names))
        files = []
        for match in matches:
            if any(folder in matches for folder in match.parents):  # `**` matches a folder, and also what is in it
                continue
            if match.suffix == ".bin" and match.with_suffix(".idx").is_file():
                raise UserError(f"{match} is a tokenized dataset, not text. Give the text that it was made from.")
            files += self._files_at(match, ())
        if not files:
            raise UserError(f"{argument} holds no text files.")
        return files

    def _files_at(self, path: Path, above: tuple[Path, ...]) -> list[Path]:
        if not path.is_dir():
            return [path]
        if path.resolve() in above:
            self.warnings.append(f"{path} links to a folder that holds it, whose files are read once.")
            return []
        splits = hf_datasets.saved_splits(path)
        if splits:
            return self._without_held_out(path, [file for files in splits.values() for file in files])
        entries = [entry for entry in sorted(path.iterdir()) if not (is_hidden(entry.name) or _is_dataset_file(entry))]
        above = (*above, path.resolve())
        files = [file for entry in entries for file in self._files_at(entry, above)]
        if hf_datasets.is_repository(path):
            return self._without_held_out(path, [file for file in files if hf_datasets.is_data(file, path)])
        return files

    def _without_held_out(self, folder: Path, files: list[Path]) -> list[Path]:
        """The files of a Hugging Face dataset, but not those for validation and testing unless it has no others."""
        held_out = [file for file in files if hf_datasets.is_held_out(str(file.relative_to(folder)))]
        if len(held_out) in (0, len(files)):
            return files
        self.warnings.append(
            f"{folder} is a Hugging Face dataset, and its validation and test files are left out: "
            f"{list_some(held_out)}. To read one, name it or its folder."
        )
        left_out = set(held_out)
        return [file for file in files if file not in left_out]


def _is_dataset_file(path: Path) -> bool:
    """Such files are not input. They are there when the output is written into the corpus's folder."""
    if path.suffix not in (".bin", ".idx", ".json") or not path.with_suffix(".bin").is_file():
        return False
    return path.suffix != ".json" or bool(read_metadata(path.with_suffix("")))
