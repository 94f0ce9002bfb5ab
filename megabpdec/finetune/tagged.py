"""Reading tagged words: CoNLL's columns, or JSON Lines with a list of words and a list of tags."""

import re
from collections.abc import Iterator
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
        yield Example(str(index), tuple(words), tags if labelled else None, place)


def _tag(tag: Any, place: str) -> str:
    if not isinstance(tag, str) or not TAG.fullmatch(tag):
        raise UserError(f"{place}: {repr(tag)[:40]} is not a tag. Write each as O, B-kind or I-kind.")
    return tag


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
    blocks = list(_blocks(path, data))
    word = int(all(_is_numbered([fields for _, fields in block], 2 + labelled) for block in blocks))
    for block in blocks:
        if labelled and (short := [place for place, fields in block if len(fields) == 1]):
            raise UserError(f"{short[0]} should hold a word and its tag, with a tab or a space between them.")
        tags = [_tag(fields[-1], place) for place, fields in block if labelled]
        yield block[0][0], [fields[word] for _, fields in block], tags


def _is_numbered(lines: list[list[str]], least_fields: int) -> bool:
    firsts = [fields[0] for fields in lines if len(fields) >= least_fields]
    return any(firsts == [str(start + index) for index in range(len(lines))] for start in (0, 1))


def _blocks(path: Path, data: DataSettings) -> Iterator[list[tuple[str, list[str]]]]:
    """Each sentence's lines, as places and fields. A blank line ends one."""
    block: list[tuple[str, list[str]]] = []
    for number, line in enumerate([*read_lines(path, data.encoding), ""], start=1):
        line = line.strip(" \t\n")
        fields = [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line)
        if not line.strip() or fields[0] == "-DOCSTART-":
            yield from [block] if block else []
            block = []
        elif block or not line.startswith("# ") or TAG.fullmatch(fields[-1]):  # else it is a comment
            block.append((f"{path} line {number}", fields))
