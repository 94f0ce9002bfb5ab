"""The files of a Hugging Face model: safetensors or PyTorch's own, whole or in shards."""

import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megabpdec.convert.pretrained import Stored
from megabpdec.errors import UserError, first_line
from megabpdec.files import read_json

CONFIG_FILES = ("config.json", "tokenizer_config.json", "README.md", "LICEN[CS]E*", "NOTICE*", "COPYING*")
MODULE_FILES = ("modules.json", "*sentence_*.json", "[0-9]*_*/config.json")  # of sentence-transformers
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
WEIGHTS_FILES = {"model.safetensors": "model*.safetensors*", "pytorch_model.bin": "pytorch_model*.bin*"}  # best first


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in TOKENIZER_FILES)


def download(name: str) -> Path:
    """The config, the card, the tokenizer and one kind of weights. Never code."""
    from huggingface_hub import snapshot_download

    others = [*CONFIG_FILES, *TOKENIZER_FILES, *MODULE_FILES, *(f"[0-9]*_*/{file}" for file in WEIGHTS_FILES)]
    for pattern in WEIGHTS_FILES.values():
        try:
            folder = Path(snapshot_download(name, allow_patterns=[pattern, *others]))
        except Exception as error:  # its HTTP client's errors share no base with its own
            raise UserError(f"{name} is not a folder, and can't be had from the Hub. ({first_line(error)})") from None
        if any(folder.glob(pattern)):
            break
    return folder


def list_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in _weights_files(folder):
        if not path.is_file():
            raise UserError(f"{folder} lacks {path.name}, which its index names. Copy or download it again.")
        tensors |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)
    return tensors


def _weights_files(folder: Path) -> list[Path]:
    for name in WEIGHTS_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / Path(file).name for file in read_json(index).get("weight_map", {}).values()})
    raise UserError(f"{folder} has no {' or '.join(WEIGHTS_FILES)}. Save the model with `save_pretrained`.")


def _list_safetensors(path: Path) -> dict[str, Stored]:
    def read(key: str) -> Tensor:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped tensor keeps a map of the whole file
            return file.get_tensor(key)

    try:
        with safe_open(path, "pt", backend="pread") as file:
            keys = file.keys()
            return {key: Stored(tuple(file.get_slice(key).get_shape()), partial(read, key)) for key in keys}
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None


def _list_pickled(path: Path) -> dict[str, Stored]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: Stored(tuple(tensor.shape), tensor.detach) for key, tensor in tensors.items()}
    except (pickle.UnpicklingError, AttributeError):
        raise UserError(
            f"{path} isn't plain weights, and no code in a model is ever run. "
            "If you trust it, load it yourself and save it with `save_pretrained`."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is truncated or damaged ({error!r:.100}). Copy or download it again.") from None
