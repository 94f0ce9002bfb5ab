"""How much of a text a tokenizer loses and why, and when that stops a job.

The measure is characters, not tokens, since one unknown token can stand for a whole protein or sentence. Cleaning
doesn't count: spaces and invisible characters may go, and a letter may change its case or drop a Latin accent.
"""

import logging
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import regex
import tokenizers
from tokenizers import models

from megabpdec.data.tokenizer_formats import unknown_id
from megabpdec.errors import UserError, first_line
from megabpdec.preprocess.sentences import bounded_pieces

log = logging.getLogger(__name__)

WARN_LOST = 0.01  # a share of the characters
# So many lost characters stop a job before a file's end. Fewer may be one foreign document at its start.
MIN_LOST_TO_STOP_EARLY = 1_000_000
MIN_LOST_IN_A_PART = 500  # characters of one file or shard. Fewer may be a quotation
MIN_LOST_PER_FILE = 10  # times the number of files, since thousands of documents always include a foreign one
MAX_CHECKED, PIECE_LENGTH = 1_000_000, 10_000  # characters of fine-tuning text, in all and at once

INVISIBLE = regex.compile(r"[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]")
LETTER = regex.compile(r"[\p{L}\p{M}\p{N}\p{Co}]")
MARK = regex.compile(r"\p{M}")
# Uncased models drop these by design: accents, the optional vowel points of Hebrew and Arabic, and marks on symbols.
OPTIONAL_MARK = regex.compile(r"(?=\p{M})[\u0300-\u06ff\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff]")

CURE = "Use a tokenizer that covers this text. `megabpdec tokenizer` trains one, and its --kind bpe loses nothing."

Cause = tuple[str, str]  # an explanation, and the character that is to blame, if one is


@dataclass
class LostText:
    characters: int = 0  # that were measured
    causes: Counter[Cause] = field(default_factory=Counter)  # how many each one lost

    @property
    def lost(self) -> int:
        return self.causes.total()

    @property
    def share(self) -> float:
        return self.lost / max(self.characters, 1)

    def add(self, other: Self) -> None:
        self.characters += other.characters
        self.causes.update(other.causes)

    def to_json(self) -> list[Any]:
        return [self.characters, list(self.causes.items())]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Self:
        characters, causes = saved
        return cls(characters, Counter({tuple(cause): count for cause, count in causes}))

    def describe(self, where: str) -> str:
        """The share that is lost, and its two main explanations."""
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for (explanation, character), count in sorted(self.causes.items()):
            groups[explanation][character] = count
        main = []
        for explanation in sorted(groups, key=lambda explanation: -groups[explanation].total())[:2]:
            examples = " ".join(character for character, _ in groups[explanation].most_common(5))
            main.append(f"{explanation} such as {examples}" if examples else explanation)
        counts = f"{self.lost:,} of {self.characters:,} characters"
        return f"The tokenizer loses {self.share:.1%} of {where} ({counts}): {'; '.join(main)}."


@cache
def _blaming(character: str, explanation: str) -> Cause:
    """Ends the explanation with the kind of character, such as "Thai marks"."""
    category, script = unicodedata.category(character)[0], unicodedata.name(character, "unnamed").split()[0].title()
    if category == "M":
        return f"{explanation} {script} marks", f"\u25cc{character}"  # on a dotted circle, to be seen
    kind = f"{script.replace('Cjk', 'Chinese')} characters" if category == "L" else "symbols"
    return f"{explanation} {kind}", character


def count_characters(texts: Sequence[str]) -> Counter[str]:
    """Many times quicker than `Counter` is on the text itself."""
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
    present = counts.nonzero()[0]
    return Counter(dict(zip(map(chr, present.tolist()), counts[present].tolist(), strict=True)))


class LostTextMeter:
    """Finds what a tokenizer loses, without tokenizing all the text a second time.

    Each distinct character is tried once, to see whether it vanishes. Only text that gave an unknown token is then
    looked at more closely.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.unknown_id = unknown_id(backend)
        self.why_it_vanishes = cache(self._why_it_vanishes)
        self.is_unknown = cache(lambda character: bool(self._unknown_words(character)))
        self.is_unknown_alone = cache(self._is_unknown_alone)
        self.reaches_the_model = cache(lambda each: not INVISIBLE.match(each) and not self.why_it_vanishes(each))

    def measure(self, texts: Sequence[str]) -> LostText:
        measured = self.vanished(texts)
        for text in texts:
            measured.causes.update(self.became_unknown(text, self._encode(text).ids))
        return measured

    def vanished(self, texts: Sequence[str]) -> LostText:
        """Counts the visible characters, and those that leave no token."""
        measured = LostText()
        for character, count in count_characters(texts).items():
            if not INVISIBLE.match(character):
                measured.characters += count
                if cause := self.why_it_vanishes(character):
                    measured.causes[cause] += count
        return measured

    def became_unknown(self, text: str, ids: Sequence[int]) -> Counter[Cause]:
        """The characters of `text` that its unknown tokens stand for."""
        if self.unknown_id not in ids:
            return Counter()
        alone = filter(self.is_unknown_alone, set(text))
        causes = Counter({_blaming(each, "its vocabulary lacks"): text.count(each) for each in alone})
        if causes.total() >= ids.count(self.unknown_id):  # the usual case in Chinese, where offsets would be slow
            return causes
        causes.clear()
        for word in self._unknown_words(text):
            causes[self._why_unknown(word)] += sum(map(self.reaches_the_model, word))
        return +causes

    def _why_unknown(self, word: str) -> Cause:
        missing = next(filter(self.is_unknown, word), None)
        if missing and not isinstance(self.backend.model, models.WordLevel):
            return _blaming(missing, "its vocabulary lacks")
        limit = getattr(self.backend.model, "max_input_chars_per_word", math.inf)
        if len(self._normalize(word)) > limit:
            return f"words over WordPiece's limit of {limit} characters each become one unknown token", ""
        return "whole words are not in its vocabulary", ""

    def _is_unknown_alone(self, character: str) -> bool:
        """Whether it is unknown without taking the rest of its word with it."""
        return self.reaches_the_model(character) and self._unknown_words(f"a{character}a") == [character]

    def _why_it_vanishes(self, character: str) -> Cause | None:
        before, after = _without_optional_marks(character), _without_optional_marks(self._normalize(character))
        if not before:
            return None
        # Repeated, because a pre-tokenizer may keep only runs of some length, such as the codons of DNA.
        words = self._words(12 * character)
        loses_a_mark = len(MARK.findall(after)) < len(MARK.findall(before))  # as when が becomes か
        if LETTER.match(character) and (loses_a_mark or not after.strip() or not words):
            return _blaming(character, "its normalization strips")

        # A BPE model with no unknown token skips what it lacks, which in byte-level BPE may be one of the bytes.
        model = self.backend.model
        if isinstance(model, models.BPE) and not model.unk_token and self.backend.token_to_id(character) is None:
            word = "".join(self._words(character)).lstrip("\u0120\u2581")  # without a space that was put in front
            if sum(token.offsets[1] - token.offsets[0] for token in model.tokenize(word)) < len(word.encode()):
                return _blaming(character, "it has no unknown token, so it drops")
        return None

    def _unknown_words(self, text: str) -> list[str]:
        """The text of each unknown token, except where the text itself says "<unk>"."""
        encoding = self._encode(text)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        spans = {span for token, span in tokens if token == self.unknown_id}  # one character may give several
        words = (text[start:end].strip() for start, end in spans)
        return [word for word in words if self.backend.token_to_id(word) != self.unknown_id]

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
    return OPTIONAL_MARK.sub("", unicodedata.normalize("NFKD", text))


@dataclass
class LostTextLimit:
    """Applies `--max-lost` to each file, and to all the text. It gets the chunks in the order of the input."""

    max_lost: float
    file_count: int
    total: LostText = field(default_factory=LostText)
    in_file: LostText = field(default_factory=LostText)
    file: str = ""

    def add(self, file: str, measured: LostText) -> None:
        if file != self.file:
            self.end_file()
            self.file, self.in_file = file, LostText()
        self.in_file.add(measured)
        self.total.add(measured)
        self._check(self.in_file, f"{file} so far", MIN_LOST_TO_STOP_EARLY)
        self._check(self.total, "the text so far", MIN_LOST_TO_STOP_EARLY)

    def end_file(self) -> None:
        self._check(self.in_file, self.file, max(MIN_LOST_IN_A_PART, MIN_LOST_PER_FILE * self.file_count))

    def finish(self, is_shard: bool) -> None:
        self.end_file()
        where = self.file if self.in_file == self.total else "the text"
        self._check(self.total, where, MIN_LOST_IN_A_PART if is_shard else 0)
        if self.total.share > WARN_LOST:
            log.warning("%s", self.total.describe(where))

    def _check(self, measured: LostText, where: str, min_lost: int) -> None:
        if measured.share > self.max_lost and measured.lost >= min_lost:
            raise UserError(f"{measured.describe(where)} {CURE} To go on anyway, raise --max-lost (1 allows all).")

    def to_json(self) -> dict[str, Any]:
        return {"total": self.total.to_json(), "in_file": self.in_file.to_json(), "file": self.file}

    def restore(self, saved: dict[str, Any]) -> None:
        self.total, self.in_file = LostText.from_json(saved["total"]), LostText.from_json(saved["in_file"])
        self.file = saved["file"]


def check_lost_text(backend: tokenizers.Tokenizer, texts: Sequence[str], where: str, max_lost: float) -> None:
    """Stop if a fine-tuning model's tokenizer loses more than `max_lost` of the texts. Warn if it loses less."""
    pieces = [piece for text in dict.fromkeys(texts) for piece in bounded_pieces(text, PIECE_LENGTH)]
    step = 1 + sum(map(len, pieces)) // MAX_CHECKED
    measured = LostTextMeter(backend).measure(pieces[::step])
    message = measured.describe(where if step == 1 else f"a subset of {where}")
    if measured.share > max_lost:
        cure = "Choose a --model whose tokenizer covers this text. To go on anyway, raise data.max_lost (1 allows all)."
        raise UserError(f"{message} {cure}")
    if measured.share > WARN_LOST:
        log.warning("%s", message)
