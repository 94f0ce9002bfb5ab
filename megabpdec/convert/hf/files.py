"""Downloading a Hugging Face model, and listing its tensors: in safetensors or `.bin` files, sharded or not."""

import fnmatch
import logging
import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megabpdec.convert.pretrained import CARD_FILE, HUB_NAME, LazyTensor
from megabpdec.errors import UserError, first_line
from megabpdec.utils.files import read_json

log = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "tokenizer_config.json", "README.md", "LICEN[CS]E*", "NOTICE*", "COPYING*")
MODULE_FILES = ("modules.json", "*sentence_*.json", "[0-9]*_*/config.json")  # of sentence-transformers
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
WEIGHTS_FILES = {"model.safetensors": "model*.safetensors*", "pytorch_model.bin": "pytorch_model*.bin*"}  # best first
COPY_AGAIN = "Copy or download it again."


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in TOKENIZER_FILES)


def download(name: str) -> Path:
    """Downloads a model's config, card, tokenizer and one format of weights, but never code. Returns their folder.

    It goes file by file, since `snapshot_download` fails on some mirrors, and offline on a partial cache.
    """
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    try:
        files = list_repo_files(name)
        weights = [pattern for pattern in WEIGHTS_FILES.values() if fnmatch.filter(files, pattern)][:1]
        modules = [*MODULE_FILES, *(f"[0-9]*_*/{file}" for file in WEIGHTS_FILES)]
        for pattern in (*CONFIG_FILES, *TOKENIZER_FILES, *modules, *weights):
            for file in fnmatch.filter(files, pattern):
                hf_hub_download(name, file)
        return Path(hf_hub_download(name, "config.json")).parent
    except Exception as error:  # its HTTP client's errors have no base class in common with the Hub's
        cause = first_line(error)
    config = try_to_load_from_cache(name, "config.json") if HUB_NAME.fullmatch(name) else None
    if not isinstance(config, str):
        raise UserError(f"{name} is not a folder, and can't be downloaded from the Hub. ({cause})")
    if not Path(config).with_name(CARD_FILE).is_file():
        log.warning(
            f"The Hub can't be reached, and the cache has no model card for {name}, so the result may lack the licence "
            f"and the sentence-transformers files. To fetch them, run this once online. ({cause})"
        )
    return Path(config).parent


def list_tensors(folder: Path) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for path in _weights_files(folder):
        if not path.is_file():
            raise UserError(f"{folder} lacks {path.name}, which its index names. {COPY_AGAIN}")
        tensors |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)
    return tensors


def _weights_files(folder: Path) -> list[Path]:
    for name in WEIGHTS_FILES:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            return sorted({folder / Path(file).name for file in read_json(index).get("weight_map", {}).values()})
    raise UserError(f"{folder} has no {' or '.join(WEIGHTS_FILES)}. Save the model with `save_pretrained`.")


def _list_safetensors(path: Path) -> dict[str, LazyTensor]:
    def read(key: str) -> Tensor:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped tensor keeps a map of the whole file
            return file.get_tensor(key)

    try:
        with safe_open(path, "pt", backend="pread") as file:
            keys = file.keys()
            return {key: LazyTensor(tuple(file.get_slice(key).get_shape()), partial(read, key)) for key in keys}
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}). {COPY_AGAIN}") from None


def _list_pickled(path: Path) -> dict[str, LazyTensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: LazyTensor(tuple(tensor.shape), tensor.detach) for key, tensor in tensors.items()}
    except (pickle.UnpicklingError, AttributeError):
        remedy = "If you trust it, load it yourself and save it with `save_pretrained`"
        raise UserError(f"{path} isn't plain weights, and loading it could run code. {remedy}.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is truncated or damaged ({error!r:.100}). {COPY_AGAIN}") from None
