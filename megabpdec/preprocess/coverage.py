"""How much of a text a tokenizer loses, and why.

The measure is characters, not tokens, since one unknown token can stand for a whole protein or sentence. Cleaning
is no loss: spaces and invisible characters aren't counted, and a letter may change its case or drop a Latin accent.
"""

import logging
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

import numpy as np
import regex
import tokenizers
from tokenizers import models

from megabpdec.data.tokenizer_formats import unknown_token
from megabpdec.errors import UserError, first_line
from megabpdec.preprocess.pieces import bounded_pieces

log = logging.getLogger(__name__)

WARN_LOST = 0.01  # a share of the characters
MAX_CHECKED = 1_000_000  # characters that `check_lost_text` looks at
PIECE_LENGTH = 10_000  # characters

INVISIBLE = regex.compile(r"[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]")
LETTER = regex.compile(r"[\p{L}\p{M}\p{N}\p{Co}]")
# Uncased models drop these by design: accents, the optional vowel points of Hebrew and Arabic, and marks on symbols.
OPTIONAL_MARK = regex.compile(r"[\u0300-\u036f\u0483-\u0489\u0591-\u06ed\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff]")
MARK = regex.compile(r"\p{M}")
TATWEEL = "\u0640"  # stretches an Arabic word, and has no sound


class Cause(StrEnum):
    LONG_WORD = "long word"
    UNKNOWN_WORD = "unknown word"
    UNKNOWN = "unknown"
    DROPPED = "dropped"
    STRIPPED = "stripped"


EXPLANATIONS = {
    Cause.LONG_WORD: "words over WordPiece's limit of {} characters each become one unknown token",
    Cause.UNKNOWN_WORD: "whole words are not in its vocabulary",
    Cause.UNKNOWN: "its vocabulary lacks {}",
    Cause.DROPPED: "its vocabulary lacks {}, which it drops because it has no unknown token",
    Cause.STRIPPED: "its normalization strips {}",
}
CURE = "Use a tokenizer that covers this text. `megabpdec tokenizer` trains one, and its --kind bpe loses nothing."
STRIPPING_CURE = (
    "Use a cased tokenizer, or one with strip_accents set to false, or train one with `megabpdec tokenizer`."
)

Losses = Counter[tuple[Cause, str]]  # numbers of characters, by cause and by what is to blame, usually a character


@dataclass
class LostText:
    characters: int = 0  # that were measured
    losses: Losses = field(default_factory=Counter)

    @property
    def lost(self) -> int:
        return self.losses.total()

    @property
    def share(self) -> float:
        return self.lost / max(self.characters, 1)

    def add(self, other: Self) -> None:
        self.characters += other.characters
        self.losses.update(other.losses)

    def to_json(self) -> list[Any]:
        return [self.characters, list(self.losses.items())]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Self:
        characters, losses = saved
        return cls(characters, Counter({(Cause(cause), culprit): count for (cause, culprit), count in losses}))

    def describe(self, where: str) -> str:
        """The share that is lost, and its main causes."""
        groups: dict[tuple[Cause, str], Counter[str]] = defaultdict(Counter)
        for (cause, culprit), count in sorted(self.losses.items()):
            is_character = cause not in (Cause.LONG_WORD, Cause.UNKNOWN_WORD)
            groups[cause, _kind_of(culprit) if is_character else ""][culprit] = count
        causes: list[str] = []
        for (cause, kind), culprits in sorted(groups.items(), key=lambda group: -group[1].total())[:3]:
            if culprits.total() >= self.lost / 10 or not causes:
                examples = " ".join(_printable(culprit) for culprit, _ in culprits.most_common(5))
                causes.append(EXPLANATIONS[cause].format(f"{kind} such as {examples}" if kind else examples))
        counts = f"{self.lost:,} of {self.characters:,} characters"
        return f"The tokenizer loses {self.share:.1%} of {where} ({counts}): {'; '.join(causes)}."

    def error(self, where: str, cure: str | None = None, accept: str = "pass --max-lost ") -> UserError:
        stripped = sum(count for (cause, _), count in self.losses.items() if cause == Cause.STRIPPED)
        cure = cure or (STRIPPING_CURE if stripped > 0.9 * self.lost else CURE)
        enough = min(math.ceil(20 * self.share + 1) / 20, 1)
        return UserError(f"{self.describe(where)} {cure} To accept the loss, {accept}{enough:g}.")


def _kind_of(character: str) -> str:
    """Such as "Thai marks"."""
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    script = name.split()[0].title().replace("Cjk", "Chinese (Han)") if name else "unnamed"
    if category[0] == "M":
        return f"{script} marks"
    if category[0] == "L":
        return f"{script} characters"
    return {"N": "digits", "P": "punctuation", "S": "symbols or emoji"}.get(category[0], "non-standard characters")


def _printable(text: str) -> str:
    if not text.isprintable():
        return f"U+{ord(text[0]):04X}"
    return f"\u25cc{text}" if MARK.match(text) else text  # a mark needs something to sit on


def count_characters(texts: Sequence[str]) -> Counter[str]:
    """Many times quicker than `Counter` is on the text itself."""
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
    present = counts.nonzero()[0]
    return Counter(dict(zip(map(chr, present.tolist()), counts[present].tolist(), strict=True)))


class LossMeter:
    """Finds what a tokenizer loses, without tokenizing the text a second time.

    Each distinct character is tried once, to see whether it vanishes. Only text that gave an unknown token is then
    looked at more closely.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        token = unknown_token(backend)
        self.unknown_id = None if token is None else backend.model.token_to_id(token)
        self.seen: set[str] = set()
        self.invisible: set[str] = set()
        self.vanishing: dict[str, Cause] = {}
        self.tried_for_unknown: set[str] = set()
        self.unknown: set[str] = set()
        self.unknown_alone: set[str] = set()  # these don't take the rest of their word with them

    def measure(self, texts: Sequence[str]) -> LostText:
        measured = self.vanished(texts)
        for text in texts:
            measured.losses.update(self.became_unknown(text, self._encode(text).ids))
        return measured

    def vanished(self, texts: Sequence[str]) -> LostText:
        """Counts the characters, and those that leave no token."""
        counts = count_characters(texts)
        self._learn(set(counts))
        visible = counts.total() - sum(counts[character] for character in self.invisible.intersection(counts))
        gone = self.vanishing.keys() & counts.keys()
        return LostText(visible, Counter({(self.vanishing[each], each): counts[each] for each in gone}))

    def became_unknown(self, text: str, ids: Sequence[int]) -> Losses:
        """The characters of `text` that its unknown tokens stand for."""
        unknown_tokens = ids.count(self.unknown_id)
        if not unknown_tokens:
            return Counter()
        characters = set(text)
        self._learn(characters)
        self._try_for_unknown(characters)
        alone = {(Cause.UNKNOWN, each): text.count(each) for each in characters & self.unknown_alone}
        if sum(alone.values()) >= unknown_tokens:  # the usual case in unspaced text, where offsets would be dear
            return Counter(alone)

        losses: Losses = Counter()
        for start, end in self._unknown_spans(text):
            word = text[start:end].strip()
            lost = sum(character not in self.invisible and character not in self.vanishing for character in word)
            if lost and self.backend.token_to_id(word) != self.unknown_id:  # a corpus may itself say "<unk>"
                losses[self._blame(word)] += lost
        return losses

    def _blame(self, word: str) -> tuple[Cause, str]:
        limit = getattr(self.backend.model, "max_input_chars_per_word", math.inf)
        is_word_level = isinstance(self.backend.model, models.WordLevel)
        missing = [character for character in word if character in self.unknown]
        if len(self._normalize(word)) > limit and len(missing) < len(word) / 2:
            return Cause.LONG_WORD, str(limit)
        if missing and not is_word_level:
            return Cause.UNKNOWN, missing[0]
        return Cause.UNKNOWN_WORD, ""  # not the word, or the counts would grow with the corpus

    def _learn(self, characters: set[str]) -> None:
        for character in characters - self.seen:
            self.seen.add(character)
            if INVISIBLE.match(character):
                self.invisible.add(character)
            elif self._is_stripped(character):
                self.vanishing[character] = Cause.STRIPPED
            elif self._is_dropped(character):
                self.vanishing[character] = Cause.DROPPED

    def _is_stripped(self, character: str) -> bool:
        """Whether normalization or pre-tokenization removes a letter, or a mark that is a part of it, as in が."""
        if not LETTER.match(character) or character == TATWEEL or not _without_optional_marks(character):
            return False
        before, after = _without_optional_marks(character), _without_optional_marks(self._normalize(character))
        # Repeated, because a pre-tokenizer may keep only runs of some length, such as the codons of DNA.
        is_removed = not after.strip() or not self._words(12 * character)
        return is_removed or len(MARK.findall(after)) < len(MARK.findall(before))

    def _is_dropped(self, character: str) -> bool:
        """A BPE model with no unknown token skips what it lacks, which in byte-level BPE may be one of the bytes."""
        model = self.backend.model
        if not isinstance(model, models.BPE) or model.unk_token or self.backend.token_to_id(character) is not None:
            return False
        if not _without_optional_marks(character):  # normalization may join an accent to its letter
            return False
        word = "".join(self._words(character)).lstrip("\u0120\u2581")  # without a space that was put in front
        return sum(token.offsets[1] - token.offsets[0] for token in model.tokenize(word)) < len(word.encode())

    def _try_for_unknown(self, characters: set[str]) -> None:
        for character in characters - self.tried_for_unknown:
            self.tried_for_unknown.add(character)
            is_counted = character not in self.invisible and character not in self.vanishing
            if is_counted and self._unknown_spans(character):
                self.unknown.add(character)
                if self._unknown_spans(f"a{character}a") == [(1, 2)]:
                    self.unknown_alone.add(character)

    def _unknown_spans(self, text: str) -> list[tuple[int, int]]:
        """Several tokens share a span if one character was normalized to several."""
        encoding = self._encode(text)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return list(dict.fromkeys(span for token, span in tokens if token == self.unknown_id))

    def _encode(self, text: str) -> tokenizers.Encoding:
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except Exception as error:  # a model with no unknown token fails on the first text that needs one
            raise UserError(f"The tokenizer can't tokenize this text ({first_line(error)}). {CURE}") from None

    def _normalize(self, text: str) -> str:
        return text if self.backend.normalizer is None else str(self.backend.normalizer.normalize_str(text))

    def _words(self, text: str) -> list[str]:
        text, splitter = self._normalize(text), self.backend.pre_tokenizer
        return [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]


def _without_optional_marks(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text)
    return "".join(each for each in decomposed if not (MARK.match(each) and OPTIONAL_MARK.match(each)))


def check_lost_text(backend: tokenizers.Tokenizer, texts: Sequence[str], where: str, max_lost: float) -> None:
    """Stop if a fine-tuning model's tokenizer loses more than `max_lost` of the texts. Warn of a smaller loss."""
    pieces = [piece for text in dict.fromkeys(texts) for piece in bounded_pieces(text, PIECE_LENGTH)]
    step = 1 + sum(map(len, pieces)) // MAX_CHECKED
    measured = LossMeter(backend).measure(pieces[::step])
    where = where if step == 1 else f"a subset of {where}"
    if measured.share > max_lost:
        raise measured.error(where, "Choose a --model whose tokenizer covers this text.", "set data.max_lost=")
    if measured.share > WARN_LOST:
        log.warning("%s", measured.describe(where))
