"""Word boundaries for whole-word masking, found from token ids alone, since datasets store nothing else.

Each id has a *head* and a *tail*, both bit sets of character classes. A token continues the previous word if its
head shares a bit with the previous token's tail. A token with an empty tail passes on the tail before it.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import regex
from tokenizers import models, pre_tokenizers

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess.normalization import JOINERS

Ends = tuple[int, int]  # a head and a tail

LETTER, DIGIT, SYMBOL, UNSPACED, SPACE, APOSTROPHE, CLOSED = (1 << bit for bit in range(7))
ALONE: Ends = (0, CLOSED)
ATTACHED: Ends = (LETTER | DIGIT | SYMBOL | UNSPACED | SPACE, 0)

# Where no spaces are written, a run of letters is a clause, too long to mask whole. As in BERT, a character is a word.
UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
ENDS_OF_CHARACTERS = {
    r"\p{M}": ATTACHED,
    " ": (0, SPACE),  # a space belongs to the word after it
    r"\s": ALONE,
    "|".join(rf"\p{{{script}}}" for script in UNSPACED_SCRIPTS): (SPACE, UNSPACED),
    r"\p{L}": (LETTER | SPACE, LETTER),
    r"\p{N}": (DIGIT | SPACE, DIGIT),
    ".": (SYMBOL | SPACE, SYMBOL),
}
CHARACTER = regex.compile("|".join(f"({pattern})" for pattern in ENDS_OF_CHARACTERS))
CONTRACTIONS = ("s", "t", "re", "ve", "m", "ll", "d")
JOINER = re.compile("|".join(JOINERS).encode())
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8


def word_ends(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The head of each id, and its tail."""
    pieces, added = tokenizer.backend.get_vocab(), tokenizer.backend.get_added_tokens_decoder()
    ends_of = _ends_function(tokenizer)
    ends = [ALONE] * tokenizer.vocab_size
    for piece, index in pieces.items():
        if piece == tokenizer.roles.get("unk_token"):
            ends[index] = ATTACHED  # it may stand for one character of a word
        elif piece and index not in added and index not in tokenizer.special_ids:
            ends[index] = ends_of(piece)
    return [head for head, _ in ends], [tail for _, tail in ends]


def _ends_function(tokenizer: Tokenizer) -> Callable[[str], Ends]:
    backend = tokenizer.backend
    prefix = getattr(backend.model, "continuing_subword_prefix", None)
    suffix = getattr(backend.model, "end_of_word_suffix", None)
    if prefix:
        return lambda piece: (LETTER if piece.startswith(prefix) else 0, LETTER)
    if suffix:
        return lambda piece: (LETTER, CLOSED if piece.endswith(suffix) else LETTER)
    if isinstance(backend.model, models.WordLevel):
        return lambda piece: ALONE
    pre_tokenizer = json.dumps(json.loads(backend.to_str())["pre_tokenizer"], ensure_ascii=False)
    if '"ByteLevel"' in pre_tokenizer:
        words_hold_joiners = JOINERS in pre_tokenizer  # only our own pattern, so that older runs keep their masks
        return partial(_byte_level_ends, byte_of=_bytes_by_character(), words_hold_joiners=words_hold_joiners)
    if any(piece.startswith("\u2581") for piece in backend.get_vocab()):
        return _sentencepiece_ends
    raise UserError(
        f"The pieces of the tokenizer {tokenizer.name} don't show where words start. "
        "Set objective.unit=token, or use a WordPiece, byte-level BPE or SentencePiece tokenizer."
    )


def _byte_level_ends(piece: str, byte_of: dict[str, int], words_hold_joiners: bool) -> Ends:
    """As GPT-2 splits text: runs of letters, of digits or of symbols, and English contractions."""
    if not all(character in byte_of for character in piece):  # no text gives this piece
        return ALONE
    text = bytes(byte_of[character] for character in piece)
    if words_hold_joiners:  # as they hold any combining mark
        text = JOINER.sub("\u0301".encode(), text)
    head, tail = _ends_of_bytes(text)
    if piece in CONTRACTIONS:
        head |= APOSTROPHE
    elif piece == "'":
        tail |= APOSTROPHE
    elif piece[0] == "'" and piece[1:] in CONTRACTIONS:
        tail = CLOSED
    return head, tail


def _bytes_by_character() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others take the characters from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(character) for character in alphabet if ord(character) < 256]
    return dict(zip(alphabet, [*printable, *sorted(set(range(256)) - set(printable))], strict=True))


def _sentencepiece_ends(piece: str) -> Ends:
    """Only a space separates words, so letters, digits and symbols all join."""
    is_byte = re.fullmatch("<0x[0-9A-F]{2}>", piece)
    head, tail = _ends_of_bytes(bytes.fromhex(piece[3:5]) if is_byte else piece.replace("\u2581", " ").encode())
    spaced = LETTER | DIGIT | SYMBOL
    return head | spaced if head & spaced else head, tail


def _ends_of_bytes(text: bytes) -> Ends:
    """A piece may start or stop inside a character."""
    characters = re.findall(rb"[^\x80-\xbf][\x80-\xbf]*", text)
    head = ATTACHED[0] if text[0] in CONTINUATION_BYTES else _ends_of_character(characters[0])[0]
    tails = (_ends_of_character(character)[1] for character in reversed(characters))
    return head, next(filter(None, tails), 0)


@cache
def _ends_of_character(start: bytes) -> Ends:
    """A character that is cut short gets the ends that most characters with those first bytes have."""
    whole = start.decode(errors="ignore")
    if whole:
        return _ends_of_whole(whole[0])
    completions = ((start + bytes([byte] * 3)).decode(errors="ignore") for byte in CONTINUATION_BYTES)
    votes = Counter(_ends_of_whole(text[0]) for text in completions if text)
    return votes.most_common(1)[0][0] if votes else ALONE


def _ends_of_whole(character: str) -> Ends:
    match = CHARACTER.match(character)
    assert match and match.lastindex
    return list(ENDS_OF_CHARACTERS.values())[match.lastindex - 1]
