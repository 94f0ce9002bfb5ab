"""Texts that tell apart tokenizers which share a vocabulary but not its rules.

Datasets store hashes of these texts' ids, so nothing here may change.
"""

import unicodedata

import tokenizers

TEST_TEXT = "The quick Brown fox's caf\u00e9, nai\u0308ve \ufb01ne 1,234.5\n\u6771\u4eac  \u041c\u0438\u0440!"

UNICODE = unicodedata.ucd_3_2_0  # an old version, so that the texts are the same in every Python
MAX_ENTRIES = 4096
ENTRIES_PER_TEXT = 64
# Alphabets, marks, punctuation and kana; some Han and Hangul; then ligatures and full-width forms.
CHARACTER_RANGES = ((0, 0x1400), (0x1E00, 0x2190), (0x3000, 0x3190), (0x4E00, 0x4E80), (0xAC00, 0xAC80))
COMPATIBILITY_RANGES = ((0xFB00, 0xFB07), (0xFEFF, 0x10000))
SPACINGS = ("{}", " {}", "  {}", "{} ", "{0}{0}", "{0} {0}", "{0}  {0}", "{0}\n{0}", "{0}\t{0}", "{0}.{0}", "{0}1{0}")
WORD_LENGTHS = (30, 101, 201, 1001)  # WordPiece gives up on long words


def probe_texts(backend: tokenizers.Tokenizer, custom_tokens: list[str]) -> list[str]:
    """The vocabulary's entries, single characters, long words, and custom tokens with various spacing."""
    words = _entries_as_words(backend)
    texts = [" ".join(words[start : start + ENTRIES_PER_TEXT]) for start in range(0, len(words), ENTRIES_PER_TEXT)]
    for text in texts[::8]:
        texts += [_old_characters(_old_characters(text).upper()), text.replace(" ", ""), UNICODE.normalize("NFD", text)]
    for start, stop in (*CHARACTER_RANGES, *COMPATIBILITY_RANGES):
        texts.append(" ".join(_old_characters("".join(map(chr, range(start, stop))))))
    letter = next((word[0] for word in words if word and UNICODE.category(word[0]).startswith("L")), "a")
    texts += [letter * length for length in WORD_LENGTHS]
    sample = custom_tokens[:: 1 + len(custom_tokens) // ENTRIES_PER_TEXT]
    texts += [f"{letter} {token} {letter}" for token in custom_tokens]
    return texts + [spacing.format(word) for word in (letter, *sample) for spacing in SPACINGS]


def _old_characters(text: str) -> str:
    return "".join(character for character in text if UNICODE.category(character) != "Cn")


def _entries_as_words(backend: tokenizers.Tokenizer) -> list[str]:
    """An even sample of the entries. The tokenizer's own decoder isn't used, since it is no part of its rules."""
    size, added = backend.get_vocab_size(), backend.get_added_tokens_decoder()
    entries = [backend.id_to_token(index) for index in range(0, size, 1 + size // MAX_ENTRIES) if index not in added]
    words = [entry.removeprefix("##").removesuffix("</w>").replace("\u2581", " ") for entry in entries if entry]
    if backend.token_to_id("\u0120") is not None and backend.token_to_id("\u010a") is not None:  # bytes 32 and 10
        words = [tokenizers.decoders.ByteLevel().decode([word]) for word in words]
    return [word.strip(" ") for word in words]
