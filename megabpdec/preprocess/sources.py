"""Finding the files of a corpus, each only once."""

import glob
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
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
    if warn:
        if repeated:
            finder.warnings.append(f"A file that is named or linked twice is read once: {list_some(repeated)}.")
        for warning in finder.warnings:
            log.warning("%s", warning)
        _warn_of_unwanted([source.name for source in sources.values()])
    return list(sources.values())


def _warn_of_unwanted(names: list[str]) -> None:
    """These files are read, though the user may not want them."""
    known = set(names)
    copies = [name + suffix for name in names for suffix in COMPRESSED_SUFFIXES if name + suffix in known]
    copies += [name for name in names if len(names) > 1 and fnmatch(name.rpartition("/")[2], hf_datasets.CACHE_FILES)]
    if copies:
        log.warning(f"These files are read, but may repeat the text of those beside them: {list_some(copies)}.")
    splits = SplitNames()
    for name in names:
        splits.add(name)
    splits.warn_if_mixed("The input")


class SplitNames:
    """Notices names such as wiki.train.raw and wiki.test.raw, which are the same up to the word for their split."""

    def __init__(self) -> None:
        self.training: set[str] = set()  # what comes before that word
        self.held_out: dict[tuple[str, str], str] = {}  # the first name, by what comes before the word and the word

    def add(self, name: str) -> None:
        lower = name.lower()
        self.training.update(lower[: word.start()] for word in hf_datasets.TRAINING.finditer(lower))
        for word in hf_datasets.HELD_OUT.finditer(lower):
            self.held_out.setdefault((lower[: word.start()], word[0]), name)

    def warn_if_mixed(self, container: str) -> None:
        if names := [name for (start, _), name in self.held_out.items() if start in self.training]:
            log.warning(
                f"{container} has training files, but some that look held out are read too: {list_some(names)}."
            )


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
        path = hf_datasets.snapshot(path) or path
        entries = [entry for entry in sorted(path.iterdir()) if not (is_hidden(entry.name) or _is_dataset_file(entry))]
        if splits := hf_datasets.saved_splits(path):
            files = [file for files in splits.values() for file in files]
            listed = {*files, *(path / split for split in splits)}
            others = [entry for entry in entries if not (entry in listed or hf_datasets.describes_data(entry, path))]
            self._warn_of_left_out(path, others, "the files that it doesn't list")
            return self._without_held_out(path, files)
        above = (*above, path.resolve())
        files = [file for entry in entries for file in self._files_at(entry, above)]
        if not hf_datasets.is_repository(path):
            return files
        files = [file for file in files if not hf_datasets.describes_data(file, path)]
        extras = hf_datasets.extras(files)
        self._warn_of_left_out(path, extras, "the files that aren't data")
        return self._without_held_out(path, _without(files, extras))

    def _without_held_out(self, folder: Path, files: list[Path]) -> list[Path]:
        """The files of a Hugging Face dataset, but not those for validation and testing unless it has no others."""
        held_out = [file for file in files if hf_datasets.is_held_out(str(file.relative_to(folder)))]
        if len(held_out) == len(files):
            return files
        self._warn_of_left_out(folder, held_out, "its validation and test files")
        return _without(files, held_out)

    def _warn_of_left_out(self, folder: Path, files: list[Path], what: str) -> None:
        if files:
            self.warnings.append(
                f"{folder} is a Hugging Face dataset, and {what} are left out: {list_some(files)}. "
                "To read one, name it or its folder."
            )


def _without(files: list[Path], unwanted: list[Path]) -> list[Path]:
    left_out = set(unwanted)
    return [file for file in files if file not in left_out]


def _is_dataset_file(path: Path) -> bool:
    """Such files are not input. They are there when the output is written into the corpus's folder."""
    if path.suffix not in (".bin", ".idx", ".json") or not path.with_suffix(".bin").is_file():
        return False
    return path.suffix != ".json" or bool(read_metadata(path.with_suffix("")))
