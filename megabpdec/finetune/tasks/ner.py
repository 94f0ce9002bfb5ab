"""Named entities: a tag for each word, predicted at its first token, in windows if the text is long.

Reading tagged words: CoNLL's columns, or JSON Lines with a list of words and a list of tags.
"""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megabpdec.errors import UserError
from megabpdec.finetune.encoding import Encoder, Tokens
from megabpdec.finetune.readers import Column, is_json, read_lines, read_table
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import base as metrics
from megabpdec.finetune.tasks.base import Example, Row, Scores, TaskHead
from megabpdec.objectives.batch import NO_LABEL

log = logging.getLogger(__name__)


TAG = re.compile(r"O|[BIESLU]-.+")


class Entity(NamedTuple):
    kind: str
    first: int
    last: int


def entities_in(tags: Sequence[str]) -> set[Entity]:
    """As conlleval reads IOB1, IOB2 and IOBES (and here BILOU): an I- that continues nothing starts an entity."""
    found: list[Entity] = []
    open_kind = None
    for index, tag in enumerate(tags):
        role, kind = tag[0], tag[2:]
        if role in "IEL" and kind == open_kind:
            found[-1] = found[-1]._replace(last=index)
        elif role != "O":
            found.append(Entity(kind, index, index))
        open_kind = kind if role in "BI" else None
    return set(found)


def _as_iob2(tags: Sequence[str]) -> list[str]:
    written = ["O"] * len(tags)
    for kind, first, last in entities_in(tags):
        written[first : last + 1] = [f"B-{kind}", *[f"I-{kind}"] * (last - first)]
    return written


def _first_tokens(words: Sequence[str], tokens: Tokens) -> np.ndarray:
    """For each word, the index of its first token. It is -1 if the tokenizer drops the word."""
    lengths = np.array([len(word) for word in words])
    starts = np.cumsum(lengths + 1) - lengths - 1
    written = np.flatnonzero(tokens.is_written)
    following = np.searchsorted(tokens.ends[written], starts, side="right")
    is_in_word = np.append(tokens.starts[written], len(tokens.text))[following] < starts + lengths
    return np.where(is_in_word, np.append(written, -1)[following], -1)


class Entities(TaskHead):
    """An example's texts are its words. Its gold is their tags."""

    stock_class = "ForTokenClassification"
    suffix = ".conll"

    @classmethod
    def labels_in(cls, examples: Sequence[Example]) -> list[str]:
        kinds = sorted({tag[2:] for example in examples for tag in example.gold} - {""})
        return ["O", *(f"{role}-{kind}" for kind in kinds for role in "BI")]

    def unknown_labels(self, example: Example) -> list[str]:
        kinds = {label[2:] for label in self.labels}
        return [tag for tag in example.gold if tag[2:] not in kinds]

    def rows(self, examples: Sequence[Example], encoder: Encoder) -> Iterator[Row]:
        dropped = 0
        for index, example in enumerate(examples):
            # As running text, so that every kind of tokenizer sees the spaces that it was trained with.
            tokens = encoder.tokens(" ".join(example.texts))
            firsts = _first_tokens(example.texts, tokens)
            dropped += int((firsts < 0).sum())
            target = self._targets(example.gold or [], firsts, tokens)
            for window in encoder.windows(tokens, encoder.room(1)):
                inputs = encoder.join(tokens.ids[window.start : window.stop])
                placed = np.full(len(inputs.ids), NO_LABEL)
                placed[inputs.text_at :][: len(window.owned)] = np.where(
                    window.owned, target[window.start : window.stop], NO_LABEL
                )
                yield Row(index, inputs, placed, window)
        if dropped:
            log.warning(f"The tokenizer makes no token of {dropped:,} words, so they are predicted as O.")

    def _targets(self, tags: Sequence[str], firsts: np.ndarray, tokens: Tokens) -> np.ndarray:
        """A word's later tokens continue its entity, since stock pipelines read every token's tag."""
        numbers, target = {label: index for index, label in enumerate(self.labels)}, np.full(len(tokens.ids), NO_LABEL)
        stop = len(target)
        for first, tag in zip(firsts[::-1], reversed(_as_iob2(tags)), strict=False):
            if first >= 0:
                target[first:stop] = numbers.get(tag if tag == "O" else f"I{tag[1:]}", NO_LABEL)
                target[first], stop = numbers.get(tag, NO_LABEL), first
        return np.where(tokens.is_written, target, NO_LABEL)

    def weight(self, row: Row) -> int:
        return int((row.target != NO_LABEL).sum())

    def loss(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=NO_LABEL, reduction="sum")

    def decide(self, example: Example, outputs: Sequence[tuple[Row, np.ndarray]]) -> list[str]:
        owned = []  # the windows' own tokens follow one another
        for row, logits in outputs:
            assert row.window is not None
            tokens, best = row.window.tokens, logits[row.inputs.text_at :].argmax(axis=1)
            owned.append(best[np.flatnonzero(row.window.owned)])
        chosen = np.concatenate(owned).tolist()
        return [self.labels[chosen[first]] if first >= 0 else "O" for first in _first_tokens(example.texts, tokens)]

    def scores(self, golds: Sequence[list[str]], predictions: Sequence[list[str]]) -> Scores:
        return metrics.overlap(list(map(entities_in, golds)), list(map(entities_in, predictions)))

    def write(self, path: Path, examples: Sequence[Example], predictions: Sequence[list[str]]) -> None:
        with path.open("w", encoding="utf-8") as file:
            for example, tags in zip(examples, predictions, strict=True):
                file.writelines(f"{word}\t{tag}\n" for word, tag in zip(example.texts, tags, strict=True))
                file.write("\n")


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
