"""Building `tokenizers` pipelines for WordPiece and SentencePiece, and giving any pipeline BERT's special tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megabpdec.errors import UserError

# A *role* is the name under which `transformers` knows a special token.
ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")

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

KEPT_AS_TEXT = "special_tokens_kept_as_text"  # our own key in tokenizer_config.json
TEXT_ID = 2**31  # stands for a text in a frame, and is in no vocabulary

NormalizationSteps = Sequence[normalizers.Normalizer]


class LoadedFiles(NamedTuple):
    """What a tokenizer's files hold."""

    backend: Tokenizer
    settings: Mapping[str, Any]  # the roles and the other settings, under their names in tokenizer_config.json
    assumptions: Sequence[str] = ()


def bert_pipeline(
    entries: list[str], do_lower_case: bool, strip_accents: bool, tokenize_chinese_chars: bool
) -> Tokenizer:
    """The flags have their names in tokenizer_config.json."""
    backend = Tokenizer(models.WordPiece({entry: index for index, entry in enumerate(entries)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=do_lower_case, strip_accents=strip_accents, handle_chinese_chars=tokenize_chinese_chars
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def sentencepiece(serialized: bytes, steps: NormalizationSteps) -> Tokenizer:
    """A pipeline that gives the ids of a SentencePiece model. `steps` come before the model's own normalization."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # slow to import

    proto = ModelProto.FromString(serialized)
    rules = proto.normalizer_spec
    scheme = "first" if rules.add_dummy_prefix else "never"  # not "always": no space appears after a mask
    pieces_cross_words = any("\u2581" in piece.piece[1:] for piece in proto.pieces)

    backend = Tokenizer(_sentencepiece_model(proto))
    backend.normalizer = normalizers.Sequence([*steps, *_sentencepiece_normalization(rules)])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=not pieces_cross_words)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    if proto.trainer_spec.byte_fallback:  # "<0x41>" in a text is not that byte
        split_further(backend, "<0x[0-9A-F]{2}(?=>)", "merged_with_previous")
    _match_whole(backend, [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED])
    backend.add_special_tokens([p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    return backend


def _sentencepiece_model(proto: Any) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == spec.WORD or spec.treat_whitespace_as_suffix:
        raise UserError(
            "Only unigram, BPE and character SentencePiece models that mark the start of words can be used."
        )
    if spec.model_type == spec.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scores, spec.unk_id, spec.byte_fallback)

    # SentencePiece stores no merges: it joins the neighbours that make the best-scoring piece.
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    ranked = [p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == p.NORMAL]
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)


def _sentencepiece_normalization(rules: Any) -> NormalizationSteps:
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r" +\z| (?= )"), ""))
    # `Metaspace` adds no space to a text that starts with one, and never removes one.
    if rules.add_dummy_prefix and not rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A "), "  "))
    if rules.remove_extra_whitespaces and not rules.add_dummy_prefix:
        steps.append(normalizers.Replace(Regex(r"\A "), ""))
    return steps


def _match_whole(backend: Tokenizer, symbols: list[str]) -> None:
    """SentencePiece neither normalizes nor splits a user-defined symbol."""
    if not symbols:
        return
    split_further(backend, "|".join(map(re.escape, sorted(symbols, key=len, reverse=True))), "isolated")
    if isinstance(backend.model, models.BPE):
        backend.model.ignore_merges = True  # no merge leads to a symbol
    altered = [s for s in symbols if "\u2581" not in s and backend.normalizer.normalize_str(s) != s]
    backend.add_tokens([AddedToken(symbol, normalized=False) for symbol in altered])


def split_further(backend: Tokenizer, pattern: str, behavior: str) -> None:
    earlier = [backend.pre_tokenizer] if backend.pre_tokenizer is not None else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*earlier, pre_tokenizers.Split(Regex(pattern), behavior)])


def acts_on_the_start(backend: Tokenizer) -> bool:
    """Whether the normalizer treats the start of a text specially."""
    return len(later_steps(backend)["normalizers"]) < len(_steps(backend))


def later_steps(backend: Tokenizer) -> dict[str, Any]:
    """The normalizer as JSON, without the steps that act only on the start of a text."""
    steps = [step for step in _steps(backend) if not (step["type"] == "Prepend" or _is_anchored(step))]
    return {"type": "Sequence", "normalizers": steps}


def _steps(backend: Tokenizer) -> list[dict[str, Any]]:
    """As JSON, since the library's objects can't reach into a sequence within a sequence."""
    return [] if backend.normalizer is None else _flattened(json.loads(backend.normalizer.__getstate__()))


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    return [inner for part in step["normalizers"] for inner in _flattened(part)]


def _is_anchored(step: dict[str, Any]) -> bool:
    return step.get("pattern", {}).get("Regex", "").startswith(r"\A")


def usual_roles(backend: Tokenizer) -> dict[str, str]:
    """BERT's or RoBERTa's name for each role, whichever the vocabulary has. It may have neither."""
    usual = [BERT_ROLES, ROBERTA_ROLES]
    if not isinstance(backend.model, models.WordPiece):
        usual.reverse()
    return {
        role: next((names[role] for names in usual if backend.token_to_id(names[role]) is not None), default)
        for role, default in usual[0].items()
    }


def find_roles(backend: Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    """The token for each role that the vocabulary can fill. What the files state comes first, and names last."""
    frame = _framed(backend, texts=1)  # its names are used, since its ids may be those of an earlier vocabulary
    has_both_ends = TEXT_ID not in (frame.ids[0], frame.ids[-1])
    first, last = (frame.tokens[0], frame.tokens[-1]) if has_both_ends else (None, None)
    stated = {
        "unk_token": [unknown_token(backend)],
        "cls_token": [first, settings.get("bos_token")],
        "sep_token": [last, settings.get("eos_token")],
    }
    roles = {}
    for role, usual in usual_roles(backend).items():
        candidates = [settings.get(role), *stated.get(role, ()), usual]
        present = [token for token in candidates if token and backend.token_to_id(token) is not None]
        if present:
            roles[role] = present[0]
    return roles


def unknown_token(backend: Tokenizer) -> str | None:
    """What the model gives for a character outside its vocabulary, whatever `unk_token` is said to be."""
    if not isinstance(backend.model, models.Unigram):
        return backend.model.unk_token
    try:
        tokens = backend.model.tokenize("\U0010fffd")  # a Unigram model has no attribute for it
    except Exception:  # it has none
        return None
    return backend.id_to_token(tokens[0].id) if len(tokens) == 1 else None


def unknown_id(backend: Tokenizer) -> int | None:
    token = unknown_token(backend)
    return None if token is None else backend.model.token_to_id(token)


def special_tokens(backend: Tokenizer) -> list[str]:
    """In the order of their ids."""
    return [token.content for _, token in sorted(backend.get_added_tokens_decoder().items()) if token.special]


def mark_special(backend: Tokenizer, roles: Mapping[str, str]) -> None:
    """Make each role's token special. One that the vocabulary lacks is appended."""
    # Tokens that are matched before normalization would cut the text, and each part would count as its start.
    normalized = any(map(_is_anchored, _steps(backend)))
    for role, token in roles.items():  # a mask stands for a word together with the space before it
        lstrip = role == "mask_token"
        backend.add_special_tokens([AddedToken(token, lstrip=lstrip, normalized=normalized, special=True)])


def add_special_tokens(backend: Tokenizer, roles: Mapping[str, str]) -> None:
    """Add the special tokens (appending any that are missing), and BERT's `[CLS] A [SEP] B [SEP]` template."""
    mark_special(backend, roles)
    backend.post_processor = _bert_template(backend, roles)


def _bert_template(backend: Tokenizer, roles: Mapping[str, str]) -> processors.PostProcessor:
    first, separator = [roles["cls_token"]] if "cls_token" in roles else [], roles["sep_token"]
    return processors.TemplateProcessing(
        single=[*first, "$A", separator],
        pair=[*first, "$A", separator, "$B:1", f"{separator}:1"],
        special_tokens=[(token, backend.token_to_id(token)) for token in (*first, separator)],
    )


def frame_as_pretraining(backend: Tokenizer, roles: Mapping[str, str], has_pairs: bool = False) -> bool:
    """Make the post-processor frame a text as pretraining does. Returns whether it had to be replaced.

    RoBERTa's form of a pair, with two separators and one token type, is kept unless pretraining had pairs.
    """
    if "sep_token" not in roles:
        return False
    start = [backend.token_to_id(roles["cls_token"])] if "cls_token" in roles else []
    sep = backend.token_to_id(roles["sep_token"])
    first = [*start, TEXT_ID, sep]
    single, pair = _framed(backend, texts=1), _framed(backend, texts=2)
    if has_pairs:
        pair_fits = (pair.ids, pair.type_ids) == ([*first, TEXT_ID, sep], [0, 0, 0, 1, 1])
    else:
        pair_fits = pair.ids in ([*first, TEXT_ID, sep], [*first, sep, TEXT_ID, sep])
    if pair_fits and single.ids == first and not any(single.type_ids):
        return False
    template = _bert_template(backend, roles)
    trims_offsets = isinstance(backend.post_processor, processors.ByteLevel)
    backend.post_processor = processors.Sequence([backend.post_processor, template]) if trims_offsets else template
    return True


def _framed(backend: Tokenizer, texts: int) -> Any:
    """The encoding of one text or a pair, each of which is a single token."""
    stand_in = Tokenizer(models.WordLevel({"a": TEXT_ID}, unk_token="a"))
    if backend.post_processor is not None:
        stand_in.post_processor = backend.post_processor
    return stand_in.encode("a", "a" if texts == 2 else None)
