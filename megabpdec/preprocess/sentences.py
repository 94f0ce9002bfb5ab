"""`--split-sentences`: finding sentence boundaries by rules.

In ordinary text, a small letter after a stop or a line break means that the sentence goes on. In a document whose
sentences don't start with capitals, it means nothing, and only abbreviations and the lines' lengths are left to go by.
"""

import re
from functools import cached_property
from itertools import pairwise

import regex

CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# Stops that need no space after them: CJK, the dandas, Urdu, Arabic, Ethiopic, Burmese, Khmer, Armenian, Tibetan,
# Mongolian, Santali, Meitei, Inuktitut and Greek.
FULL_STOPS = "。！？｡．।॥۔؟።፧။។៕։།༎᠃᠉᱾᱿꯫᙮\u037e"
CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー]"
THAI_OR_LAO = r"[\u0e01-\u0e2e\u0e30-\u0e45\u0e47-\u0e4e\u0e81-\u0ec4\u0ec8-\u0ecd\u0edc\u0edd]"  # without ฯ and ๆ
LATIN_ENDINGS = rf"(?P<stop>[.!?…]++(?:{CLOSERS}|“)(?=\s))|(?P<line>\n)"
OTHER_ENDINGS = (
    rf"[{FULL_STOPS}](?<!\d．(?=\d))(?:[{FULL_STOPS}]| །)*+{CLOSERS}(?!(?<=[」』])(?:と|って))",  # not 「はい。」と
    rf"[!?](?<={CJK}.)[!?]*+(?={CJK})",
    r";(?<=\p{Greek}{3};)(?=\s)",  # the Greek question mark, as it is typed
    r"\|(?<=[\u0900-\u0b7f] ?\|)\|?(?=\s)",  # a danda, as it is typed
    # Thai and Lao end a sentence with a space. Short runs between spaces are names, or the items of a list.
    rf"{THAI_OR_LAO}(?= {THAI_OR_LAO}{{8}})(?<={THAI_OR_LAO}{{10}})",
)
ENDING = regex.compile("|".join([LATIN_ENDINGS, *OTHER_ENDINGS]))
LATIN_ENDING = regex.compile(LATIN_ENDINGS)  # much quicker, for text in which the others can't match
OTHER_SCRIPT = re.compile(r"[\u0370-\u03ff\u0530-\u1fff\u3000-\uffff]")
NEXT_LETTER = regex.compile(
    r"\s*+[\p{Ps}\p{Pi}\"']*+(?:(?P<lower>\p{Ll})|(?P<upper>\p{Lu}(?=\p{Ll}))|(?P<capital>\p{Lu})|(?P<caseless>\p{Lo})|(?P<digit>\d)|\S)?"
)

WORD_START = r"(?r)(?<![\p{L}\p{M}\p{N}'’])"
TITLES = "Mrs?|Ms|Messrs|Mme|Dr|Prof|Sr|Sra|Jr|St|Mt|Ft|Gen|Col|Lt|Sgt|Capt|Gov|Sen|Rep|Rev|Hon"
REFERENCES = "Nos?|Nr|[Ff]ig|[Vv]ol|pp?|ca?|Jan|Feb|Aug|Sept?|Oct|Nov|Dec"  # a number follows these
OTHERS = r"\p{L}\.\p{L}|vs?|cf|al|approx|bzw|\p{Arabic}|डॉ|प्रो"
ABBREVIATION = regex.compile(rf"{WORD_START}(?:\p{{Lu}}|{TITLES}|{REFERENCES}|{OTHERS})")
LOWER_ABBREVIATION = regex.compile(
    rf"{WORD_START}(?:(?!i)\p{{Ll}}|{TITLES.lower()}|{OTHERS}|etc|inc|ltd|co|corp|dept|usw|ул|см|др|тыс)"
)
LOWER_REFERENCE = regex.compile(rf"{WORD_START}(?:{REFERENCES.lower()})")
FINISHED_LINE = regex.compile(rf"(?r)[.!?…]{CLOSERS.removesuffix('+')}[^\S\n]*")
PUNCTUATION = re.compile("[.,;:!?…]")
FIRST_WORD = regex.compile(r"[^\S\n]*+(\S{1,20})")

MAX_LINES_PER_STOP = 4  # in prose that was wrapped. Speech that was transcribed has hardly any stops
WRAP_WIDTHS = range(30, 133)  # characters
FULL_LINE = 0.85  # of the longest line. Wrapping is seldom exact


def split_sentences(text: str) -> list[str]:
    """The sentences join to give the text again. A space between two starts the second, as byte-level BPE expects."""
    document, cuts = _Document(text), [0]
    for ending, following in document.endings:
        cut = ending.start() if ending.lastgroup == "line" else ending.end()
        if document.ends_sentence(ending, following) and text[cuts[-1] : cut].strip():
            cuts.append(cut)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


class _Document:
    def __init__(self, text: str) -> None:
        self.text, last = text, len(text.rstrip())
        pattern = ENDING if not text.isascii() and OTHER_SCRIPT.search(text) else LATIN_ENDING
        # Each place where a sentence may end, with the kind of character that comes next.
        self.endings = [
            (ending, self._kind_at(ending.end())) for ending in pattern.finditer(text, 0, last) if ending.end() < last
        ]

    def ends_sentence(self, ending: regex.Match[str], following: str | None) -> bool:
        mark, position = ending.group(), ending.start()
        if mark == "\n":
            return self._line_ends_sentence(position, following)
        if not ending.lastgroup:  # one of OTHER_ENDINGS
            return True
        if following == "lower" and self.has_capitals:
            return False
        if mark != ".":  # not in: "why?" he asked... and left
            return following != "lower" or mark[-1] in "!?" or (mark[0] == "." and mark[1] != ".")
        if self._follows(ABBREVIATION, position):
            return False
        if following in ("upper", "capital") or self.has_capitals:
            return True
        is_reference = following == "digit" and self._follows(LOWER_REFERENCE, position)
        return not (is_reference or self._follows(LOWER_ABBREVIATION, position))

    def _line_ends_sentence(self, position: int, following: str | None) -> bool:
        if following == "lower" and self.has_capitals:
            return self.text[max(position - 3, 0) : position].rstrip().endswith((".", "!", "?"))
        if following not in ("lower", "caseless") or self._follows(FINISHED_LINE, position):
            return True
        return not self._is_wrapped_at(position)

    @cached_property
    def has_capitals(self) -> bool:
        """Whether its sentences start with capitals. In doubt they do, since not every abbreviation is known."""
        if not PUNCTUATION.search(self.text):  # as speech is transcribed, where only I and names have capitals
            return False
        first = self._kind_at(0)
        upper = int(first in ("upper", "capital"))  # later on, a capital as in I or UNK says nothing
        lower = int(first == "lower")
        for ending, following in self.endings:
            if ending.group() == ".":
                upper += following == "upper"
                lower += following == "lower" and not self._follows(LOWER_ABBREVIATION, ending.start())
        return lower <= 2 * upper and (upper > 0 or self.text != self.text.lower())

    @cached_property
    def wrap_width(self) -> int | None:
        """The longest line's length, if the document may be prose that was wrapped to it."""
        lines = [line for line in self.text.split("\n") if line.strip()]
        stops = sum(
            ending.lastgroup != "line" and "?" not in ending.group() and self.ends_sentence(ending, following)
            for ending, following in self.endings
        )
        stops += self.text.rstrip().endswith((".", *FULL_STOPS))
        width = max(map(len, lines))
        return width if width in WRAP_WIDTHS and len(lines) <= MAX_LINES_PER_STOP * stops else None

    def _is_wrapped_at(self, position: int) -> bool:
        """Whether the line that ends here had no room for the next word."""
        word = FIRST_WORD.match(self.text, position + 1)
        if self.wrap_width is None or word is None:
            return False
        line_length = position - self.text.rfind("\n", 0, position) - 1
        word_length = 1 if regex.match(CJK, word[1]) else 1 + len(word[1])
        return line_length > 0 and line_length + word_length >= FULL_LINE * self.wrap_width

    def _kind_at(self, position: int) -> str | None:
        found = NEXT_LETTER.match(self.text, position)
        return found.lastgroup if found else None

    def _follows(self, pattern: regex.Pattern[str], position: int) -> bool:
        return pattern.match(self.text, max(position - 8, 0), position) is not None
