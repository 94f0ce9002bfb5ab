"""`megabpdec tokenizer --extend`: add a corpus's words to a model's tokenizer, and change no other word's pieces.

A plain new entry would also match inside longer words. Each kind of tokenizer has its own way to prevent that.
"""

import json
import logging
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from megabpdec.data.added_tokens import END_OF_WORD, split_into_words
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.data.tokenizer_formats import split_further
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.subset import draw_subset, measure_fit
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)

MIN_OCCURRENCES = 2  # a word that is seen once is no evidence of a saving
MAX_WORD_LENGTH = 64  # characters
WORDS_SHOWN = 10

LETTERS = r"\p{L}\p{M}\p{Nd}"  # and digits: what a word is made of
WORD = f"[{LETTERS}]+"
SPACE_MARK = "\u2581"  # how SentencePiece writes a space

# Where both BERT and `single_word` end a word: at spaces and punctuation, but not at "_".
SEPARATORS = r"\s\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Po}$+<=>^`|~"
WORD_START, WORD_END = f"(?<![^{SEPARATORS}])", f"(?![^{SEPARATORS}])"
GUARD = "\U000e01ef"  # the last variation selector: `single_word` takes it for a letter, and no text has it


def extend_tokenizer(
    texts: list[str], options: ReadOptions, model: str, add: int, output: Path, sample_mb: float, seed: int
) -> dict[str, Any]:
    """Draw a subset of the corpus, add its `add` most useful words, and save. Returns the command's summary."""
    require_vacant(output)
    old = load_tokenizer(model)
    for assumption in old.assumptions:
        log.warning("%s", assumption)
    extender = extender_for(old)
    subset = draw_subset(texts, options, sample_mb, seed)
    words = extender.best_words(subset.whole.passages())[:add]
    if not words:
        raise UserError(f"There is nothing to add: no word that the text repeats takes several tokens in {model}.")
    if len(words) < add:
        shortfall = f"The text yields only {len(words):,} of the {add:,} words asked for"
        log.warning("%s: the others occur once, or are one token already.", shortfall)
    new = extender.extended(words)

    facts = subset.summary(new, output)
    for source, kept in subset.by_source.items():
        before = measure_fit(old, kept.passages())
        facts["sources"][source] |= {f"{name}_before": value for name, value in before.items()}
    with atomic(output) as temporary:
        new.save(temporary)
    shown = " ".join(extender.text_of(word).strip() for word in words[:WORDS_SHOWN])
    return facts | {"extends": model, "added": len(words), "first_added": shown}


def extender_for(tokenizer: Tokenizer) -> "Extender":
    model, words = tokenizer.backend.model, split_into_words(tokenizer, "two words")
    marks_spaces = "".join(words).lower() != "twowords"
    splits_punctuation = "," in split_into_words(tokenizer, "two,words")
    if isinstance(model, models.WordPiece) and splits_punctuation and not marks_spaces:
        return WordPieceExtender(tokenizer)
    if isinstance(model, models.BPE) and len(words) == 2 and marks_spaces and not model.end_of_word_suffix:
        return BPEExtender(tokenizer)
    if isinstance(model, models.Unigram) and SPACE_MARK in "".join(words):
        return UnigramExtender(tokenizer)
    raise UserError(
        f"Words can't be added to {tokenizer.name}: --extend takes a WordPiece, byte-level BPE or SentencePiece "
        "tokenizer that splits text into words. Train a new one with --kind, and set model.new_tokenizer=true."
    )


class Extender(ABC):
    """Adds words to one tokenizer. A word is written as the tokenizer's model gets it, such as "darcy" or "▁Darcy"."""

    def __init__(self, old: Tokenizer) -> None:
        self.old = old

    def best_words(self, passages: Sequence[str]) -> list[str]:
        """The words that would save tokens, those that save the most first."""
        counts = self._count_words(passages)
        words = [word for word, count in counts.items() if count >= MIN_OCCURRENCES and self._is_addable(word)]
        unknown = self.old.unknown_id
        added = self.old.backend.get_added_tokens_decoder().keys() - {unknown}
        savings = {}
        for word, ids in zip(words, self._encode(self.old, words), strict=True):
            # An unknown word loses its text, so it costs a token for each character as well.
            cost = len(ids) + (len(word) if unknown in ids else 0)
            if cost > 1 and added.isdisjoint(ids):  # an added token would be cut out of the new word first
                savings[word] = counts[word] * (cost - 1)
        return sorted(savings, key=lambda word: (-savings[word], word))

    def extended(self, words: list[str]) -> Tokenizer:
        new = replace(self.old, backend=self._backend_with(words))
        expected = [[index] for index in range(self.old.vocab_size, self.old.vocab_size + len(words))]
        keeps_ids = self.old.backend.get_vocab().items() <= new.backend.get_vocab().items()
        if not keeps_ids or self._encode(new, words) != expected:
            raise self._refusal("its ids have gaps, or its rules split the new words")
        return new

    def text_of(self, word: str) -> str:
        """The text that gives this word, with its space if it includes one."""
        return word.replace(SPACE_MARK, " ")

    def _encode(self, tokenizer: Tokenizer, words: list[str]) -> list[list[int]]:
        return tokenizer.encode([self.text_of(word) for word in words], continued=True)

    def _count_words(self, passages: Sequence[str]) -> Counter[str]:
        texts: Counter[str] = Counter()
        for passage in passages:
            texts.update(regex.findall(r" ?\S+", passage))
        counts: Counter[str] = Counter()
        for text, count in texts.items():  # far quicker than splitting every occurrence
            for word in self._words_in(text):
                counts[word] += count
        return counts

    def _is_addable(self, word: str) -> bool:
        text = self.text_of(word)
        is_word = len(text) <= MAX_WORD_LENGTH and regex.fullmatch(WORD, text.removeprefix(" "))
        return bool(is_word) and self.old.backend.token_to_id(word) is None and word in self._words_in(text)

    def _words_in(self, text: str) -> list[str]:
        # Some tokenizers treat a space differently at the start of a text.
        return split_into_words(self.old, f",{text}" if text.startswith(" ") else text)

    def _refusal(self, reason: str) -> UserError:
        remedy = "Train a new tokenizer with --kind, and set model.new_tokenizer=true."
        return UserError(f"Words can't be added to {self.old.name} without changing others: {reason}. {remedy}")

    @abstractmethod
    def _backend_with(self, words: list[str]) -> tokenizers.Tokenizer: ...


class WordPieceExtender(Extender):
    """The words become `single_word` added tokens, which match wherever they touch no letter, digit or "_"."""

    word = regex.compile(WORD_START + WORD + WORD_END)

    def _words_in(self, text: str) -> list[str]:
        return self.word.findall(self._normalize(text))

    def _backend_with(self, words: list[str]) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.old.backend.to_str())
        # To BERT, "Darcy™" is one word. A guard at the end that has no symbol stops `single_word` from matching there.
        any_word, symbol = _any_of(sorted(words)), f"[^{SEPARATORS}{LETTERS}]"
        _add_replacement(backend, rf"{WORD_START}(?={any_word}{symbol})|{symbol}{any_word}\K{WORD_END}", GUARD)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(GUARD, "removed"), backend.pre_tokenizer])
        backend.add_tokens([self._added_token(word) for word in words])
        return backend

    def _added_token(self, word: str) -> AddedToken:
        if self._normalize(word) != word:  # BERT puts spaces around a Chinese character, so it is a word anywhere
            return AddedToken(word, single_word=False, normalized=False)
        return AddedToken(word, single_word=True, normalized=True)

    def _normalize(self, text: str) -> str:
        normalizer = self.old.backend.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))


class BPEExtender(Extender):
    """No merge leads to the new entries. With `ignore_merges`, the model first looks a whole word up."""

    def text_of(self, word: str) -> str:
        # A SentencePiece word starts with a character that the byte-level alphabet lacks, and so isn't decoded.
        return super().text_of(decoders.ByteLevel().decode([word]))

    def _backend_with(self, words: list[str]) -> tokenizers.Tokenizer:
        pipeline, old = json.loads(self.old.backend.to_str()), self.old
        model = pipeline["model"]
        if not model["ignore_merges"]:
            for entry in sorted(model["vocab"].keys() - {token["content"] for token in pipeline["added_tokens"]}):
                is_split = len(old.backend.model.tokenize(entry)) > 1
                if is_split and entry in split_into_words(old, f",{self.text_of(entry)}"):
                    raise self._refusal(f"no merge leads to its entry {entry!r}")
        # On loading, an added token that the model lacks is renumbered to follow the model's last entry.
        model["vocab"] = old.backend.get_vocab() | {word: index for index, word in enumerate(words, old.vocab_size)}
        model["ignore_merges"] = True
        return tokenizers.Tokenizer.from_str(json.dumps(pipeline))


class UnigramExtender(Extender):
    """Each new piece ends in END_OF_WORD, and has the best score. Added tokens would put a space before a comma."""

    def __init__(self, old: Tokenizer) -> None:
        super().__init__(old)
        pieces = old.backend.get_vocab(with_added_tokens=False).keys() - map(old.backend.id_to_token, old.special_ids)
        joined: dict[str, set[str]] = defaultdict(set)
        for letter, mark in regex.findall(f"([{LETTERS}])([^{LETTERS}\n])", "\n".join(pieces)):
            joined[mark].add(letter)
        if SPACE_MARK in joined:
            raise self._refusal("some of its pieces span two words")
        # A word can end before a mark only if no piece joins the two, so that what follows keeps its pieces.
        joints = (f"(?<=[{''.join(sorted(joined[mark]))}]){regex.escape(mark)}" for mark in sorted(joined))
        self.end = "(?!" + "|".join([rf"[{LETTERS}\p{{Cf}}]", *joints]) + ")"
        self.word = regex.compile(f"{SPACE_MARK}{WORD}{self.end}")

    def _words_in(self, text: str) -> list[str]:
        return [word for part in super()._words_in(text) for word in self.word.findall(part)]

    def _backend_with(self, words: list[str]) -> tokenizers.Tokenizer:
        pipeline = json.loads(self.old.backend.to_str())
        pieces = pipeline["model"]["vocab"]
        # On loading, an added token that the model lacks is renumbered to follow the model's last entry.
        worst = min(score for _, score in pieces)
        pieces += [(token["content"], worst) for token in pipeline["added_tokens"] if token["id"] >= len(pieces)]
        pieces += [(word + END_OF_WORD, 0.0) for word in words]
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        any_word = _any_of(sorted(word.removeprefix(SPACE_MARK) for word in words))
        _add_replacement(backend, rf"(?<![^ {SPACE_MARK}]){any_word}\K{self.end}", END_OF_WORD)
        if backend.decoder is not None:
            backend.decoder = decoders.Sequence([decoders.Replace(END_OF_WORD, ""), backend.decoder])
        # Some tokenizers put no space before a text's first word. No new piece fits there, so its mark must go.
        split_further(backend, rf"\A[^{SPACE_MARK}{END_OF_WORD}]+\K{END_OF_WORD}", "removed")
        return backend


def _add_replacement(backend: tokenizers.Tokenizer, pattern: str, text: str) -> None:
    r"""Adds a last step to the normalizer. What the pattern matches before a \K stays, and so keeps its offsets."""
    earlier = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([*earlier, normalizers.Replace(Regex(pattern), text)])


def _any_of(sorted_words: list[str]) -> str:
    """A regular expression in the form of a trie, whose speed hardly depends on the number of words."""
    if len(sorted_words) == 1:
        return sorted_words[0]  # letters need no escaping
    branches = (
        first + _any_of([word[1:] for word in group]) for first, group in groupby(sorted_words, lambda word: word[:1])
    )
    return f"(?:{'|'.join(branches)})"
