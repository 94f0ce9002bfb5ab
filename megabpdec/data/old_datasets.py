"""Datasets that record no tokenizer `rules`. The releases that made them read some tokenizer files differently."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tokenizers import models, normalizers

from megabpdec.data import tokenizer_formats as formats
from megabpdec.data import vocabulary_files
from megabpdec.data.dataset_tokenizer import TokenizerEntry, difference
from megabpdec.data.hf_folder import VOCABULARY_FILES, HFFolder
from megabpdec.data.indexed_dataset import IndexedDataset
from megabpdec.data.tokenizer import Tokenizer, load_saved_tokenizer, load_tokenizer
from megabpdec.data.tokenizer_folders import CONFIG_FILE, read_optional
from megabpdec.data.tokenizer_saving import VERBATIM_CLASS

log = logging.getLogger(__name__)


def load_tokenizer_as_before(name: str, entries: Sequence[TokenizerEntry], stored: Tokenizer | None) -> Tokenizer:
    """The reading of `name` that made the datasets with these entries. `stored` is a resumed run's copy."""
    current = load_tokenizer(name)
    earlier = _earlier_reading(Path(current.name)) or current
    if stored:
        return current if difference(stored, current) and difference(stored, earlier) else stored
    is_same = (earlier.fingerprint, earlier.rules) == (current.fingerprint, current.rules)
    if is_same or {entry["fingerprint"] for entry in entries} != {earlier.fingerprint}:
        return current
    log.warning(
        f"The data was made by an earlier release, which read the tokenizer {name} by other rules. This run keeps to "
        "those, so that the model's tokenizer fits its data. For today's rules, preprocess the text again."
    )
    return earlier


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
        backend.normalizer = normalizers.Sequence(formats.later_steps(backend))
    elif file.suffix != ".json" and isinstance(backend.model, models.WordPiece):
        entries = vocabulary_files.read_lines(file)
        text = "".join(entry for entry in entries if not vocabulary_files.SPECIAL_ENTRY.fullmatch(entry))
        has_accents = re.search("[\u0300-\u036f]", unicodedata.normalize("NFD", text))
        lowercase = text == text.lower()
        backend = formats.bert_pipeline(entries, lowercase, lowercase and not has_accents, tokenize_chinese_chars=True)
    roles = formats.usual_roles(backend)
    formats.add_special_tokens(backend, roles)
    return Tokenizer(str(path), backend, roles, settings=settings)


def warn_of_spelt_out_tokens(datasets: Sequence[IndexedDataset], tokenizer: Tokenizer) -> None:
    """Those releases read every special token in a text as text."""
    custom = [token.content for token in tokenizer.custom_tokens if token.special]
    old = [each for each in datasets if "tokenizer" in each.metadata and "rules" not in each.metadata["tokenizer"]]
    if custom and old:
        log.warning(
            f"{old[0].prefix} was made by an earlier release, which spelt out special tokens such as {custom[0]}. "
            "If its text has them, preprocess it again, or the model won't learn their ids."
        )
