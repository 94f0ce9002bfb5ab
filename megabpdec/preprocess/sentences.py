"""Cutting text into sentences by rules, and into pieces of bounded length.

In ordinary text, a small letter after a stop or a line break means that the sentence goes on. In a document whose
sentences don't start with capitals, it means nothing, and only abbreviations and the lines' lengths are left to go by.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import regex

CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# Stops that need no space after them: CJK, the dandas, Urdu, Arabic, Ethiopic, Burmese, Khmer, Armenian, Tibetan,
# Mongolian, Santali, Meitei, Inuktitut and Greek.
FULL_STOPS = "。！？｡．।॥۔؟።፧။។៕։།༎᠃᠉᱾᱿꯫᙮\u037e"
CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー]"
THAI_OR_LAO = r"[\u0e01-\u0e2e\u0e30-\u0e45\u0e47-\u0e4e\u0e81-\u0ec4\u0ec8-\u0ecd\u0edc\u0edd]"  # without ฯ and ๆ
LATIN_ENDINGS = rf"[.!?…]++(?:{CLOSERS}|“)(?=\s)|\n"
OTHER_ENDINGS = (
    rf"[{FULL_STOPS}](?<!\d．(?=\d))(?:[{FULL_STOPS}]| །)*+{CLOSERS}(?!(?<=[」』])(?:と|って))",  # not 「はい。」と
    rf"[!?](?<={CJK}.)[!?]*+(?={CJK})",
    r";(?<=\p{Greek}{3};)(?=\s)",  # the Greek question mark, as it is typed
    r"\|(?<=[\u0900-\u0b7f] ?\|)\|?(?=\s)",  # a danda, as it is typed
    r"፡፡|::(?<=\p{Ethiopic} ?::)",  # the Ethiopic stop, as it is typed
    # Thai and Lao end a sentence with a space. Short runs between spaces are names, or the items of a list.
    rf"{THAI_OR_LAO}(?= {THAI_OR_LAO}{{8}})(?<={THAI_OR_LAO}{{10}})",
)
# The group that matches names the start of what follows. A lone capital, as in I or UNK, says nothing about case.
FOLLOWING = r"(?=\s*+[\p{Ps}\p{Pi}\"']*+(?:(?P<lower>\p{Ll})|(?P<title>\p{Lu}\p{Ll})|(?P<caseless>\p{Lo}))?)"
ENDING = regex.compile(f"(?:{'|'.join([LATIN_ENDINGS, *OTHER_ENDINGS])}){FOLLOWING}")
LATIN_ENDING = regex.compile(f"(?:{LATIN_ENDINGS}){FOLLOWING}")  # much quicker, where the others can't match
OTHER_SCRIPT = re.compile(r"[\u0370-\u03ff\u0530-\u1fff\u3000-\uffff]")

WORD_START = r"(?r)(?<![\p{L}\p{M}\p{N}'’])"
ABBREVIATIONS = (
    r"\p{L}\.\p{L}|Mrs?|Ms|Messrs|Mme|Dr|Prof|Sr|Sra|Jr|St|Mt|Ft|Gen|Col|Lt|Sgt|Capt|Gov|Sen|Rep|Rev|Hon"
    r"|Nr|[Ff]ig|[Vv]ol|pp?|vs?|cf|ca?|al|approx|bzw|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|\p{Arabic}|डॉ|प्रो"
)
ABBREVIATION = regex.compile(rf"{WORD_START}(?:\p{{Lu}}|Nos?|{ABBREVIATIONS})")
LOWER_ABBREVIATION = regex.compile(rf"{WORD_START}(?:(?![iI])\p{{L}}|(?i:{ABBREVIATIONS})|etc|inc|ltd|co|corp)")
POSSIBLE_ABBREVIATION = regex.compile(rf"{WORD_START}(?:[\p{{L}}\p{{N}}]{{1,3}}|(?i:{ABBREVIATIONS})|corp)")
FIRST_LETTER = regex.compile(r"\p{L}")
PUNCTUATION = re.compile("[.,;:!?…]")
PERIOD = re.compile(rf"\.\s|\.$|[{FULL_STOPS}]")

MIN_WRAPPED_LINE = 40  # characters. A shorter line is a heading, or ends its paragraph
MAX_LINES_PER_PERIOD = 4  # in prose. Speech that was transcribed has hardly any periods

LAST_WORD_BREAK = regex.compile(r"(?r)(?<=[\p{L}\p{M}!-~]) ")
LAST_PAUSE = regex.compile(r"(?r)(?<=\p{L})[\s\p{P}]")


def split_sentences(text: str) -> list[str]:
    """The sentences join to give the text again. A space between two starts the second, as byte-level BPE expects."""
    document, cuts, last = _Document(text), [0], len(text.rstrip())
    for ending in document.endings:
        cut = ending.start() if ending[0] == "\n" else ending.end()
        if cut < last and document.ends_sentence(ending) and text[cuts[-1] : cut].strip():
            cuts.append(cut)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


class _Document:
    def __init__(self, text: str) -> None:
        pattern = ENDING if not text.isascii() and OTHER_SCRIPT.search(text) else LATIN_ENDING
        self.text, self.endings = text, list(pattern.finditer(text))  # the places where a sentence may end

    def ends_sentence(self, ending: regex.Match[str]) -> bool:
        mark, following = ending[0], ending.lastgroup
        if mark == "\n":
            return self._line_ends_sentence(ending.start(), following)
        if following == "lower" and mark[0] in ".!?…":
            is_pause = mark.startswith(("..", "…", '?"', '!"', "?”", "!”"))  # "why?" he asked... and left
            return not (self.has_capitals or is_pause or self._is_abbreviation(ending, LOWER_ABBREVIATION))
        return not self._is_abbreviation(ending, ABBREVIATION)

    def _line_ends_sentence(self, position: int, following: str | None) -> bool:
        if following not in ("lower", "caseless"):
            return True
        line = self.text[self.text.rfind("\n", 0, position) + 1 : position].rstrip()
        if line.endswith((".", "!", "?")):
            return True
        if following == "lower" and self.has_capitals:
            return False
        return len(line) < MIN_WRAPPED_LINE or not self.is_prose

    @cached_property
    def has_capitals(self) -> bool:
        """Whether its sentences start with capitals. In doubt they do, since not every abbreviation is known."""
        first = FIRST_LETTER.search(self.text)
        if not first or not PUNCTUATION.search(self.text):  # as in a transcript, where only I and names have capitals
            return False
        upper, lower = int(first[0].isupper()), int(first[0].islower())
        for ending in self.endings:
            if ending[0] == ".":
                upper += ending.lastgroup == "title"
                lower += ending.lastgroup == "lower" and not self._is_abbreviation(ending, POSSIBLE_ABBREVIATION)
        return lower <= 2 * upper

    @cached_property
    def is_prose(self) -> bool:
        return self.text.count("\n") < MAX_LINES_PER_PERIOD * len(PERIOD.findall(self.text))

    def _is_abbreviation(self, ending: regex.Match[str], pattern: regex.Pattern[str]) -> bool:
        start = ending.start()
        return ending[0] == "." and pattern.match(self.text, max(start - 8, 0), start) is not None


def bounded_pieces(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters, cut after a word, or before punctuation in text without spaces."""
    start = 0
    while len(text) - start > limit:
        window = (text, start + 1, start + limit)
        found = LAST_WORD_BREAK.search(*window) or LAST_PAUSE.search(*window)
        cut = found.start() if found else start + limit
        yield text[start:cut]
        start = cut
    yield text[start:]
