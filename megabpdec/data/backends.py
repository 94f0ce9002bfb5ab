"""The three kinds of tokenizer, each assembled from its vocabulary as a `tokenizers` pipeline."""

from collections.abc import Sequence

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

Steps = Sequence[normalizers.Normalizer]


def folding(lowercase: bool, strip_accents: bool) -> Steps:
    """Normalization under which composed and decomposed accents are the same text."""
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if lowercase else []
    if strip_accents:
        steps += [normalizers.NFD(), normalizers.Replace(Regex(ACCENTS), "")]
    return [*steps, normalizers.NFC()]


def wordpiece(
    vocabulary: dict[str, int], steps: Steps, lowercase: bool = False, strip_accents: bool = False
) -> Tokenizer:
    """`lowercase` and `strip_accents` are BERT's own, which an existing vocabulary expects."""
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=BERT_ROLES["unk_token"]))
    cleaning = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.normalizer = normalizers.Sequence([*steps, cleaning])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(model: models.BPE, steps: Steps) -> Tokenizer:
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(list(steps))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(serialized: bytes, steps: Steps) -> Tokenizer:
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
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=_pieces_are_within_words(proto))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    if proto.trainer_spec.model_type == TrainerSpec.BPE:  # no merge leads to these
        backend.add_tokens([piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED])
    backend.add_special_tokens([p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    return backend


def _pieces_are_within_words(proto: ModelProto) -> bool:
    return not any("\u2581" in piece.piece[1:] for piece in proto.pieces)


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


def add_roles(backend: Tokenizer, roles: dict[str, str]) -> None:
    """Make the roles' tokens special, appending the missing ones, and frame inputs with them as BERT does."""
    backend.add_special_tokens(
        [
            # A mask stands for a word together with the space before it.
            AddedToken(token, lstrip=role == "mask_token", normalized=False, special=True)
            for role, token in roles.items()
        ]
    )
    first, separator = roles["cls_token"], roles["sep_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=[first, "$A", separator],
        pair=[first, "$A", separator, "$B:1", f"{separator}:1"],
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, separator)],
    )
