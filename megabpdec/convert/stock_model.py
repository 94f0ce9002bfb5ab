"""Reading and writing a folder that stock `transformers` loads."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from megabpdec.checkpoint.format import write_tensors
from megabpdec.convert.names import TABLES, knows, stock_names
from megabpdec.convert.pretrained import Pretrained, cannot_reproduce
from megabpdec.convert.provenance import OWN_KEY, read_provenance
from megabpdec.convert.sentence_modules import read_modules, write_modules
from megabpdec.convert.stock_config import LIMITS, from_stock, stock_class, to_stock
from megabpdec.convert.stock_files import download, has_tokenizer, list_tensors
from megabpdec.data.tokenizer import input_names, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.files import read_json, write_json
from megabpdec.model.network import WORDS
from megabpdec.model.weights import in_decoder, pair_shapes, shapes

log = logging.getLogger(__name__)

TIED_COPY = re.compile(r"(cls\.predictions\.|lm_head\.|)decoder\.weight")
REDUNDANT = re.compile(rf"{TIED_COPY.pattern}|embeddings\.(position|token_type)_ids")


def read_stock(name: str) -> Pretrained:
    folder = Path(name) if Path(name).is_dir() else download(name)
    settings = read_json(folder / "config.json")
    architecture = from_stock(settings, name)
    stored = {_plain(key): tensor for key, tensor in list_tensors(folder).items()}
    for head in ("cls.predictions", "lm_head"):
        if bias := stored.pop(f"{head}.decoder.bias", None):  # the one that `transformers` uses if the two differ
            stored[f"{head}.bias"] = bias
    table = TABLES[architecture.export_as]
    optional = {ours: shape for ours, shape in pair_shapes(architecture).items() if knows(table, ours)}
    wanted = shapes(architecture) | optional
    keys = {ours: [_plain(theirs) for theirs in stock_names(ours, architecture)] for ours in wanted}

    present = [ours for ours in wanted if all(key in stored for key in keys[ours])]
    has_head = any(ours.startswith("head.") for ours in present)
    for ours, (rows, *rest) in wanted.items():
        if ours in present:
            expected = (rows // len(keys[ours]), *rest)
            if key := next((key for key in keys[ours] if stored[key].shape != expected), None):
                found = stored[key].shape
                blamed = ", ".join(size for size in LIMITS if settings.get(size) in set(expected) - set(found))
                by = f" by {blamed}" if blamed else ""
                raise UserError(f"In {name}, {key} is {found}, but config.json makes it {expected}{by}.")
        elif ours not in optional and (has_head or not ours.startswith("head.")):
            missing = next(theirs for theirs in stock_names(ours, architecture) if _plain(theirs) not in stored)
            has_layer = not ours.startswith("encoder.") or any(n.split(".")[:2] == ours.split(".")[:2] for n in present)
            asked = "" if has_layer else f", and config.json has num_hidden_layers={architecture.layers}"
            raise UserError(f"{name} lacks the tensor {missing}{asked}.")

    def read(ours: str) -> Tensor:
        return torch.cat([stored[key].read().float() for key in keys[ours]])

    if any(not torch.equal(stored[key].read().float(), read(WORDS)) for key in filter(TIED_COPY.fullmatch, stored)):
        raise cannot_reproduce(name, "its output matrix differs from its word embeddings, and ours are tied")
    used = {key for ours in present for key in keys[ours]}
    if left := sorted(key for key in stored.keys() - used if not REDUNDANT.fullmatch(key)):
        log.warning("Left out of %s: %s%s.", name, ", ".join(left[:4]), f" and {len(left) - 4} more" * (len(left) > 4))
    modules, module_tensors = read_modules(folder, name)
    return Pretrained(
        name,
        architecture,
        read,
        carried={ours: read(ours) for ours in optional if ours in present} | module_tensors,
        tokenizer=load_tokenizer(name) if has_tokenizer(folder) else None,
        dropout=settings.get("hidden_dropout_prob", settings.get("mlp_dropout", 0.1)),
        has_head=has_head,
        most_padding=settings.get(OWN_KEY, {}).get("most_padding", 0),
        stock_folder=folder,
        provenance=read_provenance(folder, architecture.max_positions).model_copy(update={"modules": modules}),
    )


def write_stock(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    architecture = model.architecture
    folder.mkdir()
    if model.tokenizer:
        has_segments = not architecture.is_modern and architecture.token_types > 1
        model.tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=input_names(has_segments))
    length = None if model.tokenizer else model.trained_length  # or the tokenizer states it
    settings = to_stock(
        architecture, model.tokenizer, model.dropout, most_padding=model.most_padding, trained_length=length
    )
    settings["architectures"] = [stock_class(architecture, model.has_head)]
    settings["dtype"] = str(dtype).removeprefix("torch.")
    write_json(folder / "config.json", model.provenance.classifier | settings)
    carried = [name for name in model.carried if knows(TABLES[architecture.export_as], name)]
    names = {name: stock_names(name, architecture) for name in [*model.encoder_names(), *carried]}
    if not model.has_head:
        names = {name: list(map(_plain, theirs)) for name, theirs in names.items()}
    write_tensors(renamed(model, names, dtype), folder / "model.safetensors")
    write_modules(model, folder, dtype)


def write_decoder(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    assert model.checkpoint
    names = {
        name: stock_names(name, model.architecture) for name in model.checkpoint.record.writers if in_decoder(name)
    }
    write_tensors(renamed(model, names, dtype), folder / "decoder.safetensors")


def renamed(model: Pretrained, names: dict[str, list[str]], dtype: torch.dtype) -> dict[str, Tensor]:
    """A tensor with several new names is cut into as many parts."""
    tensors: dict[str, Tensor] = {}
    for name, theirs in names.items():
        parts = (model.carried[name] if name in model.carried else model.read(name)).chunk(len(theirs))
        tensors |= {key: part.to(dtype, copy=True) for key, part in zip(theirs, parts, strict=True)}
    return tensors


def _plain(key: str) -> str:
    """A bare encoder's names have no prefix, and old files call a norm's weights gamma and beta."""
    key = re.sub(r"^(bert|roberta|model)\.", "", key)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
