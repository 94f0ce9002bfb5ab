"""Listing a Hugging Face model's tensors: choosing among its weights files, and undoing what wrappers did to names."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megabpdec.convert.hf.checks import UNQUANTIZE, list_some
from megabpdec.convert.pretrained import LazyTensor
from megabpdec.convert.torch_files import flatten_tensors, read_torch_file
from megabpdec.data.hf_folder import COPY_AGAIN, INDEX_SUFFIX, WEIGHTS_SUFFIXES, HFFolder, model_type_of_class
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json

log = logging.getLogger(__name__)

Tensors = dict[str, LazyTensor]

# In the order in which `transformers` looks for them.
USUAL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
NOT_THE_MODEL = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|openvino|ggml|adapter_model")
SHARD = re.compile(r"-\d+-of-\d+\.")
LOAD_IN_VERSION_4 = "Load it in transformers 4 with `{}=True`, and save it with `save_pretrained`"
GET_ORIGINAL = "Use the PyTorch model that it was made from"
OTHER_FORMATS = {
    "TensorFlow": (("*.h5", "*.ckpt*.index", "saved_model.pb"), LOAD_IN_VERSION_4.format("from_tf")),
    "Flax": (("*.msgpack",), LOAD_IN_VERSION_4.format("from_flax")),
    "ONNX": (("*.onnx",), GET_ORIGINAL),
    "GGUF": (("*.gguf",), GET_ORIGINAL),
    "OpenVINO": (("openvino*.bin",), GET_ORIGINAL),
}
# What DDP, torch.compile, FSDP and activation checkpointing insert into a name, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OPTIMIZER_STATE = re.compile(r"\.state\.\d+\.")
OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def choose_weights(folder: HFFolder) -> Path:
    """The file of weights, or the index of their shards."""
    if folder.named_file and folder.named_file.name.removesuffix(INDEX_SUFFIX).endswith(WEIGHTS_SUFFIXES):
        return folder.named_file
    stated = folder.config.get("transformers_weights")
    usual = (folder.find(str(stated)) if stated else []) or folder.find(*USUAL_FILES)
    if len(usual) > 1 and not folder.hub_files:  # the other may be the newer one
        log.warning(f"Reading {usual[0]}, as transformers does, and not {usual[1].name}. To read that, give its path.")
    if usual:
        return usual[0]

    found = folder.find(*(f"*{suffix}{index}" for suffix in WEIGHTS_SUFFIXES for index in ("", INDEX_SUFFIX)))
    others = [file for file in found if not NOT_THE_MODEL.search(file.name) and not SHARD.search(file.name)]
    if len(others) == 1:
        log.info("Reading the weights in %s.", others[0].name)
        return others[0]
    if others:
        names = list_some(file.name for file in others)
        raise UserError(f"{folder.path} has several files of weights: {names}. Give the path of the one to read.")
    if any(SHARD.search(file.name) for file in found):
        raise UserError(f"{folder.path} has shards of weights, but not their {INDEX_SUFFIX} file. {COPY_AGAIN}")
    for kind, (patterns, remedy) in OTHER_FORMATS.items():
        files = folder.find(*patterns) + folder.find(*patterns, within=folder.path / kind.lower())
        if files:
            raise UserError(f"{folder.name} has only {kind} weights ({files[0].name}), which can't be read. {remedy}.")
    raise UserError(
        f"{folder.path} has no model.safetensors or pytorch_model.bin. Save the model there with `save_pretrained`, "
        "download it again, or give the path of its weights."
    )


def list_tensors(folder: HFFolder, file: Path) -> Tensors:
    """The tensors in `file`, which may be an index of shards, by their stored names. This downloads them."""
    if not file.name.endswith(INDEX_SUFFIX):
        return _list_file(folder, file)
    tensors: Tensors = {}
    for shard, keys in _read_index(folder, file).items():
        stored = _list_file(folder, shard)
        missing = [key for key in keys if key not in stored]
        if missing:
            raise UserError(f"{shard} lacks {missing[0]}, which {file.name} places there. {COPY_AGAIN}")
        tensors = stored | tensors | {key: stored[key] for key in keys}  # of two copies, the index names the right one
    return tensors


def _read_index(folder: HFFolder, index: Path) -> dict[Path, list[str]]:
    """Each shard, with the names of its tensors."""
    folder.fetch([index])
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise UserError(f"{index} has no weight_map. {COPY_AGAIN}")
    shards: dict[Path, list[str]] = {}
    for key, name in places.items():
        shards.setdefault(folder.path / Path(str(name)).name, []).append(key)
    missing = sorted(shards.keys() - folder.find("*"))
    if missing:
        raise UserError(f"{folder.path} lacks {missing[0].name}, which its index names. {COPY_AGAIN}")
    return shards


def _list_file(folder: HFFolder, path: Path) -> Tensors:
    folder.fetch([path])
    return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)


def _list_safetensors(path: Path) -> Tensors:
    def read(key: str) -> Tensor:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped tensor keeps a map of the whole file
            tensor = file.get_tensor(key)
        return tensor.float() if tensor.is_floating_point() else tensor

    tensors: Tensors = {}
    try:
        with safe_open(path, "pt", backend="pread") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            for key in keys:
                header = file.get_slice(key)
                is_quantized = header.get_dtype().startswith(("I8", "U8", "F8"))
                tensors[key] = LazyTensor(tuple(header.get_shape()), partial(read, key), is_quantized)
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}). {COPY_AGAIN}") from None
    # Of tied tensors, `save_model` keeps only one, and records the other names in the metadata.
    return {dropped: tensors[kept] for dropped, kept in metadata.items() if kept in tensors} | tensors


def _list_pickled(path: Path) -> Tensors:
    def damaged(error: Exception) -> UserError:
        return UserError(f"{path} is truncated or damaged ({error!r:.100}). {COPY_AGAIN}")

    def read(tensor: LazyTensor) -> Tensor:
        try:
            return tensor.read()
        except Exception as error:
            raise damaged(error) from None

    try:
        content = read_torch_file(path)
        tensors = {key: tensor._replace(read=partial(read, tensor)) for key, tensor in flatten_tensors(content)}
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(error) from None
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
    file = choose_weights(folder)
    stored = list_tensors(folder, file)
    tensors = {_modern_name(key): tensor for key, tensor in stored.items() if not OPTIMIZER_STATE.search(key)}
    for key, tensor in tensors.items():
        if "._packed_params" in key or (tensor.is_quantized and key.endswith("weight")):
            raise UserError(f"{folder.name} has quantized weights, such as {key}. {UNQUANTIZE}")
    prefix = _encoder_prefix(folder.name, tensors, base_prefix, encoder_names)
    if prefix in ("", f"{base_prefix}."):
        return tensors
    parent, _, attribute = prefix.removesuffix(".").rpartition(".")
    if attribute != base_prefix:
        _require_same_type(folder, attribute)
    log.info("The encoder's tensors in %s are under `%s`.", file.name, prefix)
    encoder_modules = {name.partition(".")[0] for name in encoder_names}

    def renamed(key: str) -> str:
        inner = key.removeprefix(prefix)
        if inner == key:
            return key.removeprefix(f"{parent}.")  # a head is the encoder's sibling
        return f"{base_prefix}.{inner}" if inner.partition(".")[0] in encoder_modules else inner

    # If two names become one, the tensor that is nearer to the encoder comes last, and so it stays.
    nearest_last = sorted(tensors, key=lambda key: (key.startswith(parent), key.startswith(prefix)))
    return {renamed(key): tensors[key] for key in nearest_last}


def _modern_name(key: str) -> str:
    for old, new in OLD_NORM_NAMES.items():
        key = key.replace(old, new)
    return WRAPPERS.sub("", key)


def _encoder_prefix(name: str, keys: Iterable[str], base_prefix: str, encoder_names: Collection[str]) -> str:
    """The prefix under which most of the encoder's tensors are stored, such as `state_dict.model.bert.`."""
    counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in encoder_names)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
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

    model_type, classes = folder.config["model_type"], folder.config.get("architectures") or []
    if attribute in CONFIG_MAPPING and model_type not in (attribute, *map(model_type_of_class, classes)):
        raise UserError(
            f"The tensors of {folder.name} are named for {attribute}, but its model type is {model_type}. "
            f'In {folder.config_file.name}, set "model_type" and "architectures" to those of the model.'
        )
