"""Reading and writing a tokenizer's folder, with the meaning that `AutoTokenizer` gives it."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megabpdec.data import tokenizer_files as files
from megabpdec.data import tokenizer_formats as formats
from megabpdec.data.hf_folder import TOKENIZER_FILES, open_hf_folder
from megabpdec.data.tokenizer_formats import LoadedFiles
from megabpdec.data.tokenizer_probes import probe_texts
from megabpdec.errors import UserError, first_line
from megabpdec.utils.files import read_json, write_json
from megabpdec.utils.text import read_text

CONFIG_FILE = "tokenizer_config.json"

# With these classes, `transformers` uses tokenizer.json unchanged. Others rebuild parts from their defaults.
VERBATIM_CLASS = "PreTrainedTokenizerFast"
VERBATIM_CLASSES = (VERBATIM_CLASS, "TokenizersBackend")  # version 4 lacks the second name
CLASS_BY_FILE = {"tokenizer.json": VERBATIM_CLASS, "vocab.txt": "BertTokenizer", "vocab.json": "RobertaTokenizer"}

TOKEN_SETTINGS = (*formats.ROLES, "bos_token", "eos_token")
OTHER_SETTINGS = ("padding_side", "truncation_side", "model_input_names", "split_special_tokens", formats.KEPT_AS_TEXT)
ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
MAX_ALTERED_ENTRIES = 0.02  # released vocabularies have a few entries that their own rules alter


def read_from_hub(name: str) -> LoadedFiles:
    try:
        return _read_with_transformers(name, name, "AutoTokenizer")
    except ValueError:  # it can't choose a class for an old model that names none
        folder = open_hf_folder(name)
        folder.fetch(folder.find(*TOKENIZER_FILES))
        return read_folder(folder.path)


def read_folder(folder: Path) -> LoadedFiles:
    config = _read_optional(folder / CONFIG_FILE)
    _require_no_custom_code(str(folder), config)
    if config.get("tokenizer_class") and (folder / "tokenizer.json").is_file():
        loaded = read_verbatim(folder)
        if _states_nothing_more(folder, config, loaded.backend):  # saves the seconds that importing transformers takes
            return loaded
    model_config = _read_optional(folder / "config.json")
    if config.get("tokenizer_class") or model_config.get("tokenizer_class") or model_config.get("model_type"):
        return _read_decoded(folder, "AutoTokenizer", config=_hf_config(model_config))
    return _read_without_class(folder, config)


def read_verbatim(folder: Path) -> LoadedFiles:
    """tokenizer.json as it is, with the roles that tokenizer_config.json names."""
    return LoadedFiles(files.read_tokenizer_json(folder / "tokenizer.json"), _kept(read_json(folder / CONFIG_FILE)))


def names_verbatim_class(folder: Path) -> bool:
    return _read_optional(folder / CONFIG_FILE).get("tokenizer_class") == VERBATIM_CLASS


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _kept(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that we use or save again."""
    tokens = {name: _text_of(config[name]) for name in TOKEN_SETTINGS if config.get(name)}
    return tokens | {name: config[name] for name in OTHER_SETTINGS if config.get(name)}


def _text_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _states_nothing_more(folder: Path, config: dict[str, Any], backend: Tokenizer) -> bool:
    """Whether `transformers` would leave tokenizer.json as it is, and take the roles from `config` alone."""
    if config["tokenizer_class"] not in VERBATIM_CLASSES:
        written = _class_settings(backend, _kept(config))
        if any(name not in config or config[name] != value for name, value in written.items()):
            return False
    if backend.padding or backend.truncation:
        return False

    added = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:  # the two older files are then ignored
        for index, token in config["added_tokens_decoder"].items():
            if token != {name: getattr(added.get(int(index)), name, None) for name in ADDED_TOKEN_FIELDS}:
                return False
        older = {}
    else:
        older = _read_optional(folder / "special_tokens_map.json")
        if _kept(config | older) != _kept(config) or (folder / "added_tokens.json").is_file():
            return False
    return {*_named_tokens(config), *_named_tokens(older)} <= set(formats.special_tokens(backend))


def _named_tokens(config: Mapping[str, Any]) -> list[str]:
    tokens = [value for name, value in config.items() if name.endswith("_token") and isinstance(value, str | dict)]
    for name in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        listed = config.get(name) or []
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [_text_of(token) for token in tokens]


def _read_without_class(folder: Path, config: Mapping[str, Any]) -> LoadedFiles:
    """`AutoTokenizer` can't choose a class for this folder, so its vocabulary file does."""
    path = files.find_vocabulary_file(folder)
    if path.suffix == ".model" and (folder / "config.json").is_file():  # each model has its own order of ids
        return _read_decoded(folder, "AutoTokenizer", config=_hf_config(open_hf_folder(str(folder)).config))
    if path.suffix == ".model" or not any((folder / name).is_file() for name in files.SETTINGS_FILES):
        return files.read_vocabulary_file(path)
    if path.name != "vocab.txt" or "do_lower_case" in config:
        return _read_decoded(folder, CLASS_BY_FILE[path.name])
    flags, assumptions = files.choose_flags(path, config)
    return _read_decoded(folder, "BertTokenizer", **flags)._replace(assumptions=assumptions)


def _hf_config(model_config: Mapping[str, Any]) -> Any:
    """The part of a model's config that chooses its tokenizer's class."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = model_config.get("model_type")
    config = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    config.tokenizer_class = model_config.get("tokenizer_class")
    return config


def _read_decoded(folder: Path, class_name: str, **arguments: Any) -> LoadedFiles:
    """`transformers` misreads a byte-order mark, so it is given a copy of the folder in plain UTF-8."""
    with TemporaryDirectory() as temporary:
        for file in filter(Path.is_file, folder.iterdir()):
            if file.name in (*TOKENIZER_FILES, "config.json"):
                Path(temporary, file.name).write_text(read_text(file), encoding="utf-8")
            else:
                Path(temporary, file.name).symlink_to(file.absolute())
        return _read_with_transformers(str(folder), temporary, class_name, **arguments)


def _read_with_transformers(name: str, source: str, class_name: str, **arguments: Any) -> LoadedFiles:
    import transformers

    try:
        loaded = getattr(transformers, class_name).from_pretrained(source, trust_remote_code=False, **arguments)
    except ImportError as error:
        raise _not_reproducible(name, f"it needs another program ({first_line(error)})") from None
    _require_no_custom_code(name, loaded.init_kwargs)
    if len(loaded) <= len(loaded.all_special_ids):  # what transformers builds when files are missing
        raise UserError(f"{name} holds no tokenizer's vocabulary. Give the folder or file that does.")
    backend = loaded.backend_tokenizer if loaded.is_fast else _convert_python_tokenizer(name, loaded)
    if type(backend.pre_tokenizer) is pre_tokenizers.PreTokenizer:  # one written in Python, as RoFormer's is
        raise _own_rules(name, loaded)
    settings = {key: getattr(loaded, key, loaded.init_kwargs.get(key)) for key in (*TOKEN_SETTINGS, *OTHER_SETTINGS)}
    return LoadedFiles(backend, _kept(settings), _check_entries(name, backend))


def _require_no_custom_code(name: str, config: Mapping[str, Any]) -> None:
    """`transformers` would quietly use one of its own classes in its place."""
    classes = config.get("auto_map") or {}
    if isinstance(classes, list | tuple) or "AutoTokenizer" in classes:
        raise UserError(
            f"The tokenizer {name} comes with its own code (auto_map in {CONFIG_FILE}), which is never run. "
            "If it gives the right ids without that code, remove auto_map from a copy of its folder."
        )


def _not_reproducible(name: str, cause: str) -> UserError:
    return UserError(
        f"The tokenizer {name} can't be used, because {cause}. Only tokenizers that run on the `tokenizers` library "
        "can be. Make one with `megabpdec tokenizer`. For a WordPiece vocabulary, you can instead put spaces between "
        "the words of your text, and name its vocab.txt."
    )


def _own_rules(name: str, loaded: Any) -> UserError:
    return _not_reproducible(name, f"its class, {type(loaded).__name__}, splits text by rules of its own")


def _convert_python_tokenizer(name: str, loaded: Any) -> Tokenizer:
    """Rebuilds a tokenizer that splits words by BERT's rules, and checks that the result gives the same ids."""
    splitter: Any = getattr(loaded, "word_tokenizer", None) or getattr(loaded, "basic_tokenizer", None)
    if type(splitter).__name__ != "BasicTokenizer" or not hasattr(loaded, "vocab"):
        raise _own_rules(name, loaded)
    backend = Tokenizer(models.WordPiece(dict(loaded.vocab), unk_token=loaded.unk_token))
    steps = [
        normalizers.BertNormalizer(handle_chinese_chars=splitter.tokenize_chinese_chars, lowercase=False),
        normalizers.NFC(),
        normalizers.BertNormalizer(False, False, splitter.strip_accents, splitter.do_lower_case),
    ]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    if getattr(loaded, "subword_tokenizer_type", None) == "character":
        backend.model = models.WordLevel(dict(loaded.vocab), unk_token=loaded.unk_token)
        steps += [normalizers.Replace(Regex(r"\s"), "\0"), normalizers.NFKC()]  # spaces that NFKC makes are tokens
        backend.pre_tokenizer = pre_tokenizers.Split("\0", "removed")
        formats.split_further(backend, ".", "isolated")
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_tokens([token for _, token in sorted(loaded.added_tokens_decoder.items())])

    texts = probe_texts(backend, list(loaded.added_tokens_encoder))
    ours = [encoding.ids for encoding in backend.encode_batch_fast(texts)]
    if ours != loaded(texts, add_special_tokens=False, verbose=False).input_ids:
        raise _own_rules(name, loaded)
    formats.frame_as_pretraining(backend, loaded.special_tokens_map)
    return backend


def _check_entries(name: str, backend: Tokenizer) -> list[str]:
    """`BertTokenizer` lowercases and strips marks unless it is told not to, whatever its vocabulary holds."""
    if not isinstance(backend.normalizer, normalizers.BertNormalizer):
        return []
    entries = [entry for entry in backend.get_vocab(with_added_tokens=False) if not files.BRACKETED.fullmatch(entry)]
    normalize = backend.normalizer.normalize_str
    doubtful = (entry for entry in entries if not (entry.isascii() and entry.islower()))
    altered = [entry for entry in doubtful if normalize(entry).replace(" ", "") != entry]
    if len(altered) <= MAX_ALTERED_ENTRIES * len(entries):
        return []
    example = min(altered)
    return [
        f"As `transformers` reads {name}, no text can give {len(altered):,} of its {len(entries):,} entries: "
        f"{example} becomes {normalize(example)}. Check do_lower_case and strip_accents in its {CONFIG_FILE}."
    ]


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
        **_class_settings(backend, settings),
        "model_input_names": input_names(any(backend.post_process(empty, empty).type_ids)),
        "clean_up_tokenization_spaces": False,
        **({"additional_special_tokens": others} if others else {}),
        **(_bert_flags(backend) if is_wordpiece else {}),
    }
    write_json(folder / CONFIG_FILE, explicit | settings)
    if is_wordpiece or _is_byte_level_bpe(backend):
        ids = sorted(backend.get_vocab(with_added_tokens=False).values())
        if ids == list(range(len(ids))):  # a line's number is its id
            backend.model.save(str(folder))  # all that version 4's BertTokenizer and RobertaTokenizer read


def _class_settings(backend: Tokenizer, settings: Mapping[str, Any]) -> dict[str, Any]:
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
