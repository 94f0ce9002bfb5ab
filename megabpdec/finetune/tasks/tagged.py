"""Reads the examples of `ner`: from CoNLL, from a table with a word in each row, or from records of sentences."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import BadExample, TaskExample
from megabpdec.finetune.tasks.conll import DOCUMENT_START, TaggedSentence, read_conll, unquoted
from megabpdec.finetune.tasks.tags import TagParser, TagStyle, is_clearly_tag
from megabpdec.readers import named_format
from megabpdec.readers.delimited import TableDialect
from megabpdec.readers.labelled import read_lines, read_table
from megabpdec.readers.records import Column, SkipRecord, Table

log = logging.getLogger(__name__)

WORD_COLUMNS = ("tokens", "words", "token", "word", "text")
TAG_COLUMNS = ("tags", "ner_tags", "labels", "ner", "ner_tag", "tag", "label")
SENTENCE_COLUMNS = ("sentence_id", "sent_id", "sentence_idx", "sentence #", "sentence")
HIDDEN_TAG = -1  # Hugging Face datasets put it where the true tags are not public


def read_tagged(path: Path, data: DataSettings, labelled: bool) -> Iterator[TaskExample]:
    if named_format(path) in ("json", "jsonl", "parquet", "arrow"):
        sentences, stored_names = _read_records(path, data, labelled)
    elif _has_header(path, data):
        sentences, stored_names = _read_word_rows(path, data, labelled), ()
    else:
        sentences, stored_names = read_conll(path, data, labelled), ()
    parser = TagParser((tag for sentence in sentences for tag in sentence.tags), data.tags or stored_names)
    if labelled and parser.style is TagStyle.KIND:
        log.warning(f"{path}: the tags have no B- or I-, so neighbouring words with the same tag are one entity.")
    if labelled and data.tags and not any(str(tag).isdigit() for sentence in sentences for tag in sentence.tags):
        log.warning(f"data.tags has no effect on {path}, whose tags are not numbers.")

    for index, sentence in enumerate(sentences):
        example = TaskExample(str(index), tuple(sentence.words), None, sentence.location, sentence.problem)
        if labelled and example.is_usable and any(tag != HIDDEN_TAG for tag in sentence.tags):
            tags: list[str] = []
            try:
                for tag in sentence.tags:
                    tags.append(parser.parse(tag))
                example = example._replace(label=tags)
            except BadExample as error:
                location = f"{path} line {sentence.line_numbers[len(tags)]}" if sentence.line_numbers else None
                example = example._replace(location=location or sentence.location, problem=str(error))
        yield example


def _word_column(data: DataSettings) -> Column:
    return Column("text", [data.text] if data.text else WORD_COLUMNS, "data.text=NAME")


def _read_table(path: Path, data: DataSettings, labelled: bool, *more: Column) -> Table:
    columns = [_word_column(data), *more]
    if labelled:
        columns.append(Column("label", [data.label] if data.label else TAG_COLUMNS, "data.label=NAME"))
    table = read_table(path, columns, data.encoding, TableDialect(quotes=data.quotes))
    log.info(f"{path}: reading {list(table.names.values())}, of {list(table.header[:30])}.")
    return table


def _has_header(path: Path, data: DataSettings) -> bool:
    """Whether the first line names several columns, one of them the words', and is not a comment."""
    first = next((str(line) for _, _, line in read_lines(path, data.encoding) if str(line).strip()), "")
    cells = [] if first.startswith("# ") else [cell.strip(' "') for cell in re.split("[\t,;]", first)]
    return len(cells) > 1 and _word_column(data).find_in(cells) is not None and not any(map(is_clearly_tag, cells))


def _single_spaced(word: str) -> str:
    """A tab or a line break in a word would break the lines of the predictions."""
    return sys.intern(" ".join(word.split()))


def _read_word_rows(path: Path, data: DataSettings, labelled: bool) -> list[TaggedSentence]:
    """A blank row or a new sentence id starts a sentence."""
    table = _read_table(path, data, labelled, Column("sentence", SENTENCE_COLUMNS, "", is_required=False))
    sentences: list[TaggedSentence] = []
    sentence_id, is_new = "", True
    for line, _, cells in table.rows:
        problem = ""
        if isinstance(cells, SkipRecord):
            if not cells.problem:
                is_new = True
                continue
            problem, cells = cells.problem, {"text": "\N{REPLACEMENT CHARACTER}"}
        if cells["text"] == DOCUMENT_START:
            is_new = True
            continue
        if is_new or cells.get("sentence", "") not in ("", sentence_id):
            sentences.append(TaggedSentence(f"{path} line {line}"))
        sentence_id, is_new = cells.get("sentence") or sentence_id, False
        word = _single_spaced(unquoted(cells["text"], data))
        sentences[-1].add(path, line, word, cells.get("label"), problem)
    return sentences


def _read_records(path: Path, data: DataSettings, labelled: bool) -> tuple[list[TaggedSentence], Sequence[str]]:
    """The sentences, and the name of each numbered tag if the file stores those."""
    table = _read_table(path, data, labelled)
    sentences = []
    for number, _, cells in table.rows:
        sentence = TaggedSentence(f"{path} {table.unit} {number}")
        sentences.append(sentence)
        if isinstance(cells, SkipRecord):
            sentence.problem = cells.problem
        elif not (isinstance(cells["text"], list) and all(isinstance(word, str) for word in cells["text"])):
            sentence.problem = "the words should be a list of strings"
        else:
            sentence.words = [_single_spaced(word) for word in cells["text"]]
            tags = cells.get("label")
            if isinstance(tags, list) and len(tags) == len(sentence.words):
                sentence.tags = tags
            elif labelled:
                sentence.problem = f"the tags should be a list with one for each of the {len(sentence.words)} words"
    return sentences, table.class_names.get("label", ())
