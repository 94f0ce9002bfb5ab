"""Reads CoNLL files: a word on each line, with its tag among any other columns, and a blank line after each sentence.

Datasets differ in their columns, so the word's and the tag's are found from what the columns hold.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.tags import ROLE_ALONE, Tag, as_tag, is_clearly_tag
from megabpdec.readers.labelled import read_lines
from megabpdec.readers.records import SkipRecord

log = logging.getLogger(__name__)

Columns = Sequence[Sequence[str]]

DOCUMENT_START = "-DOCSTART-"
PHRASES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "NC", "VC", "PC"}  # CoNLL-2003's usual syntactic chunks
NUMBERING = re.compile(r"(\d+([.:-]\d+)*)?")  # a word's number or offsets, or nothing
SPREADSHEET_QUOTES = re.compile(r'"([^"]*(?:""|,)(?:""|[^"])*)"')  # around a word that holds a quote or a comma
LANGUAGE_PREFIX = re.compile(r"([a-z]{2,3}|simple)(-[a-z]+)*:.")  # WikiANN writes every word as in en:London


@dataclass
class TaggedSentence:
    """A sentence as its file has it."""

    location: str
    words: list[str] = field(default_factory=list)
    tags: list[Any] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)  # of each word, if the words have lines of their own
    problem: str = ""

    def add(self, path: Path, line: int, word: str, tag: str | None, problem: str) -> None:
        self.words.append(word)
        self.tags.append(tag)
        self.line_numbers.append(line)
        if problem and not self.problem:
            self.location, self.problem = f"{path} line {line}", problem


class _Line(NamedTuple):
    text: str
    fields: tuple[str, ...]  # none if the line ends a sentence
    problem: str = ""


class _Layout(NamedTuple):
    columns: Columns  # the fields of the lines that have the usual number of them
    word: int
    tag: int | None  # None in a test file, whose tags are not read
    has_one_tag_column: bool


def read_conll(path: Path, data: DataSettings, labelled: bool) -> list[TaggedSentence]:
    split = cache(_split)  # a text of millions of words has few distinct lines
    lines = [split(record.content) for record in read_lines(path, data.encoding)]
    if not any(line.fields for line in lines):
        return []
    layout = _find_layout(path, lines, data, labelled)
    sentences = []
    for block in _blocks(lines, layout):
        sentences.append(TaggedSentence(f"{path} line {block[0][0]}"))
        for number, line in block:
            word, tag, problem = _word_and_tag(line, layout)
            sentences[-1].add(path, number, unquoted(word, data), tag, problem)
    if all(LANGUAGE_PREFIX.match(word) for word in layout.columns[layout.word]):
        log.info(f"{path}: the language's code before every word is left out.")
        for sentence in sentences:
            sentence.words = [word.partition(":")[2] for word in sentence.words]
    return sentences


def unquoted(word: str, data: DataSettings) -> str:
    quoted = SPREADSHEET_QUOTES.fullmatch(word)
    return quoted[1].replace('""', '"') if quoted and data.quotes != "literal" else word


def _split(text: str | SkipRecord) -> _Line:
    if isinstance(text, SkipRecord):
        return _Line("", ("\N{REPLACEMENT CHARACTER}",), text.problem)
    text = text.rstrip(" \t")
    fields = [cell.strip(" ") for cell in text.split("\t")] if "\t" in text else re.split(" +", text.lstrip(" "))
    return _Line(text, () if not text.strip() or DOCUMENT_START in fields else tuple(fields))


def _find_layout(path: Path, lines: Sequence[_Line], data: DataSettings, labelled: bool) -> _Layout:
    rows = [line.fields for line in lines if line.fields]
    rows = [row for row in rows if not row[0].startswith("#")] or rows  # comments are told from words later
    widths = Counter(map(len, rows))
    width = max(sorted(widths), key=widths.__getitem__)
    rows = [row for row in rows if len(row) == width]
    columns = [[row[index] for row in rows] for index in range(width)]

    word = _chosen_column(path, columns, "data.text", data.text)
    tagged = [index for index in range(width) if index != word and _holds_tags(columns[index])]
    if len(tagged) > 1:
        tagged = [index for index in tagged if index > 0]  # the words may happen to be I and O
    tag = _chosen_column(path, columns, "data.label", data.label) if labelled else None
    if labelled and tag is None:
        tag = _tag_column(path, columns, tagged)
    if word is None:
        word = _word_column(path, columns, [index for index in range(width) if index not in (tag, *tagged)])
    tags = "" if tag is None else f" and the tags from column {tag + 1}"
    log.info(f"{path}: the words are read from column {word + 1}{tags}.")
    return _Layout(columns, word, tag, len(tagged) <= 1)


def _mostly(flags: Iterable[bool]) -> bool:
    counts = Counter(flags)
    return counts[True] > counts[False]


def _holds_tags(cells: Sequence[str]) -> bool:
    """Only B, I, E or S, with no O, is a Chinese text's word boundaries, or the word I."""
    return _mostly(map(is_clearly_tag, cells)) and not all(map(ROLE_ALONE.fullmatch, cells))


def _chosen_column(path: Path, columns: Columns, setting: str, choice: str | None) -> int | None:
    if not choice:
        return None
    if not choice.isdecimal():  # `evaluate` may have inherited the name from a file of another format
        log.warning(f"{setting}={choice} has no effect on {path}, which has no header. Give a column's number.")
        return None
    if not 1 <= int(choice) <= len(columns):
        raise UserError(f"{path} has no column {choice}: its columns are 1 to {len(columns)}. Correct {setting}.")
    return int(choice) - 1


def _ask_for_column(path: Path, columns: Columns, candidates: Sequence[int], setting: str, what: str) -> UserError:
    shown = {index: ", ".join(cell[:20] for cell in list(dict.fromkeys(columns[index]))[:3]) for index in candidates}
    choices = " or ".join(f"{setting}={index + 1} ({cells})" for index, cells in shown.items())
    return UserError(f"{path}: several columns could hold the {what}. Choose {choices}.")


def _tag_column(path: Path, columns: Columns, candidates: Sequence[int]) -> int:
    """The column with the outermost named entities, or else the last."""
    distinct = {tuple(columns[index]): index for index in candidates}.values()
    entities = {index: _entity_tags(columns[index]) for index in distinct}
    named = [index for index in distinct if not _mostly(tag.kind in PHRASES for tag in entities[index].values())]
    filled = [index for index in named if entities[index]] or named[-1:]
    outer = [index for index in filled if not any(_is_nested(entities[index], entities[other]) for other in filled)]
    if len(outer) > 1:
        raise _ask_for_column(path, columns, outer, "data.label", "tags")
    return outer[0] if outer else len(columns) - 1


def _entity_tags(cells: Sequence[str]) -> dict[int, Tag]:
    """The tag of each row that is inside an entity."""
    return {row: tag for row, tag in enumerate(map(as_tag, cells)) if tag and tag.text != "O"}


def _is_nested(inner: dict[int, Tag], outer: dict[int, Tag]) -> bool:
    """Whether `inner` marks other entities within those of `outer`, with some of the same kinds, as GermEval does."""
    shared_kinds = {tag.kind for tag in inner.values()} & {tag.kind for tag in outer.values()}
    return inner.keys() < outer.keys() and bool(shared_kinds) and not inner.items() <= outer.items()


def _word_column(path: Path, columns: Columns, candidates: Sequence[int]) -> int:
    """The first column that doesn't number the words."""
    left = [index for index in candidates if not all(map(NUMBERING.fullmatch, columns[index]))]
    first = next(iter(left or candidates), 0)
    repeats = _mostly(one == other for one, other in pairwise(columns[first]))
    is_sentence_id = repeats and any(len(set(columns[index])) > len(set(columns[first])) for index in left)
    is_word_id = all(cell[-1:].isdigit() for cell in columns[first])
    if len(left) > 1 and (is_sentence_id or is_word_id):
        raise _ask_for_column(path, columns, left, "data.text", "words")
    return first


def _blocks(lines: Sequence[_Line], layout: _Layout) -> Iterator[list[tuple[int, _Line]]]:
    """Each sentence's numbered lines, without the comments before it."""
    last_fields = set(layout.columns[-1])

    def is_comment(line: _Line) -> bool:
        """A hashtag, or the word #, has the same columns as any other word, or else only a tag."""
        if not line.text.startswith("#"):
            return False
        if layout.word > 0:
            return True
        if len(line.fields) != len(layout.columns):
            return [is_clearly_tag(cell) for cell in line.fields[1:] if cell] != [True]
        ends_like_others = line.fields[-1] in last_fields or is_clearly_tag(line.fields[-1])
        return line.text.lstrip("#").startswith(" ") and not ends_like_others

    for is_sentence, group in groupby(enumerate(lines, start=1), lambda numbered: bool(numbered[1].fields)):
        block = list(group)
        start = next((index for index, (_, line) in enumerate(block) if not is_comment(line)), None)
        if is_sentence and start is not None:
            yield block[start:]


def _word_and_tag(line: _Line, layout: _Layout) -> tuple[str, str | None, str]:
    """Also returns the line's problem. A line may lack columns, or have more tabs, if its tag is still plain to see."""
    fields, width = line.fields, len(layout.columns)
    if line.text.startswith(" ") and len(fields) == width - 1:  # the word is a space
        fields = (" ", *fields)
    word = fields[min(layout.word, len(fields) - 1)]
    if len(fields) > width and "\t" not in line.text:
        return word, None, f"it has {len(fields)} fields, and most lines {width}. If its word holds spaces, use tabs"
    if layout.tag is None:
        return word, None, line.problem
    if len(fields) == width and layout.tag != layout.word:
        return word, fields[layout.tag], ""
    tags = [cell for cell in fields[layout.word + 1 :] if is_clearly_tag(cell)]
    if len(tags) == 1 and layout.has_one_tag_column:
        return word, tags[0], ""
    problem = f"it should hold a word and its tag, in {max(width, 2)} fields with tabs or spaces between them"
    return word, None, line.problem or problem
