"""The ways in which files spell entity tags. Each is read as O, or as a role and a kind, as in B-PER."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from megabpdec.finetune.tasks.base import BadExample

ROLE_FIRST = re.compile(r"(?P<role>[BIMESLUbimeslu])[-_](?P<kind>.+)")
ROLE_LAST = re.compile(r"(?P<kind>\w[\w.-]*)[-_](?P<role>[BIMES])")
ROLE_ALONE = re.compile(r"[BIMESLU]")
KIND_ALONE = re.compile(r"[^\W\d_][\w./-]*")


class TagStyle(Enum):
    """A file keeps to one style. The values are for messages."""

    FULL = "O, B-kind or I-kind"
    ROLE = "O, B or I"
    KIND = "O or a kind's name"  # IO tags: neighbouring words of one kind are one entity


class Tag(NamedTuple):
    text: str  # in the usual spelling
    style: TagStyle | None  # None for O, which every style has

    @property
    def kind(self) -> str:
        return self.text[2:]


@lru_cache(maxsize=4096)
def as_tag(cell: str) -> Tag | None:
    """What the cell would mean as a tag. Most words could be a kind's name."""
    if cell in ("O", "o"):
        return Tag("O", None)
    if match := ROLE_FIRST.fullmatch(cell) or ROLE_LAST.fullmatch(cell):
        return Tag(f"{match['role'].upper()}-{match['kind']}", TagStyle.FULL)
    if ROLE_ALONE.fullmatch(cell):
        return Tag(cell, TagStyle.ROLE)
    return Tag(f"I-{cell}", TagStyle.KIND) if KIND_ALONE.fullmatch(cell) else None


def is_clearly_tag(cell: str) -> bool:
    tag = as_tag(cell)
    return tag is not None and tag.style is not TagStyle.KIND


def style_of(cells: Iterable[str]) -> TagStyle:
    """The style of most of the tags. Names count as kinds only beside an O, since parts of speech look the same."""
    styles = Counter(tag.style for tag in map(as_tag, cells) if tag)
    return max((style for style in TagStyle if style is not TagStyle.KIND or styles[None]), key=styles.__getitem__)


class TagParser:
    """Reads the tags of one file, all of which it is shown first. `names` gives the tag for each number."""

    def __init__(self, cells: Iterable[Any], names: Sequence[str]) -> None:
        self.names = names
        texts = names or [cell.strip() for cell in cells if isinstance(cell, str)]
        self.style = style_of(texts)
        kinds = Counter(tag.kind for tag in map(as_tag, texts) if tag and tag.style is self.style)
        self.usual_spellings = {_folded(kind): kind for kind, _ in reversed(kinds.most_common())}

    def parse(self, cell: Any) -> str:
        spelling = str(cell).strip()
        if spelling.isdecimal():
            if not self.names:
                raise BadExample("its tags are numbers. Name them in order from 0, as in data.tags=O,B-PER,I-PER")
            if int(spelling) >= len(self.names):
                raise BadExample(f"the tag {spelling} has no name: data.tags names only 0 to {len(self.names) - 1}")
            cell = self.names[int(spelling)]
        tag = as_tag(cell.strip()) if isinstance(cell, str) else None
        if tag is None or tag.style not in (None, self.style):
            raise BadExample(f"the tag {repr(cell)[:40]} is not {self.style.value}")
        usual = self.usual_spellings.get(_folded(tag.kind), tag.kind)
        if tag.style and tag.kind != usual:
            raise BadExample(f"the kinds {tag.kind[:40]!r} and {usual[:40]!r} differ only in case or a full stop")
        return tag.text


def _folded(kind: str) -> str:
    return kind.casefold().rstrip(".")
