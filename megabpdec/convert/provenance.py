"""What a model's folder says about its origin, its licence and its use."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megabpdec.checkpoint.format import Record
from megabpdec.checkpoint.provenance import NOTICE, Provenance
from megabpdec.errors import first_line
from megabpdec.files import read_json

log = logging.getLogger(__name__)

CARD = "README.md"
OWN_KEY = "megabpdec"  # in config.json: holds what the stock config can't say, and `transformers` ignores it
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# From the root or a home folder, and not a part of a URL, a fraction or a closing tag.
LOCAL_PATH = re.compile(r"(?<![\w/<.~*)\]-])(?:file://|~)?(?:/[\w.@+-]+(?: [\w.@+-]+){0,2}(?=/))+/[\w.@+-]+")


class Card(NamedTuple):
    metadata: dict[str, str | list[str]]  # those entries of its front matter that are a text or a list of texts
    body: str


def read_provenance(folder: Path, max_positions: int) -> Provenance:
    config, metadata = _settings(folder / "config.json"), read_card(folder).metadata
    lengths = [
        *(_settings(path).get("max_seq_length") for path in sorted(folder.glob("sentence_*_config.json"))),
        _settings(folder / "tokenizer_config.json").get("model_max_length"),
        config.get(OWN_KEY, {}).get("trained_length"),
    ]
    length = next((length for length in lengths if isinstance(length, int) and length > 0), max_positions)
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder.resolve()))  # the Hub's client lays it out so
    name = cached[1].replace("--", "/") if cached else folder.resolve().name
    stated = metadata.get("base_model", [])
    bases = [name] if cached else [stated] if isinstance(stated, str) else stated
    notices = sorted(path for path in folder.glob("*") if re.match(NOTICE, path.name) and path.is_file())
    classifier = {key: config.get(key) for key in ("classifier_pooling", "classifier_dropout")}
    return Provenance(
        trained_length=min(length, max_positions),
        name=name,
        base_models=list(filter(HUB_NAME.fullmatch, bases)),
        license={key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata},
        notices={path.name: _text(path) for path in notices},
        classifier={key: value for key, value in classifier.items() if isinstance(value, str | float | int)},
    )


def provenance_of(record: Record) -> Provenance:
    """Of a run's weights."""
    source, began_from = record.source, record.config.model.init_from or ""
    if not source.name and HUB_NAME.fullmatch(began_from):  # all that version 1 recorded; its paths are absolute
        source = source.model_copy(update={"name": began_from, "base_models": [began_from]})
    return source.model_copy(update={"trained_length": source.length_after(record.config.data.seq_len)})


def read_card(folder: Path) -> Card:
    """Without the paths that the scripts which made the model have left in it."""
    text = _text(folder / CARD) if (folder / CARD).is_file() else ""
    parts = re.fullmatch(r"\s*---\n(.*?)^---[ \t]*$(.*)", text, re.DOTALL | re.MULTILINE)
    front, body = parts.groups() if parts else ("", text)
    try:
        entries = yaml.load(front, yaml.BaseLoader)  # which keeps the language `no` a text
    except (yaml.YAMLError, RecursionError) as error:
        log.warning(
            "The front matter of %s isn't YAML, so it states no licence. (%s)", folder / CARD, first_line(error)
        )
        entries = None

    def is_plain(value: Any) -> bool:
        return isinstance(value, str) and value not in ("", "null", "~") and not LOCAL_PATH.search(value)

    metadata: dict[str, str | list[str]] = {}
    for key, value in entries.items() if isinstance(entries, dict) else ():
        if isinstance(value, list) and any(map(is_plain, value)):
            metadata[key] = list(dict.fromkeys(filter(is_plain, value)))
        elif is_plain(value):
            metadata[key] = value
    return Card(metadata, LOCAL_PATH.sub("PATH", body).strip())


def write_card(folder: Path, card: Card, provenance: Provenance) -> None:
    """With the base model and its licence, which hold for whatever derives from it."""
    lineage = ({"base_model": provenance.base_models} if provenance.base_models else {}) | provenance.license
    front = yaml.safe_dump(card.metadata | lineage, sort_keys=False, allow_unicode=True)
    for name, text in ({CARD: f"---\n{front}---\n\n{card.body}\n"} | provenance.notices).items():
        (folder / name).write_text(text, encoding="utf-8")


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")
