"""Tokenizers from a bare vocab.txt, tokenizer.json, vocab.json with merges.txt, or SentencePiece .model."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, models

from megabpdec.data import backends
from megabpdec.errors import UserError

PATTERNS = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")  # a folder's first match is used
BRACKETED = re.compile(r"\[.+\]|<.+>")


class Vocabulary(NamedTuple):
    backend: Tokenizer
    roles: dict[str, str]
    assumptions: list[str]  # what the file doesn't say, for the user to check


def find_vocabulary_file(folder: Path) -> Path:
    for pattern in PATTERNS:
        matches = sorted(folder.glob(pattern))
        if len(matches) > 1:
            raise UserError(f"{folder} holds several {pattern} files. Name the one to use.")
        if matches:
            return matches[0]
    raise UserError(f"{folder} holds no tokenizer: expected one of {', '.join(PATTERNS)}.")


def read_vocabulary_file(path: Path) -> Vocabulary:
    """The file's ids are kept. Special tokens are found by their usual names, or else appended."""
    assumptions = []
    if path.suffix == ".model":
        backend = backends.sentencepiece(path.read_bytes(), [])
    elif path.name.endswith(("vocab.json", "merges.txt")):
        stem = path.name.removesuffix("vocab.json").removesuffix("merges.txt")  # as in gpt2-vocab.json
        files = [path.with_name(stem + ending) for ending in ("vocab.json", "merges.txt")]
        if not all(file.is_file() for file in files):
            raise UserError(f"A BPE tokenizer needs both {files[0]} and {files[1]}.")
        backend = backends.byte_level(models.BPE.from_file(*map(str, files)), [])
        if backend.token_to_id("\u0120") is None:  # how the byte-level alphabet writes a space
            raise UserError(f"{files[0]} is not a byte-level vocabulary. Give its tokenizer.json instead.")
    elif path.suffix == ".json":
        backend = Tokenizer.from_file(str(path))
    else:
        backend, assumption = _read_wordpiece(path)
        assumptions.append(assumption)

    roles = _name_roles(backend)
    if missing := [token for token in roles.values() if backend.token_to_id(token) is None]:
        assumptions.append(f"{path} lacks {', '.join(missing)}: added at the end of the vocabulary.")
    own_framing = None if missing else backend.post_processor
    backends.add_roles(backend, roles)
    if own_framing is not None:
        backend.post_processor = own_framing
    return Vocabulary(backend, roles, assumptions)


def _name_roles(backend: Tokenizer) -> dict[str, str]:
    usual = [backends.BERT_ROLES, backends.ROBERTA_ROLES]
    if not isinstance(backend.model, models.WordPiece):
        usual.reverse()
    return {
        role: next((names[role] for names in usual if backend.token_to_id(names[role]) is not None), default)
        for role, default in usual[0].items()
    }


def _read_wordpiece(path: Path) -> tuple[Tokenizer, str]:
    """A vocab.txt doesn't say how text was normalized, but its tokens show it."""
    tokens = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    if "[UNK]" not in tokens:
        raise UserError(f"{path} is not a WordPiece vocab.txt: it has no line that reads [UNK].")
    letters = "".join(token for token in tokens if not BRACKETED.fullmatch(token))
    lowercase = letters == letters.lower()
    strip_accents = lowercase and not re.search(backends.ACCENTS, unicodedata.normalize("NFD", letters))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if not lowercase:
        evidence = "has capitals, so case and accents are kept"
    elif strip_accents:
        evidence = "has no capitals or accents, so text is lowercased and its accents are stripped"
    else:
        evidence = "has accents but no capitals, so text is lowercased and its accents are kept"
    backend = backends.wordpiece(vocabulary, [], lowercase=lowercase, strip_accents=strip_accents)
    return backend, f"{path} {evidence}. To decide otherwise, give a folder with a tokenizer_config.json."
