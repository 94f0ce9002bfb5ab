"""What a model's folder says about its origin, its licence and its use.

A trained model in our own terms. Every format is read into one of these, and written from one.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from torch import Tensor

from megabpdec.checkpoint.format import NOTICE, Checkpoint, CheckpointMetadata, Provenance
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError, first_line
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import Weights, pair_shapes, shapes
from megabpdec.optim.build import MOMENTS
from megabpdec.utils.files import read_json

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


def provenance_of(record: CheckpointMetadata) -> Provenance:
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


class Stored(NamedTuple):
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Pretrained:
    name: str
    architecture: Architecture
    read: Weights
    carried: dict[str, Tensor]  # what it has of `pair_shapes`, and the tensors of sentence-transformers' modules
    tokenizer: Tokenizer | None
    dropout: float
    has_head: bool = True
    most_padding: int = 0  # rows at the vocabulary's end that may stand for no token
    stock_folder: Path | None = None  # where `transformers` can load it from
    checkpoint: Checkpoint | None = None  # if it is one of ours
    moments: dict[str, Weights] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        record, architecture = checkpoint.record, checkpoint.record.architecture
        trained_pair = pair_shapes(architecture) if architecture.has_pair_head else {}
        return cls(
            str(checkpoint.path),
            architecture,
            checkpoint.read,
            checkpoint.carried() | {name: checkpoint.read(name).clone() for name in trained_pair},
            checkpoint.tokenizer(),
            record.config.model.dropout,
            checkpoint=checkpoint,
            moments={moment: partial(checkpoint.read, kind=moment) for moment in MOMENTS},
            provenance=provenance_of(record),
        )

    @property
    def trained_length(self) -> int:
        """The longest input that it was trained on, or else that it accepts."""
        return min(self.provenance.trained_length or self.architecture.max_positions, self.architecture.max_positions)

    def encoder_names(self) -> list[str]:
        """Of the encoder's tensors and its head's."""
        names = shapes(self.architecture.encoder_only())
        return [name for name in names if self.has_head or not name.startswith("head.")]

    def resized(self, edits: Mapping[str, Callable[[Tensor], Tensor]], **sizes: Any) -> Self:
        """With some tensors, and their moments, edited as they are read. `sizes` are the architecture's new ones."""

        def edited(read: Weights) -> Weights:
            return lambda name: edits[name](read(name)) if name in edits else read(name)

        return replace(
            self,
            architecture=replace(self.architecture, **sizes),
            read=edited(self.read),
            moments={moment: edited(read) for moment, read in self.moments.items()},
        )


def cannot_reproduce(name: str, difference: str) -> UserError:
    return UserError(f"Can't reproduce {name} exactly: {difference}.")


def require_assumed(name: str, settings: Mapping[str, Any], assumed: Mapping[str, Any]) -> None:
    for key, value in assumed.items():
        if settings.get(key, value) != value:
            raise cannot_reproduce(name, f"it has {key}={settings[key]}, and we need {value}")
