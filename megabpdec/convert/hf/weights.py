"""Listing a Hugging Face model's tensors: choosing among its weights files, and undoing what wrappers did to names."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from megabpdec.convert.pretrained import LazyTensor, require_plain_weights
from megabpdec.convert.torch_files import flatten_tensors, read_torch_file, report_damage
from megabpdec.data.hf_folder import INDEX_SUFFIX, USUAL_FILES, WEIGHTS_SUFFIXES, HFFolder, model_types_of_classes
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

Tensors = dict[str, LazyTensor]

NOT_THE_MODEL = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|openvino|ggml|adapter_model")
# What DDP, torch.compile, FSDP and activation checkpointing insert into a name, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def choose_weights(folder: HFFolder) -> Path:
    """The file of weights, or the index of their shards."""
    if folder.named_file and folder.named_file != folder.config_file:
        return folder.named_file
    usual = folder.find(str(folder.config.get("transformers_weights") or "")) or folder.find(*USUAL_FILES)
    if len(usual) > 1 and not folder.is_from_hub:  # the other may be the newer one
        log.warning(f"Reading {usual[0]}, as transformers does, and not {usual[1].name}. To read that, give its path.")
    if usual:
        return usual[0]
    if folder.is_from_hub and not folder.hub_files:
        raise UserError(f"The Hub can't be reached, and the cache has no weights for {folder.name}. Run this online.")

    files = [file for file in folder.find("*") if not NOT_THE_MODEL.search(file.name)]
    others = [file for file in files if file.suffix in WEIGHTS_SUFFIXES]
    if len(others) == 1:
        return others[0]
    if others:
        names = list_some(file.name for file in others)
        raise UserError(f"{folder.name} has several files of weights: {names}. Name one, or add the shards' index.")
    raise UserError(
        f"{folder.name} has no model.safetensors or pytorch_model.bin, only {list_some((f.name for f in files), 12)}. "
        "To convert TensorFlow or Flax weights, load them in transformers 4 with `from_tf=True` or `from_flax=True`, "
        "and save the model. For ONNX or GGUF weights, use the model that they were made from."
    )


def list_tensors(folder: HFFolder, file: Path) -> Tensors:
    """The tensors in `file`, which may be an index of shards, by their stored names. This downloads them."""
    folder.fetch([file])
    with report_damage(file):
        if not file.name.endswith(INDEX_SUFFIX):
            tensors = _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickled(file)
            require_plain_weights(file, {_modern_name(key): tensor for key, tensor in tensors.items()})
            return tensors
        places = {key: file.with_name(Path(name).name) for key, name in read_json(file)["weight_map"].items()}
        shards = {shard: list_tensors(folder, shard) for shard in sorted(set(places.values()))}
        return {key: shards[shard][key] for key, shard in places.items()}


def _list_safetensors(path: Path) -> Tensors:
    def read(key: str) -> Tensor:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped tensor keeps a map of the whole file
            tensor = file.get_tensor(key)
        return tensor.float() if tensor.is_floating_point() else tensor

    with safe_open(path, "pt", backend="pread") as file:
        keys, metadata = file.keys(), file.metadata() or {}
        headers = zip(keys, map(file.get_slice, keys), strict=True)
        tensors = {key: LazyTensor(tuple(h.get_shape()), partial(read, key), h.get_dtype()) for key, h in headers}
    # Of tied tensors, `save_model` keeps only one, and records the other names in the metadata.
    return {dropped: tensors[kept] for dropped, kept in metadata.items() if kept in tensors} | tensors


def _list_pickled(path: Path) -> Tensors:
    stored = flatten_tensors(read_torch_file(path))
    tensors = {key: tensor._replace(read=report_damage(path)(tensor.read)) for key, tensor in stored}
    if not tensors:
        raise UserError(
            f"{path} holds no state dict, and loading a whole pickled model could run code. If you trust the file, "
            "load it yourself and save the model with `save_pretrained`."
        )
    return tensors


def list_model_tensors(folder: HFFolder, base_prefix: str, encoder_names: Collection[str]) -> Tensors:
    """The model's tensors, under the names that `save_pretrained` would have given them.

    `encoder_names` are those of the bare encoder, which a model with a head holds as its attribute `base_prefix`.
    """
    stored = list_tensors(folder, choose_weights(folder))
    tensors = {_modern_name(key): tensor for key, tensor in stored.items()}
    prefix = _encoder_prefix(folder.name, tensors, base_prefix, encoder_names)
    if prefix in ("", f"{base_prefix}."):
        return tensors
    attribute = prefix.split(".")[-2]
    if attribute != base_prefix:
        _require_same_type(folder, attribute)
    owner = prefix.removesuffix(f"{attribute}.")  # the module that holds both the encoder and its head

    def renamed(key: str) -> str:
        return f"{base_prefix}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key.removeprefix(owner)

    return {renamed(key): tensor for key, tensor in tensors.items() if key.startswith(owner)}


def _modern_name(key: str) -> str:
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return WRAPPERS.sub("", key)


def _encoder_prefix(name: str, keys: Iterable[str], base_prefix: str, encoder_names: Collection[str]) -> str:
    """The prefix under which most of the encoder's tensors are stored, such as `state_dict.model.bert.`."""
    counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in encoder_names)
    max_count = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == max_count]
    for usual in (f"{base_prefix}.", ""):
        if usual in best:
            return usual
    if len(best) > 1:
        raise UserError(
            f"{name} holds several encoders, under {list_some(f'`{prefix}`' for prefix in best)}. "
            "Save the one that you want with `save_pretrained`."
        )
    return best[0] if best else ""


def _require_same_type(folder: HFFolder, attribute: str) -> None:
    """Models such as BERT and RoBERTa have the same tensors, so the encoder's name may be the only sign of a mix-up."""
    from transformers import CONFIG_MAPPING

    model_type = folder.config["model_type"]
    if attribute in CONFIG_MAPPING and model_type not in (attribute, *model_types_of_classes(folder.config)):
        raise UserError(
            f"The tensors of {folder.name} are named for {attribute}, but its model type is {model_type}. "
            f'In {folder.config_file.name}, set "model_type" and "architectures" to those of the model.'
        )
