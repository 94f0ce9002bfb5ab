"""`Tokenizer`: loading and saving tokenizers, whether ours, Hugging Face's, or bare vocabulary files."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from megabpdec.errors import UserError, first_line
from megabpdec.utils.files import read_json, write_json

# A *role* is the name under which `transformers` knows a special token.
ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
HF_ONLY_SETTINGS = ("bos_token", "eos_token", "padding_side", "truncation_side")

# With this class, `transformers` uses tokenizer.json unchanged. Other classes rebuild parts from their defaults.
VERBATIM_CLASS = "PreTrainedTokenizerFast"

# Tells apart tokenizers that share a vocabulary but not its rules. Stored fingerprints depend on this text.
TEST_TEXT = "The quick Brown fox's caf\u00e9, nai\u0308ve \ufb01ne 1,234.5\n\u6771\u4eac  \u041c\u0438\u0440!"


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: tokenizers.Tokenizer
    roles: dict[str, str]  # such as {"mask_token": "[MASK]"}
    assumptions: Sequence[str] = ()  # what a bare vocabulary file left unsaid, to be shown to the user
    settings: Mapping[str, str] = field(default_factory=dict)  # the values of HF_ONLY_SETTINGS, kept for saving

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # "[MASK]" written in a text stays text
        self._keep_specials_out_of_the_model()

    def _keep_specials_out_of_the_model(self) -> None:
        """A Unigram model would match "<mask>" in text as one piece, so cut such text before its last character."""
        added = self.backend.get_added_tokens_decoder()
        specials = {i: token.content for i, token in added.items() if token.special and len(token.content) > 1}
        encoded = zip(specials.items(), self.encode(list(specials.values())), strict=True)
        if any(index in ids and text != self.roles.get("unk_token") for (index, text), ids in encoded):
            heads = (f"{re.escape(text[:-1])}(?={re.escape(text[-1])})" for text in sorted(specials.values()))
            cut = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(heads)), "merged_with_previous")
            earlier = [self.backend.pre_tokenizer] if self.backend.pre_tokenizer is not None else []
            self.backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*earlier, cut])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def id_of(self, role: str) -> int:
        token_id = self.backend.token_to_id(self.roles[role]) if role in self.roles else None
        if token_id is None:
            raise UserError(
                f"The tokenizer {self.name} has no {role}, which pretraining needs. "
                "Use a BERT or RoBERTa tokenizer, or make one with `megabpdec tokenizer`."
            )
        return int(token_id)

    @cached_property
    def vocab_size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}
        return frozenset(added | {self.id_of(role) for role in self.roles})

    @cached_property
    def fingerprint(self) -> str:
        identity = [sorted(self.backend.get_vocab().items()), self.encode([TEST_TEXT])]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

    @property
    def dtype(self) -> str:
        """The type of its ids in a dataset. The threshold is Megatron's."""
        return "uint16" if self.vocab_size < 65500 else "int32"

    @property
    def metadata(self) -> dict[str, Any]:
        """Its entry in a dataset's PREFIX.json."""
        return {"name": self.name, "fingerprint": self.fingerprint, "vocab_size": self.vocab_size}

    def save(self, folder: Path, **settings: Any) -> None:
        write_tokenizer(self.backend, folder, **{**self.roles, **self.settings, **settings})


def write_tokenizer(backend: tokenizers.Tokenizer, folder: Path, **settings: Any) -> None:
    """Write a folder that gives the ids of `backend` in `transformers` 4.57 and 5. `settings` go in its config."""
    folder.mkdir(parents=True, exist_ok=True)
    text = backend.to_str()
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    pipeline = json.loads(text)
    pre_tokenizer, is_wordpiece = pipeline["pre_tokenizer"] or {}, pipeline["model"]["type"] == "WordPiece"
    named = [token for name, token in settings.items() if name.endswith("_token")]
    specials = [token["content"] for token in pipeline["added_tokens"] if token["special"]]
    others = [token for token in specials if token not in named]
    empty = backend.encode("", add_special_tokens=False)
    # Each of these has a default that differs between the versions, or that overrides tokenizer.json.
    explicit = {
        "tokenizer_class": VERBATIM_CLASS,
        "model_input_names": input_names(any(backend.post_process(empty, empty).type_ids)),
        "add_prefix_space": pre_tokenizer.get("add_prefix_space", False),
        "clean_up_tokenization_spaces": False,
        **({"additional_special_tokens": others} if others else {}),
        **(_bert_flags(backend) if is_wordpiece else {}),
    }
    write_json(folder / "tokenizer_config.json", explicit | settings)
    if is_wordpiece or pre_tokenizer.get("type") == "ByteLevel":
        ids = sorted(backend.get_vocab(with_added_tokens=False).values())
        if ids == list(range(len(ids))):  # a line's number is its id
            backend.model.save(str(folder))  # all that version 4's BertTokenizer and RobertaTokenizer read


def input_names(has_token_types: bool) -> list[str]:
    return ["input_ids", "token_type_ids", "attention_mask"] if has_token_types else ["input_ids", "attention_mask"]


def _bert_flags(backend: tokenizers.Tokenizer) -> dict[str, bool]:
    """`BertTokenizer` builds its normalizer from these, whatever tokenizer.json says."""
    normalize = backend.normalizer.normalize_str if backend.normalizer is not None else str
    return {
        "do_lower_case": normalize("A").islower(),
        "strip_accents": normalize("\u00e9").isascii(),
        "tokenize_chinese_chars": " " in normalize("\u6771\u4eac").strip(),
    }


def load_tokenizer(name: str) -> Tokenizer:
    """Open a folder, a vocabulary file, or a Hugging Face name. No code that comes with it is run."""
    path = Path(name)
    if not path.exists() and (name.startswith(("/", ".")) or path.suffix in (".txt", ".json", ".model")):
        raise UserError(f"The tokenizer {name} doesn't exist. Make one with `megabpdec tokenizer`.")
    name = str(path.resolve()) if path.exists() else name
    try:
        is_configured = any((path / file).is_file() for file in ("tokenizer_config.json", "config.json"))
        if is_configured or not path.exists():
            return _load_configured(name)
        from megabpdec.data.tokenizer_formats import read_vocabulary_file  # slow to import

        return Tokenizer(name, *read_vocabulary_file(path))
    except UserError:
        raise
    except Exception as error:  # the libraries raise plain Exceptions
        raise UserError(
            f"Can't load the tokenizer {name}: give a folder made by `megabpdec tokenizer`, "
            f"a vocabulary file, or a Hugging Face name or folder. ({first_line(error)})"
        ) from None


def _load_configured(name: str) -> Tokenizer:
    settings_file = Path(name) / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    if settings.get("tokenizer_class") == VERBATIM_CLASS:  # saves the seconds that importing transformers takes
        backend = tokenizers.Tokenizer.from_file(str(Path(name) / "tokenizer.json"))
        found = {key: settings.get(key) for key in (*ROLES, *HF_ONLY_SETTINGS)}
    else:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        backend, found = loaded.backend_tokenizer, {key: getattr(loaded, key) for key in (*ROLES, *HF_ONLY_SETTINGS)}
        if len(loaded) <= len(loaded.all_special_ids):  # what transformers builds when files are missing
            raise UserError(f"{name} holds no tokenizer's vocabulary. Give the folder or file that does.")
    texts = {key: value["content"] if isinstance(value, dict) else value for key, value in found.items() if value}
    roles = {role: texts.pop(role) for role in ROLES if role in texts}
    return Tokenizer(name, backend, roles, settings=texts)
