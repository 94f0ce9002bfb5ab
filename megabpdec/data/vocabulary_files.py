"""Reading a vocabulary file: tokenizer.json, vocab.txt, vocab.json with merges.txt, or a SentencePiece .model."""

import re
from collections.abc import Collection
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from megabpdec.data import tokenizer_formats as formats
from megabpdec.data.hf_folder import VOCABULARY_FILES
from megabpdec.data.tokenizer_formats import LoadedFiles
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SPECIAL_ENTRY = re.compile(r"\[.+\]|<.+>")  # such as [MASK] or [unused1]
HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")


def find_vocabulary_file(folder: Path) -> Path:
    for pattern in VOCABULARY_FILES:
        matches = sorted(folder.glob(pattern))
        if len(matches) > 1:
            raise UserError(f"{folder} holds several {pattern} files. Name the one to use.")
        if matches:
            return matches[0]
    raise UserError(f"{folder} holds no tokenizer: expected one of {', '.join(VOCABULARY_FILES)}.")


def read_vocabulary_file(path: Path) -> LoadedFiles:
    """Special tokens that the file lacks are appended."""
    backend, settings, assumptions = read_pipeline(path)
    assumptions = list(assumptions)
    beside = " and ".join(name for name in SETTINGS_FILES if path.with_name(name).is_file())
    if beside:
        assumptions.append(f"Naming {path} leaves out settings in {beside}. To use them, give the folder.")
    roles = formats.usual_roles(backend) | formats.find_roles(backend, {})
    missing = ", ".join(token for token in roles.values() if backend.token_to_id(token) is None)
    if missing and backend.id_to_token(backend.get_vocab_size()) is not None:  # the next id is taken
        raise UserError(f"{path} lacks {missing}, and repeats an entry. Write the missing tokens at its end.")
    if missing:
        assumptions.append(f"{path} lacks {missing}: added at the end of the vocabulary.")
    formats.mark_special(backend, roles)
    if backend.post_processor is None:
        formats.frame_as_pretraining(backend, roles)
    return LoadedFiles(backend, {**settings, **roles}, assumptions)


def read_pipeline(path: Path) -> LoadedFiles:
    if path.suffix == ".model":
        backend = formats.sentencepiece(path.read_bytes(), [])
        return LoadedFiles(backend, {formats.KEPT_AS_TEXT: formats.special_tokens(backend)})
    if path.name.endswith(("vocab.json", "merges.txt")):
        return LoadedFiles(_read_byte_level(path), {})
    if path.suffix == ".json":
        return LoadedFiles(Tokenizer.from_str(read_text(path)), {})
    return _read_wordpiece(path)


def read_lines(path: Path) -> list[str]:
    return read_text(path).removesuffix("\n").split("\n")


def _read_byte_level(path: Path) -> Tokenizer:
    stem = path.name.removesuffix("vocab.json").removesuffix("merges.txt")  # as in gpt2-vocab.json
    files = [path.with_name(stem + ending) for ending in ("vocab.json", "merges.txt")]
    if not all(file.is_file() for file in files):
        raise UserError(f"A BPE tokenizer needs both {files[0]} and {files[1]}.")
    merges = [line.split() for line in read_lines(files[1]) if line.strip() and not line.startswith("#version")]
    backend = Tokenizer(models.BPE(read_json(files[0]), [(left, right) for left, right in merges]))
    if backend.token_to_id("\u0120") is None:  # how the byte-level alphabet writes a space
        raise UserError(f"{files[0]} is not a byte-level vocabulary. Give its tokenizer.json instead.")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_wordpiece(path: Path) -> LoadedFiles:
    entries = [line.rstrip() for line in read_lines(path)]  # as `transformers` reads them
    if "[UNK]" not in entries:
        raise UserError(f"{path} is not a WordPiece vocab.txt: it has no line that reads [UNK].")
    flags, assumptions = choose_flags(path)
    return LoadedFiles(formats.bert_pipeline(entries, **flags), {}, assumptions)


def choose_flags(path: Path) -> tuple[dict[str, bool], list[str]]:
    """BERT's flags for a vocab.txt, as the config beside it states them or else as its entries imply. Then a note."""
    config_file = path.with_name("tokenizer_config.json")
    config = read_json(config_file) if config_file.is_file() else {}
    flags = implied_flags([line.rstrip() for line in read_lines(path)])
    flags["strip_accents"] &= bool(config.get("do_lower_case", True))
    stated = {name: config[name] for name in flags if config.get(name) is not None}
    if stated:
        return flags | stated, []
    if not flags["do_lower_case"]:
        evidence = "has capitals, so case and accents are kept"
    elif flags["strip_accents"]:
        evidence = "has no capitals or accents, so text is lowercased and its accents are stripped"
    else:
        evidence = "has accents or other marks but no capitals, so text is lowercased and its marks are kept"
    if not flags["tokenize_chinese_chars"]:
        evidence += ". It has words of several Chinese characters, so these are not split apart"
    return flags, [f"{path} {evidence}. To decide otherwise, set do_lower_case in a tokenizer_config.json."]


def implied_flags(entries: Collection[str]) -> dict[str, bool]:
    """A vocab.txt doesn't say how text was normalized. Each of BERT's steps is used unless it would alter entries."""
    text = "\n".join(entry for entry in entries if not SPECIAL_ENTRY.fullmatch(entry))
    uncasing = normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True)
    han = [entry for entry in entries if HAN.search(entry)]
    characters = sum(len(entry) == 1 for entry in han)
    continuations = sum(len(entry) == 3 and entry.startswith("##") for entry in han)
    words = len(han) - characters - continuations
    has_han_words = 10 * words > characters  # a few may have been written over unused entries
    return {
        "do_lower_case": text == text.lower(),
        "strip_accents": uncasing.normalize_str(text) == text,
        # Left together, text without spaces would be unknown unless most characters have a "##" form.
        "tokenize_chinese_chars": not (has_han_words and 2 * continuations >= characters),
    }
