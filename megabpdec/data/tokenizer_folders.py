"""Reading a tokenizer's folder or Hub name, with the meaning that `AutoTokenizer` gives it."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from megabpdec.data import tokenizer_formats as formats
from megabpdec.data import vocabulary_files
from megabpdec.data.hf_folder import TOKENIZER_FILES, open_hf_folder
from megabpdec.data.tokenizer_formats import LoadedFiles
from megabpdec.data.tokenizer_saving import TOKEN_SETTINGS, VERBATIM_CLASS, class_settings
from megabpdec.errors import UserError, first_line
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

CONFIG_FILE = "tokenizer_config.json"
CLASS_BY_FILE = {"tokenizer.json": VERBATIM_CLASS, "vocab.txt": "BertTokenizer", "vocab.json": "RobertaTokenizer"}
OTHER_SETTINGS = ("padding_side", "truncation_side", "model_input_names", "split_special_tokens", formats.KEPT_AS_TEXT)
TOKEN_LISTS = ("added_tokens_decoder", "extra_special_tokens", "model_specific_special_tokens")  # we write none of them


def read_from_hub(name: str) -> LoadedFiles:
    try:
        return _read_with_transformers(name, name, "AutoTokenizer")
    except ValueError:  # it can't choose a class for an old model that names none
        folder = open_hf_folder(name)
        folder.fetch(folder.find(*TOKENIZER_FILES))
        return read_folder(folder.path)


def read_folder(folder: Path) -> LoadedFiles:
    config = read_optional(folder / CONFIG_FILE)
    if config.get("tokenizer_class") and (folder / "tokenizer.json").is_file():
        loaded = read_verbatim(folder)
        if _states_nothing_more(folder, config, loaded):  # saves the seconds that importing transformers takes
            return loaded
    model_config = read_optional(folder / "config.json")
    if config.get("tokenizer_class") or model_config.get("tokenizer_class") or model_config.get("model_type"):
        return _read_decoded(folder, "AutoTokenizer", config=_hf_config(model_config))

    # `AutoTokenizer` can't choose a class for this folder, so its vocabulary file does.
    path = vocabulary_files.find_vocabulary_file(folder)
    if path.suffix == ".model" and model_config:  # each model has its own order of ids
        return _read_decoded(folder, "AutoTokenizer", config=_hf_config(open_hf_folder(str(folder)).config))
    if path.suffix == ".model" or not any((folder / name).is_file() for name in vocabulary_files.SETTINGS_FILES):
        return vocabulary_files.read_vocabulary_file(path)
    if path.name == "vocab.txt" and config.get("do_lower_case") is None:
        flags, assumptions = vocabulary_files.choose_flags(path)
        return _read_decoded(folder, "BertTokenizer", **flags)._replace(assumptions=assumptions)
    return _read_decoded(folder, CLASS_BY_FILE[path.name])


def read_verbatim(folder: Path) -> LoadedFiles:
    """tokenizer.json as it is, with the roles that tokenizer_config.json names."""
    backend = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    return LoadedFiles(backend, _kept_settings(read_json(folder / CONFIG_FILE)))


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _kept_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that we use or save again."""
    tokens = {name: _text_of(config[name]) for name in TOKEN_SETTINGS if config.get(name)}
    return tokens | {name: config[name] for name in OTHER_SETTINGS if config.get(name)}


def _text_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _states_nothing_more(folder: Path, config: dict[str, Any], loaded: LoadedFiles) -> bool:
    """Whether `transformers` would leave tokenizer.json as it is, as it does in the folders that we write."""
    backend = loaded.backend
    named = [value for name, value in config.items() if name.endswith("_token") and value]
    named += config.get("additional_special_tokens") or []
    is_verbatim = config["tokenizer_class"] in (VERBATIM_CLASS, "TokenizersBackend")  # its name in version 5
    return (
        (is_verbatim or class_settings(backend, loaded.settings).items() <= config.items())
        and set(map(_text_of, named)) <= set(formats.special_tokens(backend))
        and not any(config.get(name) for name in (*TOKEN_LISTS, "auto_map"))
        and not any((folder / name).is_file() for name in ("special_tokens_map.json", "added_tokens.json"))
        and not (backend.padding or backend.truncation)
    )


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
        raise _unsupported(name, f"it needs another program ({first_line(error)})") from None
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise _unsupported(name, "it comes with its own code, which is never run") from None
    if len(loaded) <= len(loaded.all_special_ids):  # what transformers builds when files are missing
        raise UserError(f"{name} holds no tokenizer's vocabulary. Give the folder or file that does.")
    if not loaded.is_fast or type(loaded.backend_tokenizer.pre_tokenizer) is pre_tokenizers.PreTokenizer:
        raise _unsupported(name, f"its class, {type(loaded).__name__}, splits text with Python code")
    settings = {key: getattr(loaded, key, loaded.init_kwargs.get(key)) for key in (*TOKEN_SETTINGS, *OTHER_SETTINGS)}
    backend = loaded.backend_tokenizer
    return LoadedFiles(backend, _kept_settings(settings), [*_check_code(name, loaded), *_check_entries(name, backend)])


def _check_code(name: str, loaded: Any) -> list[str]:
    """`transformers` quietly uses one of its own classes in place of a tokenizer's code, if it has one that fits."""
    classes = loaded.init_kwargs.get("auto_map") or {}
    if isinstance(classes, Mapping) and "AutoTokenizer" not in classes:
        return []
    return [
        f"{name} comes with its own code (auto_map in {CONFIG_FILE}), which is never run. It is read as "
        f"`transformers` reads it without that code, with {type(loaded).__name__}. That code may give other ids."
    ]


def _unsupported(name: str, cause: str) -> UserError:
    return UserError(
        f"The tokenizer {name} can't be used, because {cause}. Only tokenizers that run on the `tokenizers` library "
        "can be. Make one with `megabpdec tokenizer`. For a WordPiece vocabulary, you can instead put spaces between "
        "the words of your text, and name its vocab.txt."
    )


def _check_entries(name: str, backend: Tokenizer) -> list[str]:
    """`BertTokenizer` lowercases and strips marks unless it is told not to, whatever its vocabulary holds."""
    normalizer = backend.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer) or not normalizer.lowercase:
        return []
    implied = vocabulary_files.implied_flags(backend.get_vocab(with_added_tokens=False))
    if implied["do_lower_case"] and (implied["strip_accents"] or normalizer.strip_accents is False):
        return []
    held, setting = ("accents or marks", "strip_accents") if implied["do_lower_case"] else ("capitals", "do_lower_case")
    return [
        f"{name} has entries with {held}, which `transformers` removes from text, so those entries never occur. "
        f"If that is wrong, set {setting} to false in its {CONFIG_FILE}."
    ]
