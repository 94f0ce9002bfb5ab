"""Our tensors' names in `transformers`. One table serves import and export.

Reading and writing a folder that stock `transformers` loads.
"""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from megabpdec.checkpoint.format import write_tensors
from megabpdec.convert.hf.config import LIMITS, from_hf_config, hf_class, to_hf_config
from megabpdec.convert.hf.files import download, has_tokenizer, list_tensors
from megabpdec.convert.hf.sentence_modules import read_modules, write_modules
from megabpdec.convert.pretrained import OWN_KEY, Pretrained, cannot_reproduce, read_provenance
from megabpdec.data.tokenizer import input_names, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import in_decoder, pair_shapes, shapes
from megabpdec.model.model import WORDS
from megabpdec.utils.files import read_json, write_json

log = logging.getLogger(__name__)


_QKV = "{}.attention.self.query {}.attention.self.key {}.attention.self.value"

# Several names on the right are stacked along the first dimension. {} is the layer.
_BERT = {
    "embeddings.words": "bert.embeddings.word_embeddings",
    "embeddings.positions": "bert.embeddings.position_embeddings",
    "embeddings.types": "bert.embeddings.token_type_embeddings",
    "embeddings.norm": "bert.embeddings.LayerNorm",
    "{}": "bert.encoder.layer.{}",
    "{}.attention.qkv": _QKV,
    "{}.attention.output": "{}.attention.output.dense",
    "{}.attention_norm": "{}.attention.output.LayerNorm",
    "{}.cross_attention.qkv": _QKV.replace("attention", "crossattention"),
    "{}.cross_attention.output": "{}.crossattention.output.dense",
    "{}.cross_attention_norm": "{}.crossattention.output.LayerNorm",
    "{}.mlp.up": "{}.intermediate.dense",
    "{}.mlp.output": "{}.output.dense",
    "{}.mlp_norm": "{}.output.LayerNorm",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.vocabulary": "cls.predictions",
    "pair.pooler": "bert.pooler.dense",
    "pair.classifier": "cls.seq_relationship",
}
_ROBERTA = {ours: theirs.replace("bert.", "roberta.") for ours, theirs in _BERT.items() if "cls." not in theirs} | {
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.vocabulary": "lm_head",
}
_MEGATRON = _BERT | {
    "{}.attention_norm": "{}.attention.ln",
    "{}.cross_attention_norm": "{}.crossattention.ln",
    "{}.mlp_norm": "{}.ln",
    "encoder_end.norm": "bert.encoder.ln",
}
_MODERN = {
    "embeddings.words": "model.embeddings.tok_embeddings",
    "embeddings.norm": "model.embeddings.norm",
    "{}": "model.layers.{}",
    "{}.attention.qkv": "{}.attn.Wqkv",
    "{}.attention.output": "{}.attn.Wo",
    "{}.attention_norm": "{}.attn_norm",
    "{}.cross_attention.qkv": "{}.cross_attn.Wqkv",  # no stock class has these three
    "{}.cross_attention.output": "{}.cross_attn.Wo",
    "{}.cross_attention_norm": "{}.cross_attn_norm",
    "{}.mlp.up": "{}.mlp.Wi",
    "{}.mlp.output": "{}.mlp.Wo",
    "{}.mlp_norm": "{}.mlp_norm",
    "encoder_end.norm": "model.final_norm",
    "head.dense": "head.dense",
    "head.norm": "head.norm",
    "head.vocabulary": "decoder",
}
MODERN_CAUSAL = _MODERN | {
    "{}.attention.qkv": "{}.attn.q_proj {}.attn.k_proj {}.attn.v_proj",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.norm",
}
TABLES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "megatron-bert": _MEGATRON,
    "modernbert": _MODERN,
}


def hf_names(name: str, architecture: Architecture) -> list[str]:
    """The decoder has no stock class, so its blocks are `layer.<i>.` and then an encoder block's names."""
    if own := re.fullmatch(r"decoder\.(\d+)\.own\.(.+)", name):
        return [f"layer.{own[1]}.{own[2]}"]
    unmatched = {"head.decoder_norm": "final_norm", "{}.decoder_positions": "position_embeddings"}
    return translate(name, TABLES[architecture.export_as] | unmatched)


def knows(table: dict[str, str], name: str) -> bool:
    """For a tensor outside the blocks."""
    return name.rpartition(".")[0] in table


def translate(name: str, table: dict[str, str]) -> list[str]:
    module, _, kind = name.rpartition(".")
    layer = ""
    if block := re.fullmatch(r"(encoder|decoder)\.(\d+)(\..+)", module):
        layer = (table["{}"] if block[1] == "encoder" else "layer.{}").format(block[2])
        module = "{}" + block[3]
    return [f"{theirs.format(layer)}.{kind}" for theirs in table[module].split()]


TIED_COPY = re.compile(r"(cls\.predictions\.|lm_head\.|)decoder\.weight")
REDUNDANT = re.compile(rf"{TIED_COPY.pattern}|embeddings\.(position|token_type)_ids")


def read_hf(name: str) -> Pretrained:
    folder = Path(name) if Path(name).is_dir() else download(name)
    settings = read_json(folder / "config.json")
    architecture = from_hf_config(settings, name)
    stored = {_plain(key): tensor for key, tensor in list_tensors(folder).items()}
    for head in ("cls.predictions", "lm_head"):
        if bias := stored.pop(f"{head}.decoder.bias", None):  # the one that `transformers` uses if the two differ
            stored[f"{head}.bias"] = bias
    table = TABLES[architecture.export_as]
    optional = {ours: shape for ours, shape in pair_shapes(architecture).items() if knows(table, ours)}
    wanted = shapes(architecture) | optional
    keys = {ours: [_plain(theirs) for theirs in hf_names(ours, architecture)] for ours in wanted}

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
            missing = next(theirs for theirs in hf_names(ours, architecture) if _plain(theirs) not in stored)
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


def write_hf(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    architecture = model.architecture
    folder.mkdir()
    if model.tokenizer:
        has_segments = not architecture.is_modern and architecture.token_types > 1
        model.tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=input_names(has_segments))
    length = None if model.tokenizer else model.trained_length  # or the tokenizer states it
    settings = to_hf_config(
        architecture, model.tokenizer, model.dropout, most_padding=model.most_padding, trained_length=length
    )
    settings["architectures"] = [hf_class(architecture, model.has_head)]
    settings["dtype"] = str(dtype).removeprefix("torch.")
    write_json(folder / "config.json", model.provenance.classifier | settings)
    carried = [name for name in model.carried if knows(TABLES[architecture.export_as], name)]
    names = {name: hf_names(name, architecture) for name in [*model.encoder_names(), *carried]}
    if not model.has_head:
        names = {name: list(map(_plain, theirs)) for name, theirs in names.items()}
    write_tensors(renamed(model, names, dtype), folder / "model.safetensors")
    write_modules(model, folder, dtype)


def write_decoder(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    assert model.checkpoint
    names = {name: hf_names(name, model.architecture) for name in model.checkpoint.record.writers if in_decoder(name)}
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
