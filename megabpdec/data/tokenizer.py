"""`Tokenizer`, and loading one: ours, Hugging Face's, or a bare vocabulary file."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from megabpdec.data import tokenizer_folders as folders
from megabpdec.data import tokenizer_formats as formats
from megabpdec.data import vocabulary_files
from megabpdec.data.hf_folder import TOKENIZER_FILES, HFFolder, open_hf_folder
from megabpdec.data.tokenizer_formats import BERT_ROLES, ROBERTA_ROLES, ROLES, LoadedFiles
from megabpdec.data.tokenizer_probes import TEST_TEXT, probe_texts
from megabpdec.data.tokenizer_saving import write_tokenizer
from megabpdec.errors import UserError, first_line

SENTINEL = re.compile(r"<extra_id_\d+>")
FIRST_SENTINEL = "<extra_id_0>"  # the mask token of a tokenizer that has no other, such as T5's
NO_ID = -1


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: tokenizers.Tokenizer
    roles: dict[str, str]  # such as {"mask_token": "[MASK]"}
    assumptions: Sequence[str] = ()  # what its files left unsaid, or what was overruled, to be shown to the user
    settings: Mapping[str, Any] = field(default_factory=dict)  # the other entries of tokenizer_config.json that we keep

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # "[MASK]" written in a text stays text
        self._keep_reserved_out_of_the_model()

    def _keep_reserved_out_of_the_model(self) -> None:
        """A Unigram model would match "<mask>" in text as one piece, so cut such text before its last character."""
        reserved = sorted(token for token in self.reserved_tokens if len(token) > 1)
        known = [token for token in reserved if token != self.roles.get("unk_token")]
        if any(self.backend.token_to_id(token) in (_try_encode(self.backend, token) or ()) for token in known):
            heads = (f"{re.escape(token[:-1])}(?={re.escape(token[-1])})" for token in reserved)
            formats.split_further(self.backend, "|".join(heads), "merged_with_previous")

    @cached_property
    def reserved_tokens(self) -> frozenset[str]:
        """The special tokens that only pretraining may insert. Written in a text, they stay text."""
        special = set(formats.special_tokens(self.backend))
        if not self.settings.get("split_special_tokens"):
            named = {*BERT_ROLES.values(), *ROBERTA_ROLES.values(), *self.settings.get(formats.KEPT_AS_TEXT, ())}
            special = {token for token in special if token in named or SENTINEL.fullmatch(token)}
        return frozenset(special.union(self.roles.values()))

    @cached_property
    def custom_tokens(self) -> list[tokenizers.AddedToken]:
        """The other added tokens, special or not, such as [URL]. Each gives its one id wherever it is written."""
        added = sorted(self.backend.get_added_tokens_decoder().items())
        return [token for _, token in added if token.content not in self.reserved_tokens]

    @cached_property
    def text_backend(self) -> tokenizers.Tokenizer:
        """The pipeline behind `encode`. `backend` differs in that it spells out custom special tokens."""
        added = self.backend.get_added_tokens_decoder().values()
        is_same = all(token.special == (token.content in self.reserved_tokens) for token in added)
        return self.backend if is_same else self._copy_for_text()

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        if not formats.acts_on_the_start(self.backend):
            return self.text_backend
        return self._copy_for_text(normalizer=formats.later_steps(self.backend))

    def _copy_for_text(self, **parts: Any) -> tokenizers.Tokenizer:
        pipeline = json.loads(self.backend.to_str()) | parts
        for token in pipeline["added_tokens"]:
            token["special"] = token["content"] in self.reserved_tokens
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        backend.encode_special_tokens = True
        return backend

    def encode(self, texts: list[str], continued: bool = False) -> list[list[int]]:
        """The ids, with no framing. `continued` texts were cut from a longer one, and don't count as a start."""
        backend = self._continuing_backend if continued else self.text_backend
        try:
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises plain Exceptions
            if self.unknown_id is not None:
                raise
            raise UserError(
                f"The tokenizer {self.name} has no unknown token in its vocabulary, and the text needs one. Train it "
                f"again with an `unk_token` that is also among its `special_tokens`. ({first_line(error)})"
            ) from None

    def id_of(self, role: str) -> int:
        token_id = self.backend.token_to_id(self.roles[role]) if role in self.roles else None
        if token_id is None:
            raise UserError(
                f"The tokenizer {self.name} has no {role}, which pretraining needs. "
                "Use a BERT or RoBERTa tokenizer, or make one with `megabpdec tokenizer`."
            )
        return int(token_id)

    @property
    def cls_id(self) -> int:
        """The id that opens a sequence, or NO_ID if nothing does, as in T5."""
        return self.id_of("cls_token") if "cls_token" in self.roles else NO_ID

    @property
    def start_id(self) -> int:
        """The first input of an encoder-decoder's decoder: [CLS] or else, as in T5, the padding token."""
        return self.id_of("cls_token" if "cls_token" in self.roles else "pad_token")

    @cached_property
    def unknown_id(self) -> int | None:
        """The id that text outside the vocabulary gets. None if there is none, as in byte-level BPE."""
        return formats.unknown_id(self.backend)

    @cached_property
    def vocab_size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}
        return frozenset(added | {self.id_of(role) for role in self.roles})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and of one short text's ids. Stored files hold it, so it must never change."""
        return _hash([sorted(self.backend.get_vocab().items()), [_try_encode(self.backend, TEST_TEXT)]])

    @cached_property
    def rules(self) -> str:
        """A hash of the ids of many texts. It shows how text becomes ids, however the files state that."""
        texts = probe_texts(self.backend, [token.content for token in self.custom_tokens])
        return _hash([_try_encode(self.text_backend, text) for text in texts])

    @property
    def dtype(self) -> str:
        """The type of its ids in a dataset. The threshold is Megatron's."""
        return "uint16" if self.vocab_size < 65500 else "int32"

    @property
    def metadata(self) -> dict[str, Any]:
        """Its entry in a dataset's PREFIX.json."""
        return {"name": self.name, "fingerprint": self.fingerprint, "rules": self.rules, "vocab_size": self.vocab_size}

    def save(self, folder: Path, **settings: Any) -> None:
        write_tokenizer(self.backend, folder, **{**self.roles, **self.settings, **settings})


def _try_encode(backend: tokenizers.Tokenizer, text: str) -> list[int] | None:
    """None if the text needs an unknown token, and the tokenizer has none."""
    try:
        return backend.encode(text, add_special_tokens=False).ids
    except Exception:
        return None


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def load_tokenizer(name: str, keep_framing: bool = False) -> Tokenizer:
    """Open a folder, a vocabulary file, or a Hugging Face name. No code that comes with it is run.

    `keep_framing` leaves the post-processor as it is, for a model that was pretrained elsewhere.
    """
    path = Path(name)
    if not path.exists() and (name.startswith(("/", ".")) or path.suffix in (".txt", ".json", ".model")):
        raise UserError(f"The tokenizer {name} doesn't exist. Make one with `megabpdec tokenizer`.")
    name = str(path.resolve()) if path.exists() else name
    with _explaining_errors(name):
        if not path.exists():
            loaded = folders.read_from_hub(name)
        elif path.is_dir():
            loaded = folders.read_folder(_folder_of(path))
        else:
            loaded = vocabulary_files.read_vocabulary_file(path)
        return _with_roles_and_framing(name, loaded, keep_framing)


def _folder_of(path: Path) -> Path:
    """Where the tokenizer, model, checkpoint or run at `path` has its tokenizer."""
    if HFFolder(str(path), path).find(*TOKENIZER_FILES):
        return path
    stored = sorted([*path.glob("tokenizer/"), *path.glob("checkpoints/step-????????/tokenizer/")])
    return stored[-1] if stored else open_hf_folder(str(path)).path


def load_saved_tokenizer(folder: Path, has_pairs: bool = False) -> Tokenizer:
    """Open a run's copy, and infer nothing. `has_pairs` says whether the run was trained on sentence pairs."""
    with _explaining_errors(str(folder)):
        tokenizer = _tokenizer_from(str(folder.resolve()), folders.read_verbatim(folder))
        formats.frame_as_pretraining(tokenizer.backend, tokenizer.roles, has_pairs)
        return tokenizer


def _with_roles_and_framing(name: str, loaded: LoadedFiles, keep_framing: bool) -> Tokenizer:
    """Finds the roles that the files don't name, and frames text as pretraining does."""
    backend, settings, assumptions = loaded.backend, loaded.settings, list(loaded.assumptions)
    if any(role not in settings for role in ROLES if role != "unk_token"):
        found = {role: token for role, token in formats.find_roles(backend, settings).items() if role not in settings}
        special = formats.special_tokens(backend)
        formats.mark_special(backend, {role: token for role, token in found.items() if token not in special})
        settings = {**settings, **found}
        if "mask_token" not in settings and FIRST_SENTINEL in special:
            settings["mask_token"] = FIRST_SENTINEL
    if not keep_framing and formats.frame_as_pretraining(backend, settings):
        cls, sep = f"{settings['cls_token']} " if "cls_token" in settings else "", settings["sep_token"]
        assumptions.append(
            f"Pretraining frames a text as `{cls}text {sep}` and a pair as `{cls}A {sep} B {sep}`, which the "
            f"tokenizer {name} doesn't. The tokenizer that is saved with a model will."
        )
    return _tokenizer_from(name, LoadedFiles(backend, settings, assumptions))


def _tokenizer_from(name: str, loaded: LoadedFiles) -> Tokenizer:
    backend, assumptions = loaded.backend, list(loaded.assumptions)
    if getattr(backend.model, "dropout", None):
        assumptions.append(f"The BPE dropout of {name} is turned off, so that a text always gives the same ids.")
        backend.model.dropout = None
    roles = {role: loaded.settings[role] for role in ROLES if role in loaded.settings}
    settings = {key: value for key, value in loaded.settings.items() if key not in ROLES}
    return Tokenizer(name, backend, roles, assumptions, settings)


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the libraries raise plain Exceptions
        if Path(name).is_dir():
            folder = HFFolder(name, Path(name))
            folder.fetch(folder.find(*TOKENIZER_FILES))  # names a file that is only a pointer or a broken link
        raise UserError(
            f"Can't load the tokenizer {name}: give a folder made by `megabpdec tokenizer`, "
            f"a vocabulary file, or a Hugging Face name or folder. ({first_line(error)})"
        ) from None
