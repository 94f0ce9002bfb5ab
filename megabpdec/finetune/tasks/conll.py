"""Reads CoNLL files: a word on each line, with its tag among any other columns, and a blank line after each sentence.

Datasets differ in their columns, so the word's and the tag's are found from what the columns hold.
"""

import csv
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.tags import NUMBER, TagStyle, as_tag, is_clearly_tag, style_of
from megabpdec.readers import named_format
from megabpdec.readers.delimited import MAX_HEADER_LINE
from megabpdec.readers.files import read_lines
from megabpdec.readers.records import SkipRecord, find_key

log = logging.getLogger(__name__)

Fields = tuple[str, ...]

# The names that a header may give the columns, best first.
WORD_NAMES = ("tokens", "token", "words", "word", "form", "text")
TAG_NAMES = ("ner_tags", "ner_tag", "ner", "ne", "entity", "tags", "tag", "labels", "label")
SENTENCE_NAMES = ("sentence_id", "sent_id", "sentence #", "sentence")
OTHER_NAMES = ("id", "index", "lemma", "pos", "chunk")

PHRASES = {"NP", "VP", "PP", "NC", "VC", "PC"}  # the commonest kinds in CoNLL-2003's columns of syntactic chunks
NEARLY_ALL = 0.9  # a few bad lines must not change how a column is read
QUOTED_FIELD = re.compile(r'(?<!\S)"((?:[^"\t]|"")*+)"(?!\S)')
METADATA = re.compile(r"# \S+ = ")
LANGUAGE_PREFIX = re.compile(r"([a-z]{2,3}|simple)(-[a-z]+)*:(?=.)")  # WikiANN writes every word as in en:London


@dataclass
class TaggedSentence:
    """A sentence as its file has it."""

    location: str
    words: list[str] = field(default_factory=list)
    tags: list[Any] = field(default_factory=list)
    problem: str = ""
    line_numbers: Sequence[int] = ()  # of each word, in a CoNLL file


def read_conll(path: Path, data: DataSettings, labelled: bool) -> list[TaggedSentence]:
    file = _ConllFile(path, data)
    if not file.rows:
        return []
    layout = _find_layout(file, data, labelled)
    sentences = [_sentence(file, layout, numbers, labelled) for numbers in _sentence_lines(file, layout)]
    _warn_of_uneven_lines(file, layout, sentences)
    _remove_language_prefix(path, sentences)
    return sentences


class _ConllFile:
    """A file's lines, split into fields. Its header, and any title above that, become blank lines."""

    def __init__(self, path: Path, data: DataSettings) -> None:
        self.path = path
        self.lines = [""]  # so that a line's index is its number
        self.problems: dict[int, str] = {}
        for number, _, line in read_lines(path, data.encoding):
            if isinstance(line, SkipRecord):
                self.problems[number], line = line.problem, "\N{REPLACEMENT CHARACTER}"
            self.lines.append(sys.intern(line))  # a text of millions of words has few distinct lines
        self.separator = self._find_separator()
        self.is_quoted = data.quotes == "csv" or (data.quotes == "auto" and self._has_csv_quotes())
        self.fields = list(map(cache(self._split), self.lines))
        self.header = self._take_header(data)

        rows = list(filter(None, self.fields))
        rows = [row for row in rows if not row[0].startswith("#")] or rows  # comments are told from words later
        widths = Counter(map(len, rows))
        self.width = max(sorted(widths), key=widths.__getitem__, default=0)  # the usual number of fields
        self.rows = [row for row in rows if len(row) == self.width]
        self.is_mostly_even = len(self.rows) >= len(rows) / 2

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def is_split_at_spaces(self, number: int) -> bool:
        return not self.separator and "\t" not in self.lines[number].rstrip()

    def _find_separator(self) -> str:
        """The separator of a CSV file, or "" for tabs or spaces."""
        top = list(islice((line for line in self.lines if line.strip() and not line.startswith("#")), 1000))
        in_most = [mark for mark in "\t ;,|" if sum(mark in line for line in top) > len(top) / 2]
        if "\t" in in_most or (" " in in_most and named_format(self.path) != "csv"):
            return ""
        return next((mark for mark in in_most if mark != " "), "")

    def _has_csv_quotes(self) -> bool:
        """A quotation mark is usually a word. Spreadsheets put them only around whole fields that need them."""
        text = "\n".join(line for line in set(self.lines) if '"' in line and not line.startswith("#"))
        needs_quotes = any(re.search(r'[",;]|^O$', inside) for inside in QUOTED_FIELD.findall(text))
        return bool(self.separator) or (needs_quotes and '"' not in QUOTED_FIELD.sub("", text))

    def _split(self, line: str) -> Fields:
        """A line that ends a sentence has no fields."""
        line = line.rstrip(" \t")
        separator = self.separator or ("\t" if "\t" in line else " ")
        if self.is_quoted and len(line) < csv.field_size_limit():
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            fields = line.split(separator)
        fields = [text.strip(" ") for text in fields if text or separator != " "]
        while fields and not fields[-1].strip():
            fields.pop()
        return () if "-DOCSTART-" in fields else tuple(fields)

    def _take_header(self, data: DataSettings) -> Fields:
        """The first line that names two columns, or one that a setting names, unless a tag comes first."""
        chosen = [name for name in (data.text, data.label) if name and not NUMBER.fullmatch(name)]
        shapes = set()  # of the lines above, which are a title only if they are split differently
        for number, fields in enumerate(self.fields[: MAX_HEADER_LINE + 1]):
            shape = (len(fields), self.is_split_at_spaces(number))
            if any(map(is_clearly_tag, fields[1:])):
                break
            if shape in shapes or self.lines[number].startswith("# "):
                continue
            known = {_named_column(fields, [name]) for name in WORD_NAMES + TAG_NAMES + SENTENCE_NAMES + OTHER_NAMES}
            if len(known - {None}) > 1 or _named_column(fields, chosen) is not None:
                self.fields = [() if at < number or row == fields else row for at, row in enumerate(self.fields)]
                return fields
            shapes.add(shape)
        return ()


@dataclass(frozen=True)
class _Layout:
    """The index of each column that is read."""

    word: int
    tag: int | None  # a test file may have none
    sentence: int | None  # a table may number its sentences, in place of blank lines
    num_tag_columns: int


def _find_layout(file: _ConllFile, data: DataSettings, labelled: bool) -> _Layout:
    word = _chosen_column(file, "data.text", data.text)
    tagged = [index for index in range(file.width) if index != word and _holds_tags(file.column(index))]
    if len(tagged) > 1 or file.width == 1:
        tagged = [index for index in tagged if index > 0]  # the words may happen to be I and O
    if labelled:
        tag = _chosen_column(file, "data.label", data.label)
        tag = _tag_column(file, tagged) if tag is None else tag
    elif not (tagged or file.is_mostly_even):
        raise UserError(f"{file.path} seems to hold running text. Put each word on a line of its own.")
    else:
        tag = tagged[-1] if tagged else None
    sentence = _named_column(file.header, SENTENCE_NAMES)
    if word is None:
        word = _word_column(file, [index for index in range(file.width) if index not in (tag, sentence, *tagged)])
    if word == tag:
        raise UserError(f"{file.path}: column {word + 1} can't hold both words and tags. Set data.text and data.label.")
    tags = f" and the tags from column {tag + 1}" if labelled and tag is not None else ""
    log.info(f"{file.path}: the words are read from column {word + 1}{tags}.")
    if _has_no_letters(file.column(word)):
        log.warning(f"{file.path}: column {word + 1} is read as the words, but has hardly a letter. Check data.text.")
    return _Layout(word, tag, None if sentence == word else sentence, len(tagged))


def _named_column(header: Fields, names: Sequence[str]) -> int | None:
    found = (find_key(header, name) for name in names)
    return next((header.index(name) for name in found if name is not None), None)


def _chosen_column(file: _ConllFile, setting: str, choice: str | None) -> int | None:
    if not choice:
        return None
    is_number = NUMBER.fullmatch(choice)
    if not (is_number or file.header):  # `evaluate` may have inherited the name from a file of another format
        log.warning(f"{setting}={choice} has no effect on {file.path}, which has no header. Give a column's number.")
        return None
    index = int(choice) - 1 if is_number else _named_column(file.header, [choice])
    if index is None or not 0 <= index < file.width:
        have = f"its columns are 1 to {file.width}, as in {file.header or file.rows[0]}"
        raise UserError(f"{file.path} has no column {choice}: {have}. Correct {setting}.")
    return index


def _holds_tags(cells: Sequence[str]) -> bool:
    return sum(map(is_clearly_tag, cells)) > len(cells) / 2


def _tag_column(file: _ConllFile, candidates: list[int]) -> int:
    """Of the columns that hold tags, the one with the outermost named entities."""
    named = _named_column(file.header, TAG_NAMES)
    if named in candidates:
        return named
    kinds = {index: _kinds(file.column(index)) for index in candidates}
    left = [index for index in candidates if not _are_chunks(kinds[index])]
    if not left:  # the tags may be numbers or names. If they aren't, each line's problem is listed
        return max(file.width - 1, 1) if named is None else named
    left = [index for index in left if any(kind is not None for kind in kinds[index])] or left[-1:]
    left = [index for index in left if style_of(file.column(index)) is TagStyle.FULL] or left
    left = [index for index in left if not any(_is_nested(kinds[index], kinds[other]) for other in left)]
    if any(file.column(index) != file.column(left[0]) for index in left):
        row = next(row for row in file.rows if len({row[index] for index in left}) > 1)
        choices = " or ".join(f"data.label={index + 1} ({row[index][:40]})" for index in left)
        raise UserError(f"{file.path} line {file.fields.index(row)}: several columns hold tags. Choose {choices}.")
    return left[0]


def _kinds(cells: Sequence[str]) -> list[str | None]:
    """The kind of entity at each word, or None outside entities."""
    return [tag.kind if tag and tag.style else None for tag in map(as_tag, cells)]


def _are_chunks(kinds: Sequence[str | None]) -> bool:
    return sum(kind in PHRASES for kind in kinds) > sum(kind is not None for kind in kinds) / 2


def _is_nested(inner: Sequence[str | None], outer: Sequence[str | None]) -> bool:
    """Whether `inner` marks a few entities within those of `outer`, with some of the same kinds, as GermEval does."""
    around = [outside for inside, outside in zip(inner, outer, strict=True) if inside is not None]
    is_inside = around.count(None) <= (1 - NEARLY_ALL) * len(around)
    is_rarer = len(around) <= (len(outer) - outer.count(None)) / 2
    return is_inside and is_rarer and bool(set(inner) & set(outer) - {None})


def _word_column(file: _ConllFile, candidates: list[int]) -> int:
    """The first of the columns that doesn't number the words, or name their sentence or document."""
    neighbours = [pair for pair in pairwise(file.fields[:10_000]) if len(pair[0]) == len(pair[1]) == file.width]

    def is_id(index: int) -> bool:
        repeats = sum(one[index] == other[index] for one, other in neighbours)
        return _has_no_letters(file.column(index)) or repeats > max(1, 0.75 * len(neighbours))

    left = [index for index in candidates if not is_id(index)] or candidates or [0]
    named = _named_column(file.header, WORD_NAMES)
    if named in left:
        return named
    if len(left) > 1 and all(cell[-1:].isdigit() for cell in file.column(left[0])):  # ids such as t1, or words
        choices = " or ".join(f"data.text={index + 1} ({file.rows[0][index][:40]})" for index in left)
        raise UserError(f"{file.path}: several columns could hold the words. Choose {choices}.")
    return left[0]


def _has_no_letters(cells: Sequence[str]) -> bool:
    return sum(not any(map(str.isalpha, cell)) for cell in cells) > NEARLY_ALL * len(cells)


def _sentence_lines(file: _ConllFile, layout: _Layout) -> Iterator[list[int]]:
    """The numbers of the lines that hold each sentence's words."""
    telling = file.width - 1 if layout.tag is None else min(layout.tag, file.width - 1)
    usual_cells = set(file.column(telling))

    def is_comment(number: int, starts_sentence: bool) -> bool:
        """A line that starts with # holds a word if it is like the other lines, as that of a hashtag is."""
        line, fields = file.lines[number], file.fields[number]
        is_word = len(fields) == file.width and layout.word == 0
        if is_word and re.match("#+ ", line):
            is_word = fields[telling] in usual_cells or is_clearly_tag(fields[telling])
        return not is_word and (starts_sentence or layout.word > 0 or bool(METADATA.match(line)))

    numbers: list[int] = []
    sentence_id = ""
    for number, fields in enumerate(file.fields):
        new_id = "" if layout.sentence is None else "".join(fields[layout.sentence : layout.sentence + 1])
        if numbers and (not fields or new_id not in ("", sentence_id)):
            yield numbers
            numbers = []
        sentence_id = new_id or sentence_id
        if fields and not (fields[0].startswith("#") and is_comment(number, starts_sentence=not numbers)):
            numbers.append(number)
    if numbers:
        yield numbers


def _sentence(file: _ConllFile, layout: _Layout, numbers: list[int], labelled: bool) -> TaggedSentence:
    sentence = TaggedSentence(f"{file.path} line {numbers[0]}", line_numbers=numbers)
    # Files with different columns may have been joined. Their words are still first, and their tags last.
    is_even = len(numbers) > 1 and len({len(file.fields[number]) for number in numbers}) == 1
    has_outer_columns = (
        is_even and (layout.word, layout.tag) == (0, file.width - 1) and len(file.fields[numbers[0]]) > 1
    )
    for number in numbers:
        fields = file.fields[number]
        word, tag = (fields[0], fields[-1]) if has_outer_columns else _word_and_tag(file, layout, number)
        sentence.words.append(word)
        sentence.tags.append(tag)
        problem = file.problems.get(number, "")
        if labelled and tag is None and not problem:
            problem = f"it should hold a word and its tag, among {max(file.width, 2)} fields, but it has {len(fields)}"
        if problem and not sentence.problem:
            sentence.location, sentence.problem = f"{file.path} line {number}", problem
    return sentence


def _word_and_tag(file: _ConllFile, layout: _Layout, number: int) -> tuple[str, str | None]:
    """The tag is None if the line has none, or has lost a field so that another column could be taken for it."""
    fields, word = file.fields[number], layout.word
    surplus = len(fields) - file.width
    if surplus and file.is_split_at_spaces(number):
        if surplus > 0:  # the word holds spaces
            fields = (*fields[:word], " ".join(fields[word : word + surplus + 1]), *fields[word + surplus + 1 :])
        elif surplus == -1 and word == 0 and file.lines[number].startswith(" "):  # the word is a space
            fields = (" ", *fields)
    elif surplus > 0:
        fields = tuple(filter(None, fields))  # tabs that only align the columns
    text = fields[min(word, len(fields) - 1)]
    if layout.tag is None or (len(fields) < file.width and layout.num_tag_columns > 1):
        return text, None
    # Where a line has other columns than the rest, its tag is as far from the start or from the end as usual.
    places = [at for at in (layout.tag, layout.tag + len(fields) - file.width) if 0 <= at < len(fields) and at != word]
    if len(fields) > file.width and layout.tag == file.width - 1:
        places.reverse()
    cells = [fields[at] for at in places]
    return text, next(filter(is_clearly_tag, cells), cells[0]) if cells and word < len(fields) else None


def _warn_of_uneven_lines(file: _ConllFile, layout: _Layout, sentences: Sequence[TaggedSentence]) -> None:
    """A word that holds the separator can't be told from an extra column. Notes may follow a tag and a tab."""
    is_tag_last = layout.tag == file.width - 1
    uneven = [
        (number, word)
        for sentence in sentences
        for number, word in zip(sentence.line_numbers, sentence.words, strict=True)
        if len(file.fields[number]) != file.width and (file.is_split_at_spaces(number) or is_tag_last)
        if word.strip() and not sentence.problem
    ]
    if uneven:
        number, word = uneven[0]
        log.warning(
            f"{file.path}: {len(uneven):,} lines don't have the usual {file.width} fields. In the first, line "
            f"{number}, the word is read as {word[:40]!r}. If that is wrong, give every line the same tabs."
        )


def _remove_language_prefix(path: Path, sentences: Sequence[TaggedSentence]) -> None:
    usable = [sentence for sentence in sentences if not sentence.problem]
    if usable and all(LANGUAGE_PREFIX.match(word) for sentence in usable for word in sentence.words):
        log.info(f"{path}: every word starts with a language's code, as in {usable[0].words[0]!r}. It is left out.")
        for sentence in usable:
            sentence.words = [word.partition(":")[2] for word in sentence.words]
