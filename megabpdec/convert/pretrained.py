"""`Pretrained`: a trained model in no particular format. Every format is read into one, and written from one.

Below it are the parts that all formats share: renaming tensors, and the provenance (trained length, base model and
licence) that is read from a model's folder and passed on in its model card.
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

from megabpdec.checkpoint.format import NOTICE_FILE, Checkpoint, Provenance
from megabpdec.config.loading import parse_yaml
from megabpdec.data.hf_folder import CARD_FILE, HUB_NAME, HFConfig, HFFolder
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import DELTAS, DETECTOR, GENERATOR
from megabpdec.model.init import Weights, shapes, with_whole_tables
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

log = logging.getLogger(__name__)

EXTRA_CONFIG_KEY = "megabpdec"  # in config.json, for what `transformers` has no setting for; it ignores this key
GENERATOR_FOLDER = "generator"  # in the folder of an exported discriminator
PLAIN_DTYPES = ("float64", "float32", "float16", "bfloat16", "F64", "F32", "F16", "BF16")  # in torch and safetensors
# A path from the root or a home folder, but not a part of a URL, a fraction or a closing tag.
LOCAL_PATH = re.compile(r"(?<![\w/<.~*)\]-])(?:file://|~)?(?:/[\w.@+-]+(?: [\w.@+-]+){0,2}(?=/))+/[\w.@+-]+")


@dataclass(frozen=True)
class Pretrained:
    name: str  # for messages
    architecture: Architecture
    read: Weights  # loads one unsharded tensor, by our name for it
    # Tensors that are kept through import, training and export even if no run trains them: the pooler, the
    # sentence-pair classifier, and the weights of sentence-transformers' modules.
    passthrough: dict[str, Tensor]
    tokenizer: Tokenizer | None
    dropout: float
    has_head: bool = True  # False for a bare encoder, which has no masked-LM head
    max_vocab_padding: int = 0  # up to this many rows at the end of the embedding matrix may be padding
    hf_folder: HFFolder | None = None  # set if the model was read from Hugging Face's format
    hf_tensors: Mapping[str, "LazyTensor"] = field(default_factory=dict)  # those of `hf_folder`, by their names there
    checkpoint: Checkpoint | None = None  # set if the model is one of our checkpoints
    averaged: tuple[Checkpoint, ...] = ()  # those that the model is the mean of. `checkpoint` is the last of them
    optimizer_state: dict[str, Weights] = field(default_factory=dict)  # a reader for each state name
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """For a run of replaced-token detection, this is the discriminator, with its detector in `passthrough`."""
        metadata, architecture = checkpoint.metadata, checkpoint.metadata.architecture
        trained_heads = [name for name in metadata.writers if name.startswith(("pair.", DETECTOR))]
        return cls(
            name=str(checkpoint.path),
            architecture=architecture,
            read=with_whole_tables(checkpoint.read, architecture),
            passthrough=checkpoint.passthrough() | {name: checkpoint.read(name).clone() for name in trained_heads},
            tokenizer=checkpoint.tokenizer,
            dropout=metadata.config.model.dropout,
            has_head=not architecture.generator,
            checkpoint=checkpoint,
            optimizer_state={name: partial(checkpoint.read, kind=name) for name in checkpoint.optimizer_state},
            provenance=run_provenance(metadata.source, metadata.config.model.init_from, metadata.config.data.seq_len),
        )

    def generator(self) -> "Pretrained":
        """The masked LM that this discriminator was trained with."""
        assert self.architecture.generator
        return Pretrained(
            name=f"the generator of {self.name}",
            architecture=self.architecture.generator,
            read=lambda name: self.read(GENERATOR + name),
            passthrough={},
            tokenizer=self.tokenizer,
            dropout=self.dropout,
            provenance=self.provenance.model_copy(update={"modules": {}}),
        )

    @property
    def trained_length(self) -> int:
        """The longest input that the model was trained on or, if that is unknown, the longest that it accepts."""
        return min(self.provenance.trained_length or self.architecture.max_positions, self.architecture.max_positions)

    @property
    def averaged_steps(self) -> list[int]:
        return [checkpoint.metadata.progress.step for checkpoint in self.averaged]

    def encoder_names(self) -> list[str]:
        """The names of the encoder's tensors, and of its masked-LM head's if it has one."""
        names = shapes(self.architecture.encoder_only())
        return [name for name in names if self.has_head or not name.startswith("head.")]

    def resized(self, edits: Mapping[str, Callable[[Tensor], Tensor]], **sizes: Any) -> Self:
        """A copy with new `sizes`, which applies `edits` to the named tensors and their optimizer state on reading.

        A generator's tensors of the same names are edited too.
        """
        edits = {**edits, **{GENERATOR + name: edit for name, edit in edits.items()}} | {
            DELTAS[name]: edit for name, edit in edits.items() if name in DELTAS
        }

        def edited(read: Weights) -> Weights:
            return lambda name: edits[name](read(name)) if name in edits else read(name)

        return replace(
            self,
            architecture=replace(self.architecture, **sizes),
            read=edited(self.read),
            optimizer_state={name: edited(read) for name, read in self.optimizer_state.items()},
        )


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # until this is called, the tensor stays in its file. Floats are read as fp32
    kind: str = "float32"  # the stored dtype, or what else the tensor is stored as


def require_plain_weights(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Integers and 8-bit floats mean nothing without their scales. Buffers, such as masks, may have any dtype."""
    for key, (shape, _, kind) in tensors.items():
        if key.endswith(("weight", "bias")) and len(shape) < 4 and kind not in PLAIN_DTYPES:  # GPT-2's mask is a bias
            raise UserError(
                f"In {path}, {key} is stored as {kind}, not as fp32, fp16 or bf16 values. "
                "If the model is quantized, use the one that it was quantized from."
            )


# Maps our module names to another format's. The entry `layer` is the prefix of the encoder's layers, and the entries
# `layer.…` are relative to one layer. Where our tensor stacks several of theirs, their names are separated by spaces.
NameMap = dict[str, str]


def translate_name(name: str, name_map: NameMap, layer_name: Callable[[int], str] = str) -> list[str]:
    """The other format's names for one of our tensors. No format has our decoder, so its layers become `layer.<i>`."""
    module, _, parameter = name.rpartition(".")
    prefix = ""
    if module.startswith(("encoder.", "decoder.")):
        stack, index, inner = module.split(".", 2)
        prefix = f"{name_map['layer']}.{layer_name(int(index))}." if stack == "encoder" else f"layer.{index}."
        module = f"layer.{inner}"
    return [f"{prefix}{theirs}.{parameter}" for theirs in name_map[module].split()]


def cannot_reproduce(name: str, difference: str) -> UserError:
    return UserError(f"Can't reproduce {name} exactly: {difference}.")


def require_settings(name: str, settings: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Refuses the model `name` if it has one of the required settings with another value."""
    for setting, value in required.items():
        if settings.get(setting, value) != value:
            raise cannot_reproduce(name, f"it has {setting}={settings[setting]}, and only {value} is supported")


def read_provenance(folder: HFFolder, config: HFConfig, max_positions: int) -> Provenance:
    """What a model's folder and config say about its trained length, its origin and its licence."""
    root = folder.root
    notices = [path for path in folder.find("*", within=root) if re.match(NOTICE_FILE, path.name)]
    sentence_configs, tokenizer_configs = folder.find("sentence_*_config.json"), folder.find("tokenizer_config.json")
    folder.fetch([*notices, *sentence_configs, *tokenizer_configs, *folder.find(CARD_FILE, within=root)])
    metadata = read_card(root).metadata
    lengths = [
        *(read_json(path).get("max_seq_length") for path in sentence_configs),
        *(read_json(path).get("model_max_length") for path in tokenizer_configs),
        config.get(EXTRA_CONFIG_KEY, {}).get("trained_length"),
    ]
    length = next((length for length in lengths if isinstance(length, int) and length > 0), max_positions)
    in_hub_cache = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(root.resolve()))
    name = in_hub_cache[1].replace("--", "/") if in_hub_cache else root.resolve().name
    base_models = name if in_hub_cache else metadata.get("base_model", [])
    return Provenance(
        trained_length=min(length, max_positions),
        name=name,
        base_models=list(filter(HUB_NAME.fullmatch, [base_models] if isinstance(base_models, str) else base_models)),
        license={key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata},
        notices={path.name: read_text(path, lenient=True) for path in notices},
    )


def run_provenance(source: Provenance, init_from: str | None, seq_len: int) -> Provenance:
    """The provenance of a run's weights: that of the model it started from, with the run's length counted in."""
    # Format version 1 recorded only model.init_from. A local path there is absolute, so it is never a Hub name.
    if not source.name and init_from and HUB_NAME.fullmatch(init_from):
        source = source.model_copy(update={"name": init_from, "base_models": [init_from]})
    return source.model_copy(update={"trained_length": source.length_after(seq_len)})


class ModelCard(NamedTuple):
    metadata: dict[str, str | list[str]]  # the entries of the README's YAML front matter that are text
    body: str


def read_card(folder: Path) -> ModelCard:
    """The folder's model card, without the local paths that training scripts leave in one."""
    path = folder / CARD_FILE
    text = read_text(path, lenient=True) if path.is_file() else ""
    parts = re.fullmatch(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", text, re.DOTALL | re.MULTILINE)
    front_matter, body = parts.groups() if parts else ("", text)
    try:
        entries = parse_yaml(front_matter, f"The front matter of {path}", is_config=False)
    except UserError as error:
        log.warning("%s So no licence is read from it.", error)
        entries = None

    def is_publishable(value: Any) -> bool:
        return isinstance(value, str) and value != "" and not LOCAL_PATH.search(value)

    metadata: dict[str, str | list[str]] = {}
    for key, value in entries.items() if isinstance(entries, dict) else ():
        if isinstance(value, list) and any(map(is_publishable, value)):
            metadata[key] = list(dict.fromkeys(filter(is_publishable, value)))
        elif is_publishable(value):
            metadata[key] = value
    return ModelCard(metadata, LOCAL_PATH.sub("PATH", body).strip())


def write_card(folder: Path, card: ModelCard, provenance: Provenance) -> None:
    """Writes the card, with the base model's name, licence and notice files, which apply to any derived model."""
    lineage = ({"base_model": provenance.base_models} if provenance.base_models else {}) | provenance.license
    front_matter = yaml.safe_dump(card.metadata | lineage, sort_keys=False, allow_unicode=True)
    for name, text in ({CARD_FILE: f"---\n{front_matter}---\n\n{card.body}\n"} | provenance.notices).items():
        (folder / name).write_text(text, encoding="utf-8")
