"""Tokenizing each distinct word once. Most words of a text are repeats, so this is several times quicker."""

import re
from array import array
from itertools import chain

from megabpdec.data.tokenizer import PROBE, Tokenizer

CAPACITY = 200_000  # words, about 30 MB
LONGEST_KEPT = 40  # characters. Longer "words", such as unspaced sentences, seldom come again

# A space after a letter, a digit, ASCII punctuation or an Indic vowel sign: none normalizes to a space.
WORD_BREAK = re.compile(r" (?<=[\w!-~\u0900-\u0dff] )")
TOKEN_ACROSS_WORDS = re.compile(r"[!-~]\u0120|\w[\u2581 ]")  # a space, as each kind of vocabulary writes it
AWKWARD_SPACING = f" {PROBE} It's  1 2,\tx \n y \u200b z . "


class WordCache:
    """Gives each text exactly the tokenizer's ids, packed as int32."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.known: dict[str, bytes] = {}  # the ids of a space and then the word
        self.applies = self._words_are_independent()

    def encode(self, texts: list[str]) -> list[bytes]:
        return self._by_word(texts) if self.applies else self._whole(texts)

    def _words_are_independent(self) -> bool:
        backend = self.tokenizer.backend
        return (
            backend.pre_tokenizer is not None
            and len(backend.pre_tokenizer.pre_tokenize_str("two words")) > 1
            and not TOKEN_ACROSS_WORDS.search("\n".join(backend.get_vocab()))
            and not any(token.rstrip and not token.special for token in backend.get_added_tokens_decoder().values())
            and self._by_word([AWKWARD_SPACING]) == self._whole([AWKWARD_SPACING])
        )

    def _whole(self, texts: list[str]) -> list[bytes]:
        return [array("i", ids).tobytes() for ids in self.tokenizer.encode(texts)]

    def _by_word(self, texts: list[str]) -> list[bytes]:
        if len(self.known) > CAPACITY:
            self.known.clear()
        rows = [WORD_BREAK.split(text) for text in texts]
        openings = self._whole([words.pop(0) for words in rows])  # they have no space before them
        new = list(set(chain.from_iterable(rows)).difference(self.known))
        self.known.update(zip(new, self._whole([f" {word}" for word in new]), strict=True))
        encoded = [
            opening + b"".join(map(self.known.__getitem__, words))
            for opening, words in zip(openings, rows, strict=True)
        ]
        for word in new:
            if len(word) > LONGEST_KEPT:
                del self.known[word]
        return encoded
