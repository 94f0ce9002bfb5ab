"""Writing a tokenizer's folder, so that `transformers` gives the ids that we do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from megabpdec.data import tokenizer_formats as formats
from megabpdec.utils.files import write_json

# With this class, `transformers` uses tokenizer.json unchanged. Other classes rebuild parts from their defaults.
VERBATIM_CLASS = "PreTrainedTokenizerFast"
TOKEN_SETTINGS = (*formats.ROLES, "bos_token", "eos_token")


def write_tokenizer(backend: Tokenizer, folder: Path, **settings: Any) -> None:
    """Write a folder that gives the ids of `backend` in `transformers` 4.57 and 5. `settings` go in its config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    is_wordpiece = isinstance(backend.model, models.WordPiece)
    named = [token for name, token in settings.items() if name.endswith("_token")]
    others = [token for token in formats.special_tokens(backend) if token not in named]
    empty = backend.encode("", add_special_tokens=False)
    # Each of these has a default that differs between the versions, or that overrides tokenizer.json.
    explicit = {
        **class_settings(backend, settings),
        "model_input_names": input_names(any(backend.post_process(empty, empty).type_ids)),
        "clean_up_tokenization_spaces": False,
        **({"additional_special_tokens": others} if others else {}),
        **(_bert_flags(backend) if is_wordpiece else {}),
    }
    write_json(folder / "tokenizer_config.json", explicit | settings)
    if is_wordpiece or _is_byte_level_bpe(backend):
        ids = sorted(backend.get_vocab(with_added_tokens=False).values())
        if ids == list(range(len(ids))):  # a line's number is its id
            backend.model.save(str(folder))  # all that version 4's BertTokenizer and RobertaTokenizer read


def class_settings(backend: Tokenizer, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The class to name, and the settings under which it builds exactly this pipeline.

    In version 5, only the classes that rebuild the pipeline heed `from_pretrained(…, add_prefix_space=True)`.
    """
    add_prefix_space = getattr(backend.pre_tokenizer, "add_prefix_space", False)
    if not _is_like_gpt2(backend) or not settings.keys() >= {"cls_token", "sep_token"}:
        return {"tokenizer_class": VERBATIM_CLASS, "add_prefix_space": add_prefix_space}
    # These classes would append their own default for a token that isn't named.
    ends = {"bos_token": settings["cls_token"], "eos_token": settings["sep_token"]}
    tokens = {name: settings.get(name, ends.get(name)) for name in TOKEN_SETTINGS}
    frame = backend.post_processor
    if isinstance(frame, processors.RobertaProcessing) and [frame.cls[0], frame.sep[0]] == list(ends.values()):
        named = {"tokenizer_class": "RobertaTokenizer", "trim_offsets": frame.trim_offsets}
    else:
        named = {"tokenizer_class": "GPT2Tokenizer"}  # it keeps the post-processor
    return {**named, "add_prefix_space": add_prefix_space, **tokens}


def _is_byte_level_bpe(backend: Tokenizer) -> bool:
    return isinstance(backend.model, models.BPE) and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)


def _is_like_gpt2(backend: Tokenizer) -> bool:
    """Whether this is GPT-2's pipeline, whatever its vocabulary and its post-processor."""
    options = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
    return (
        _is_byte_level_bpe(backend)
        and backend.pre_tokenizer.use_regex
        and backend.normalizer is None
        and isinstance(backend.decoder, decoders.ByteLevel)
        and not any(getattr(backend.model, option) for option in options)
    )


def ignores_prefix_space(backend: Tokenizer) -> bool:
    """Whether a word needs the space before it, and `transformers` 5 can't be told to add one."""
    bare, spaced = (backend.encode(word, add_special_tokens=False).ids for word in ("a", " a"))
    return bare != spaced and backend.token_to_id("\u0120") is not None and not _is_like_gpt2(backend)


def input_names(has_token_types: bool) -> list[str]:
    return ["input_ids", "token_type_ids", "attention_mask"] if has_token_types else ["input_ids", "attention_mask"]


def _bert_flags(backend: Tokenizer) -> dict[str, bool]:
    """`BertTokenizer` builds its normalizer from these, whatever tokenizer.json says."""
    normalize = backend.normalizer.normalize_str if backend.normalizer is not None else str
    return {
        "do_lower_case": normalize("A").islower(),
        "strip_accents": normalize("\u00e9").isascii(),
        "tokenize_chinese_chars": " " in normalize("\u6771\u4eac").strip(),
    }
