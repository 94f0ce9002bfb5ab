"""Reading tagged words: CoNLL's columns, or JSON Lines with a list of words and a list of tags."""

import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.entities import TAG
from megabpdec.finetune.head import Example
from megabpdec.finetune.lines import read_lines
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tables import Column, is_json, read_table

Sentence = tuple[str, list[str], list[str]]  # its place, words and tags


def read_tagged(path: Path, data: DataSettings, labelled: bool) -> Iterator[Example]:
    read = _from_json if is_json(path) else _from_conll
    for index, (place, words, tags) in enumerate(read(path, data, labelled)):
        yield Example(str(index), tuple(map(sys.intern, words)), tags if labelled else None, place)


def _tag(tag: Any, place: str) -> str:
    if not isinstance(tag, str) or not TAG.fullmatch(tag):
        raise UserError(f"{place}: {repr(tag)[:40]} is not a tag. Write each as O, B-kind or I-kind.")
    return sys.intern(tag)


def _from_json(path: Path, data: DataSettings, labelled: bool) -> Iterator[Sentence]:
    columns = [Column.of(data, "text", ("tokens", "words"))]
    columns += [Column.of(data, "label", ("tags", "ner_tags", "labels"))] * labelled
    for place, cells in read_table(path, columns, data).rows:
        words, tags = cells["text"], cells.get("label", [])
        if not (isinstance(words, list) and words and all(isinstance(word, str) for word in words)):
            raise UserError(f"{place}: the words should be a list of strings, and not an empty one.")
        if labelled and not (isinstance(tags, list) and len(tags) == len(words)):
            raise UserError(f"{place}: the tags should be a list with one for each of the {len(words)} words.")
        yield place, [" ".join(word.split()) for word in words], [_tag(tag, place) for tag in tags]


def _from_conll(path: Path, data: DataSettings, labelled: bool) -> Iterator[Sentence]:
    """A line has a word first, or after its number, and its tag last."""
    word = int(all(_is_numbered(block, 2 + labelled) for _, block in _blocks(path, data)))
    for first, block in _blocks(path, data):
        words, tags = [], []
        for number, fields in enumerate(map(_fields, block), start=first):
            place = f"{path} line {number}"
            if labelled and len(fields) == 1:
                raise UserError(f"{place} should hold a word and its tag, with a tab or a space between them.")
            words.append(sys.intern(fields[word]))
            tags += [_tag(fields[-1], place)] if labelled else []
        yield f"{path} line {first}", words, tags


def _fields(line: str) -> list[str]:
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line)


def _is_numbered(lines: list[str], least_fields: int) -> bool:
    return any(
        all(
            len(fields) >= least_fields and fields[0] == str(number)
            for number, fields in enumerate(map(_fields, lines), start)
        )
        for start in (0, 1)
    )


def _blocks(path: Path, data: DataSettings) -> Iterator[tuple[int, list[str]]]:
    """Each sentence's first line's number, and its lines. A blank line ends one."""
    block: list[str] = []
    for number, line in enumerate(chain(read_lines(path, data.encoding), [""]), start=1):
        line = line.strip(" \t\n")
        if not line.strip() or (line.startswith("-DOCSTART-") and _fields(line)[0] == "-DOCSTART-"):
            yield from [(number - len(block), block)] if block else []
            block = []
        elif block or not line.startswith("# ") or TAG.fullmatch(_fields(line)[-1]):  # else it is a comment
            block.append(sys.intern(line))  # a text of millions of words has few distinct lines
