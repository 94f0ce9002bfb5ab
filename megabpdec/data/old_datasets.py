"""Datasets that record no tokenizer `rules`. The releases that made them read some tokenizer files differently."""

import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import models

from megabpdec.data import tokenizer_formats as formats
from megabpdec.data import vocabulary_files
from megabpdec.data.dataset_tokenizer import TokenizerEntry, difference
from megabpdec.data.hf_folder import VOCABULARY_FILES, HFFolder
from megabpdec.data.indexed_dataset import IndexedDataset
from megabpdec.data.tokenizer import Tokenizer, load_saved_tokenizer, load_tokenizer
from megabpdec.data.tokenizer_folders import CONFIG_FILE, read_optional
from megabpdec.data.tokenizer_saving import VERBATIM_CLASS
from megabpdec.errors import UserError

log = logging.getLogger(__name__)


def load_tokenizer_as_before(name: str, entries: Sequence[TokenizerEntry], stored: Tokenizer | None) -> Tokenizer:
    """The reading of `name` that made the datasets with these entries. `stored` is a resumed run's copy."""
    if stored:
        return _for_resuming(name, stored)
    current = load_tokenizer(name)
    earlier = _earlier_reading(Path(current.name)) if entries else None
    if earlier is None:
        return current
    is_same = (earlier.fingerprint, earlier.rules) == (current.fingerprint, current.rules)
    if is_same or {entry["fingerprint"] for entry in entries} != {earlier.fingerprint}:
        return current
    log.warning(
        f"The data was made by an earlier release, which read the tokenizer {name} by other rules. This run keeps to "
        "those, so that the model's tokenizer fits its data. For today's rules, preprocess the text again."
    )
    return earlier


def _for_resuming(name: str, stored: Tokenizer) -> Tokenizer:
    """The run's own copy, unless `name` has become another tokenizer, which resuming then refuses."""
    try:
        current = load_tokenizer(name)
        has_changed = difference(stored, current) and difference(stored, _earlier_reading(Path(name)) or current)
    except UserError as error:
        log.warning(f"The run goes on with its own copy of the tokenizer, since data.tokenizer doesn't load. {error}")
        return stored
    return current if has_changed else stored


def _earlier_reading(path: Path) -> Tokenizer | None:
    """None if `transformers` read it, as it does today."""
    folder = HFFolder(str(path), path)
    if folder.find("tokenizer.json") and read_optional(path / CONFIG_FILE).get("tokenizer_class") == VERBATIM_CLASS:
        return load_saved_tokenizer(path)
    if folder.find("config.json", CONFIG_FILE) or not (path.is_file() or folder.find(*VOCABULARY_FILES)):
        return None
    file = vocabulary_files.find_vocabulary_file(path) if path.is_dir() else path
    backend, settings, _ = vocabulary_files.read_pipeline(file)
    if file.suffix == ".model":
        backend = _earlier_sentencepiece(file)
    elif file.suffix != ".json" and isinstance(backend.model, models.WordPiece):
        entries = vocabulary_files.read_lines(file)
        text = "".join(entry for entry in entries if not vocabulary_files.SPECIAL_ENTRY.fullmatch(entry))
        has_accents = re.search("[\u0300-\u036f]", unicodedata.normalize("NFD", text))
        lowercase = text == text.lower()
        backend = formats.bert_pipeline(entries, lowercase, lowercase and not has_accents, tokenize_chinese_chars=True)
    roles = formats.usual_roles(backend)
    formats.add_special_tokens(backend, roles)
    return Tokenizer(str(path), backend, roles, settings=settings)


def _earlier_sentencepiece(file: Path) -> tokenizers.Tokenizer:
    """It had no rule for a leading space. User-defined symbols were added tokens in BPE, and else ordinary pieces."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # slow to import

    proto = ModelProto.FromString(file.read_bytes())
    symbols = [piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    for symbol in symbols:
        symbol.type = symbol.UNUSED  # which gets no rule of its own
    backend = formats.sentencepiece(proto.SerializeToString(), [])
    pipeline = json.loads(backend.to_str()) | {"normalizer": formats.later_steps(backend)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    if isinstance(backend.model, models.BPE):
        backend.add_tokens([symbol.piece for symbol in symbols])
    return backend


def warn_of_spelt_out_tokens(datasets: Sequence[IndexedDataset], tokenizer: Tokenizer) -> None:
    """Those releases read every special token in a text as text."""
    custom = [token.content for token in tokenizer.custom_tokens if token.special]
    old = [each for each in datasets if "tokenizer" in each.metadata and "rules" not in each.metadata["tokenizer"]]
    if custom and old:
        log.warning(
            f"{old[0].prefix} was made by an earlier release, which spelt out special tokens such as {custom[0]}. "
            "If its text has them, preprocess it again, or the model won't learn their ids."
        )
