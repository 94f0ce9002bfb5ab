"""Reading tagged words: CoNLL's columns, or JSON Lines with a list of words and a list of tags."""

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
    """A line has a word first and its tag last. A blank one ends the sentence."""
    sentence: Sentence | None = None
    for number, line in enumerate([*read_lines(path, data.encoding), ""], start=1):
        place, line = f"{path} line {number}", line.strip(" \t\n")
        fields = [field.strip(" ") for field in line.split("\t" if "\t" in line else " ")]
        if not line.strip() or fields[0] == "-DOCSTART-":
            yield from [sentence] if sentence else []
            sentence = None
        elif sentence or not line.startswith("# ") or TAG.fullmatch(fields[-1]):  # else it is a comment
            if labelled and len(fields) == 1:
                raise UserError(f"{place} should hold a word and its tag, with a tab or a space between them.")
            sentence = sentence or (place, [], [])
            sentence[1].append(fields[0])
            sentence[2].append(_tag(fields[-1], place) if labelled else "O")
