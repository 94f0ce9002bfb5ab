"""Reading a bare tokenizer file: tokenizer.json, vocab.txt, vocab.json with merges.txt, or a SentencePiece .model."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from megabpdec.data import tokenizer_formats as formats
from megabpdec.data.hf_folder import VOCABULARY_FILES
from megabpdec.data.tokenizer_formats import LoadedFiles
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
FLAGS = ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
BRACKETED = re.compile(r"\[.+\]|<.+>")
HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")
MIN_HAN_WORDS = 0.02  # as a share of the Han characters; fewer are strays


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
    backend, settings, assumptions = _read_pipeline(path)
    assumptions = list(assumptions)
    beside = [name for name in SETTINGS_FILES if path.with_name(name).is_file()]
    if beside:
        assumptions.append(
            f"Naming {path} leaves out settings in {' and '.join(beside)}. To use them, give the folder."
        )
    roles = formats.usual_roles(backend) | formats.find_roles(backend, {})
    missing = [token for token in roles.values() if backend.token_to_id(token) is None]
    if missing:
        assumptions.append(f"{path} lacks {', '.join(missing)}: added at the end of the vocabulary.")
        backend = _without_gaps(backend)
    formats.mark_special(backend, roles)
    if backend.post_processor is None:
        formats.frame_as_pretraining(backend, roles)
    return LoadedFiles(backend, {**settings, **roles}, assumptions)


def _read_pipeline(path: Path) -> LoadedFiles:
    if path.suffix == ".model":
        backend = formats.sentencepiece(path.read_bytes(), [])
        return LoadedFiles(backend, {formats.KEPT_AS_TEXT: formats.special_tokens(backend)})
    if path.name.endswith(("vocab.json", "merges.txt")):
        return LoadedFiles(_read_byte_level(path), {})
    if path.suffix == ".json":
        return LoadedFiles(read_tokenizer_json(path), {})
    return _read_wordpiece(path)


def read_tokenizer_json(path: Path) -> Tokenizer:
    return Tokenizer.from_str(read_text(path))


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


def _without_gaps(backend: Tokenizer) -> Tokenizer:
    """A repeated entry leaves an id unused, and an appended token would then get an id that is taken."""
    taken = set(backend.get_vocab().values())
    gaps = sorted(set(range(max(taken))) - taken)
    if not gaps:
        return backend
    pipeline = json.loads(backend.to_str())
    pipeline["model"]["vocab"] |= {f"[unused id {index}]": index for index in gaps}
    return Tokenizer.from_str(json.dumps(pipeline))


def read_lines(path: Path) -> list[str]:
    return read_text(path).removesuffix("\n").split("\n")


def _read_wordpiece(path: Path) -> LoadedFiles:
    entries = [line.rstrip() for line in read_lines(path)]  # as `transformers` reads them
    if "[UNK]" not in entries:
        raise UserError(f"{path} is not a WordPiece vocab.txt: it has no line that reads [UNK].")
    config_file = path.with_name("tokenizer_config.json")
    flags, assumptions = choose_flags(path, read_json(config_file) if config_file.is_file() else {})
    return LoadedFiles(
        formats.bert_pipeline({entry: index for index, entry in enumerate(entries)}, flags), {}, assumptions
    )


def _implied_flags(entries: Sequence[str]) -> dict[str, bool]:
    """A vocab.txt doesn't say how text was normalized. Each of BERT's steps is used unless it would alter entries."""
    words = [entry.removeprefix("##") for entry in entries if not BRACKETED.fullmatch(entry)]
    text = "\n".join(words)
    stripping = normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True)
    return {
        "do_lower_case": text == text.lower(),
        "strip_accents": stripping.normalize_str(text) == text,  # it lowercases too
        "tokenize_chinese_chars": not _spells_han_words(entries),
    }


def _spells_han_words(entries: Sequence[str]) -> bool:
    """Whether Han characters join in the entries, and have the "##" forms that text without spaces then needs."""
    han = [entry for entry in entries if HAN.search(entry)]
    characters = sum(len(entry) == 1 for entry in han)
    continuations = sum(len(entry) == 3 and entry.startswith("##") for entry in han)
    words = len(han) - characters - continuations
    return words > MIN_HAN_WORDS * characters and 2 * continuations >= characters


def choose_flags(path: Path, config: Mapping[str, Any]) -> tuple[dict[str, bool], list[str]]:
    """BERT's flags for a vocab.txt, and a note of what was inferred. What `config` states is never overruled."""
    stated = {name: config[name] for name in FLAGS if isinstance(config.get(name), bool)}
    flags = _implied_flags([line.rstrip() for line in read_lines(path)])
    if "do_lower_case" in stated:
        return flags | {"strip_accents": flags["strip_accents"] and stated["do_lower_case"]} | stated, []
    if not flags["do_lower_case"]:
        evidence = "has capitals, so case and accents are kept"
    elif flags["strip_accents"]:
        evidence = "has no capitals or accents, so text is lowercased and its accents are stripped"
    else:
        evidence = "has accents or other marks but no capitals, so text is lowercased and its marks are kept"
    if not flags["tokenize_chinese_chars"]:
        evidence += ". It has words of several Chinese characters, so these are not split apart"
    if any(flags[name] != value for name, value in stated.items()):
        evidence += ", except as tokenizer_config.json says otherwise"
    return flags | stated, [f"{path} {evidence}. To decide otherwise, set do_lower_case in a tokenizer_config.json."]


def read_vocabulary_file_as_before(path: Path) -> LoadedFiles:
    """The file as it was read for the datasets that record no `rules`."""
    backend, settings, _ = _read_pipeline(path)
    if path.suffix == ".model":
        backend.normalizer = normalizers.Sequence(formats.later_steps(backend))
    elif path.suffix != ".json" and isinstance(backend.model, models.WordPiece):
        entries = read_lines(path)
        letters = "".join(entry for entry in entries if not BRACKETED.fullmatch(entry))
        lowercase = letters == letters.lower()
        strip_accents = lowercase and not re.search("[\u0300-\u036f]", unicodedata.normalize("NFD", letters))
        flags = {"do_lower_case": lowercase, "strip_accents": strip_accents, "tokenize_chinese_chars": True}
        backend = formats.bert_pipeline({entry: index for index, entry in enumerate(entries)}, flags)
    roles = formats.usual_roles(backend)
    formats.add_special_tokens(backend, roles)
    return LoadedFiles(backend, {**settings, **roles})
