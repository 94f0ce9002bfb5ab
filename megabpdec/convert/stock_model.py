"""Reading a Hugging Face model, a tensor at a time, from its safetensors files."""

import logging
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megabpdec.convert.names import stock_names
from megabpdec.convert.stock_config import from_stock
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.files import read_json
from megabpdec.model.weights import random_weights, shapes

log = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")


class StockModel:
    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self._folder = Path(name) if Path(name).is_dir() else _download(name)
        if not (self._folder / "config.json").is_file():
            raise UserError(f"{name} has no config.json, so it is neither a Hugging Face model nor one of our runs.")
        self.architecture = from_stock(read_json(self._folder / "config.json"), name)
        self._places = self._list_tensors()
        self._fresh = random_weights(self.architecture, seed)
        self.has_tokenizer = any((self._folder / file).is_file() for file in TOKENIZER_FILES)

        missing = [tensor for tensor in shapes(self.architecture) if not self._has(tensor)]
        if missing == [tensor for tensor in shapes(self.architecture) if tensor.startswith("head.")]:
            log.warning("%s has no masked-LM head, so the head starts from random weights.", name)
        elif missing:
            raise UserError(f"{name} lacks the tensor {stock_names(missing[0], self.architecture)[0]}.")

    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.name) if self.has_tokenizer else None

    def read(self, name: str) -> Tensor:
        if not self._has(name):
            return self._fresh(name)
        parts = []
        for theirs in stock_names(name, self.architecture):
            path, key = self._places[_plain(theirs)]
            with safe_open(path, "pt") as file:
                parts.append(file.get_tensor(key).float())
        tensor, expected = torch.cat(parts), shapes(self.architecture)[name]
        if tensor.shape != expected:
            raise UserError(f"In {self.name}, {key} has a shape that its config.json doesn't describe.")
        return tensor

    def _has(self, name: str) -> bool:
        return all(_plain(theirs) in self._places for theirs in stock_names(name, self.architecture))

    def _list_tensors(self) -> dict[str, tuple[Path, str]]:
        index = self._folder / "model.safetensors.index.json"
        files = set(read_json(index)["weight_map"].values()) if index.is_file() else {"model.safetensors"}
        places: dict[str, tuple[Path, str]] = {}
        for path in (self._folder / Path(file).name for file in sorted(files)):
            if not path.is_file():
                raise UserError(f"{self.name} has no {path.name}. Save it with `save_pretrained`, as safetensors.")
            try:
                with safe_open(path, "pt") as file:
                    places |= {_plain(key): (path, key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            except SafetensorError as error:
                raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
        return places


def _plain(key: str) -> str:
    """A bare encoder's names have no prefix, and old files call a norm's weights gamma and beta."""
    key = re.sub(r"^(bert|roberta|model)\.", "", key)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*", *TOKENIZER_FILES]))
    except Exception as error:  # its HTTP client's errors share no base with its own
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"model.init_from={name} is not a folder, and can't be had from the Hub. ({cause})") from None
