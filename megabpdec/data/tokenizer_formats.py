"""Building `tokenizers` pipelines for WordPiece, byte-level BPE and SentencePiece.

They serve both new tokenizers and bare files: vocab.txt, tokenizer.json, vocab.json with merges.txt, or a .model.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megabpdec.errors import UserError

# In the order of their ids in a new vocabulary.
BERT_ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
ROBERTA_ROLES = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}

# Only the accents of Latin, Greek and Cyrillic: the marks of Indic scripts and kana are parts of letters.
ACCENTS = "[\u0300-\u036f]"

NormalizationSteps = Sequence[normalizers.Normalizer]


def normalization_steps(lowercase: bool, strip_accents: bool) -> NormalizationSteps:
    """The steps end with NFC, so that composed and decomposed accents are the same text."""
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if lowercase else []
    if strip_accents:
        steps += [normalizers.NFD(), normalizers.Replace(Regex(ACCENTS), "")]
    return [*steps, normalizers.NFC()]


def wordpiece(
    vocabulary: dict[str, int], steps: NormalizationSteps, lowercase: bool = False, strip_accents: bool = False
) -> Tokenizer:
    """`lowercase` and `strip_accents` turn on BERT's normalization, which an existing vocabulary may expect."""
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=BERT_ROLES["unk_token"]))
    cleaning = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.normalizer = normalizers.Sequence([*steps, cleaning])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(model: models.BPE, steps: NormalizationSteps) -> Tokenizer:
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(list(steps))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(serialized: bytes, steps: NormalizationSteps) -> Tokenizer:
    """A pipeline that gives the ids of a SentencePiece model."""
    proto = ModelProto.FromString(serialized)
    rules = proto.normalizer_spec
    steps = list(steps)
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r" +\z| (?= )"), ""))
    scheme = "first" if rules.add_dummy_prefix else "never"  # not "always": no space appears after a mask

    backend = Tokenizer(_sentencepiece_model(proto))
    backend.normalizer = normalizers.Sequence(steps)
    pieces_cross_words = any("\u2581" in piece.piece[1:] for piece in proto.pieces)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=not pieces_cross_words)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    if proto.trainer_spec.model_type == TrainerSpec.BPE:  # no merge leads to these
        backend.add_tokens([piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED])
    backend.add_special_tokens([p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    return backend


def _sentencepiece_model(proto: ModelProto) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type not in (TrainerSpec.UNIGRAM, TrainerSpec.BPE) or spec.treat_whitespace_as_suffix:
        raise UserError("Only unigram and BPE SentencePiece models that mark the start of words can be used.")
    if spec.model_type == TrainerSpec.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scores, spec.unk_id, spec.byte_fallback)

    # SentencePiece stores no merges: it joins the neighbours that make the best-scoring piece.
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    ranked = [p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == p.NORMAL]
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)


def add_special_tokens(backend: Tokenizer, roles: dict[str, str]) -> None:
    """Add the special tokens (appending any that are missing), and BERT's `[CLS] A [SEP] B [SEP]` template."""
    for role, token in roles.items():  # a mask stands for a word together with the space before it
        backend.add_special_tokens([AddedToken(token, lstrip=role == "mask_token", normalized=False, special=True)])
    first, separator = roles["cls_token"], roles["sep_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=[first, "$A", separator],
        pair=[first, "$A", separator, "$B:1", f"{separator}:1"],
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, separator)],
    )


PATTERNS = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")  # a folder's first match is used
BRACKETED = re.compile(r"\[.+\]|<.+>")


def _find_vocabulary_file(folder: Path) -> Path:
    for pattern in PATTERNS:
        matches = sorted(folder.glob(pattern))
        if len(matches) > 1:
            raise UserError(f"{folder} holds several {pattern} files. Name the one to use.")
        if matches:
            return matches[0]
    raise UserError(f"{folder} holds no tokenizer: expected one of {', '.join(PATTERNS)}.")


def read_vocabulary_file(path: Path) -> tuple[Tokenizer, dict[str, str], list[str]]:
    """The pipeline, its special tokens (found by their usual names, or else appended), and what had to be assumed."""
    path, assumptions = _find_vocabulary_file(path) if path.is_dir() else path, []
    if path.suffix == ".model":
        backend = sentencepiece(path.read_bytes(), [])
    elif path.name.endswith(("vocab.json", "merges.txt")):
        stem = path.name.removesuffix("vocab.json").removesuffix("merges.txt")  # as in gpt2-vocab.json
        files = [path.with_name(stem + ending) for ending in ("vocab.json", "merges.txt")]
        if not all(file.is_file() for file in files):
            raise UserError(f"A BPE tokenizer needs both {files[0]} and {files[1]}.")
        backend = byte_level(models.BPE.from_file(*map(str, files)), [])
        if backend.token_to_id("\u0120") is None:  # how the byte-level alphabet writes a space
            raise UserError(f"{files[0]} is not a byte-level vocabulary. Give its tokenizer.json instead.")
    elif path.suffix == ".json":
        backend = Tokenizer.from_file(str(path))
    else:
        backend, assumption = _read_wordpiece(path)
        assumptions.append(assumption)

    roles = _name_roles(backend)
    missing = [token for token in roles.values() if backend.token_to_id(token) is None]
    if missing:
        assumptions.append(f"{path} lacks {', '.join(missing)}: added at the end of the vocabulary.")
    stored_template = None if missing else backend.post_processor
    add_special_tokens(backend, roles)
    if stored_template is not None:
        backend.post_processor = stored_template
    return backend, roles, assumptions


def _name_roles(backend: Tokenizer) -> dict[str, str]:
    usual = [BERT_ROLES, ROBERTA_ROLES]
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
    strip_accents = lowercase and not re.search(ACCENTS, unicodedata.normalize("NFD", letters))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if not lowercase:
        evidence = "has capitals, so case and accents are kept"
    elif strip_accents:
        evidence = "has no capitals or accents, so text is lowercased and its accents are stripped"
    else:
        evidence = "has accents but no capitals, so text is lowercased and its accents are kept"
    backend = wordpiece(vocabulary, [], lowercase=lowercase, strip_accents=strip_accents)
    return backend, f"{path} {evidence}. To decide otherwise, give a folder with a tokenizer_config.json."
