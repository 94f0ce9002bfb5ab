"""How a new tokenizer normalizes text, so that it suits the corpus's scripts.

The usual pipelines of BERT, RoBERTa and XLM-R each damage some script. Where a corpus has no use for a departure
from them, such as keeping joiners, none is made.
"""

import logging
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Literal, Self

from tokenizers import Regex, normalizers

log = logging.getLogger(__name__)

Casing = Literal["auto", "standard", "turkish"]

JOINERS = "\u200c\u200d\u180e"  # invisible, but part of the spelling in Persian, Sinhala, Malayalam and Mongolian
MIN_SHARE = 1e-4  # of the characters, for a kind such as joiners to be part of a corpus's spelling

# The dotless small i and the dotted capital, as a share of all four forms. In Turkish and Azerbaijani it is a third.
MOSTLY_TURKISH, PARTLY_TURKISH = 0.15, 0.005
MANY_ACCENTS = 0.15  # a share of the letters. French has 0.04, and Vietnamese 0.25

FINAL_SIGMA = r"(?<=[\p{L}\p{M}])Σ(?![\p{L}\p{M}])"
# The marks of й, ё, ї and ѓ are parts of letters, as are those of Indic scripts and kana. Stress marks aren't.
ACCENTS = "(?<=[\\p{Latin}\\p{Greek}])[\u0300-\u036f]+|(?<=[\\p{Cyrillic}\u0308])(?<![гкГК])[\u0300\u0301]"
# What SentencePiece's own nmt_nfkc removes, and what it takes for a space.
CONTROLS = r"[\x01-\x08\x0b\x0e-\x1f\x7f\u008f\u009f]"
SPACES = "\t\n\x0c\r\u1680\u200b\u200e\u200f\u2028\u2029\u2581\ufeff\ufffd"
SARA_AM = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}  # a Thai and a Lao vowel that NFKC takes apart


def replace(pattern: str, content: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), content)


@dataclass(frozen=True)
class Normalization:
    lowercase: bool = False
    strip_accents: bool = False
    turkish: bool = False  # I lowercases to the dotless i
    has_joiners: bool = False
    has_marks: bool = False
    has_private_use: bool = False  # characters, as in scripts that Unicode lacks

    @classmethod
    def for_text(cls, characters: Counter[str], lowercase: bool, strip_accents: bool, casing: Casing) -> Self:
        """`characters` counts the text after NFC. Warns where an option does nothing, or may do harm."""
        if lowercase and not any(character != character.lower() for character in characters):
            log.warning("--lowercase changes nothing in this text, which has no capitals.")
        if strip_accents:
            _review_accents(characters)
        turkish = lowercase and (casing == "turkish" or (casing == "auto" and _looks_turkish(characters)))
        joiners = sum(characters[joiner] for joiner in JOINERS)
        marks = sum(count for character, count in characters.items() if _is_spelling_mark(character))
        private = sum(count for character, count in characters.items() if unicodedata.category(character) == "Co")
        needed = MIN_SHARE * characters.total()
        return cls(lowercase, strip_accents, turkish, joiners > needed, marks > needed, private > needed)

    def for_byte_level(self) -> list[normalizers.Normalizer]:
        return self._case_and_accents()

    def for_wordpiece(self) -> list[normalizers.Normalizer]:
        """As BERT, it removes invisible characters and puts spaces around Chinese ones."""
        steps = self._case_and_accents()
        kept = (JOINERS if self.has_joiners else "") + (r"\p{Co}" if self.has_private_use else "")
        if kept:
            steps.append(replace(f"(?![\t\n\r{kept}])[\\p{{Cc}}\\p{{Cf}}\\p{{Co}}\ufffd]", ""))
        return [*steps, normalizers.BertNormalizer(clean_text=not kept, lowercase=False, strip_accents=False)]

    def for_sentencepiece(self) -> list[normalizers.Normalizer]:
        spaces = SPACES if self.has_joiners else SPACES + "\u200c"
        steps = [replace(CONTROLS, ""), replace(f"[{spaces}]", " "), normalizers.NFKC()]
        if self.has_marks:
            steps += [normalizers.Replace(parts, vowel) for parts, vowel in SARA_AM.items()]
        return steps + (self._case_and_accents() if self.lowercase or self.strip_accents else [])

    def _case_and_accents(self) -> list[normalizers.Normalizer]:
        """The steps end with NFC, so that composed and decomposed accents are the same text."""
        steps: list[normalizers.Normalizer] = []
        if self.lowercase:  # `Lowercase` alone would make İ two characters, and never give a final ς
            steps += [replace("İ|[Ii]\u0307", "i"), replace(FINAL_SIGMA, "ς")]
            if self.turkish:
                steps.append(replace(r"I(?!\p{M})", "ı"))
            steps.append(normalizers.Lowercase())
        if self.strip_accents:
            steps += [normalizers.NFD(), replace(ACCENTS, "")]
        return [*steps, normalizers.NFC()]


def _is_spelling_mark(character: str) -> bool:
    """Variation selectors are marks too, but only choose how an emoji is drawn."""
    return unicodedata.category(character)[0] == "M" and not "\ufe00" <= character <= "\ufe0f"


def _looks_turkish(characters: Counter[str]) -> bool:
    turkish = characters["ı"] + characters["İ"]
    share = turkish / max(turkish + characters["i"] + characters["I"], 1)
    if share >= MOSTLY_TURKISH:
        log.warning(
            "The text looks Turkish or Azerbaijani, so I is lowercased to ı, in foreign words too. "
            "Pass --casing turkish to confirm that, or --casing standard to lowercase I to i."
        )
    elif share >= PARTLY_TURKISH:
        log.warning(
            "Part of the text looks Turkish or Azerbaijani, where I is the capital of ı, but I is lowercased to i. "
            "Pass --casing standard to confirm that, --casing turkish to change it, or omit --lowercase."
        )
    return share >= MOSTLY_TURKISH


def _review_accents(characters: Counter[str]) -> None:
    stripper = normalizers.Sequence([normalizers.NFD(), replace(ACCENTS, ""), normalizers.NFC()])
    # After a letter, so that an accent that NFC left on its own counts too.
    texts = {unicodedata.normalize("NFC", f"x{character}"): count for character, count in characters.items()}
    changed = sum(count for text, count in texts.items() if stripper.normalize_str(text) != text)
    share = changed / max(sum(count for character, count in characters.items() if character.isalpha()), 1)
    if not changed:
        log.warning("--strip-accents changes nothing in this text, which has no Latin, Greek or stress accents.")
    elif share > MANY_ACCENTS:
        log.warning(
            f"--strip-accents changes {share:.0%} of the letters. Where accents tell words apart, "
            "as in Vietnamese, those words become the same. Omit it to keep them."
        )
