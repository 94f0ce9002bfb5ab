"""`--split-sentences`: finding sentence boundaries by rules."""

from itertools import pairwise

import regex

CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# Stops that need no space after them: CJK, the dandas, Urdu, Arabic, Ethiopic, Burmese, Khmer.
FULL_STOPS = "。！？｡।॥۔؟።။។"
ENDING = regex.compile(rf"[.!?…]++(?:{CLOSERS}|“)(?=\s)|[{FULL_STOPS}]++{CLOSERS}|\n")
NEXT_LETTER = regex.compile(r"\s*+[\p{Ps}\p{Pi}\"']*+(?:(?P<lower>\p{Ll})|\S)?")
ABBREVIATION = regex.compile(
    r"(?r)(?<![\p{L}\p{N}'’])"
    r"(?:\p{Lu}|\p{L}\.\p{L}|Mrs?|Ms|Messrs|Mme|Dr|Prof|Sr|Sra|Jr|St|Mt|Ft|Gen|Col|Lt|Sgt|Capt|Gov|Sen|Rep|Rev|Hon"
    r"|Nos?|Nr|[Ff]ig|[Vv]ol|pp?|vs?|cf|ca?|al|approx|bzw|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)"
)


def split_sentences(text: str) -> list[str]:
    """The sentences join to give the text again. A space between two starts the second, as byte-level BPE expects."""
    cuts, last = [0], len(text.rstrip())
    for ending in ENDING.finditer(text, 0, last):
        cut = ending.start() if ending.group() == "\n" else ending.end()
        if cut < last and _ends_sentence(text, ending) and text[cuts[-1] : cut].strip():
            cuts.append(cut)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def _ends_sentence(text: str, ending: regex.Match[str]) -> bool:
    mark, start = ending.group(), ending.start()
    if mark[0] in FULL_STOPS:
        return True
    following = NEXT_LETTER.match(text, ending.end())
    continues = following is not None and following["lower"] is not None
    if mark == "\n":  # lower case after an unfinished line is wrapped text
        return not continues or text[max(start - 3, 0) : start].rstrip().endswith((".", "!", "?"))
    return not continues and not (mark == "." and ABBREVIATION.match(text, max(start - 8, 0), start))
