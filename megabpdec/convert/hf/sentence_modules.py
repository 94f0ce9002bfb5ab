"""What sentence-transformers runs around an encoder: prompts, pooling, dense layers and normalisation."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megabpdec.checkpoint.format import MODULE_FILE, write_tensors
from megabpdec.convert.hf.files import list_tensors
from megabpdec.convert.pretrained import LOCAL_PATH, Pretrained, cannot_reproduce
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json, write_json

LIST = "modules.json"
SETTINGS = "config_sentence_transformers.json"
PREFIX = "modules."  # a module's tensors are carried as modules.FOLDER.NAME
ENCODERS = ("Transformer", "MLMTransformer")
WITH_WEIGHTS = ("Dense", "LayerNorm", "SparseAutoEncoder")
WITHOUT_WEIGHTS = ("Pooling", "SpladePooling", "Normalize", "Dropout")
LOADS_OTHER_FILES = re.compile(r"trust_remote_code|auto_map|attn_implementation|name_or_path")


def read_modules(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Their JSON files and their tensors. Refuses a module that is more than those."""
    if not (folder / LIST).is_file():
        return {}, {}
    beside = (path for path in sorted(folder.glob("*sentence_*.json")) if re.match(MODULE_FILE, path.name))
    files: dict[str, Any] = {path.name: read_json(path) for path in beside}
    if files.get(SETTINGS, {}).get("model_type") == "CrossEncoder":  # it is a task's head, which isn't taken
        return {}, {}
    try:
        files[LIST] = json.loads((folder / LIST).read_bytes())
        modules = [(str(module["type"]), str(module["path"])) for module in files[LIST]]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{folder / LIST} isn't a list of modules ({error!r}). Copy or download it again.") from None

    def refuse(what: str) -> UserError:
        remedy = f"For its encoder alone, use a copy of its folder without {LIST}"
        return cannot_reproduce(name, f"its {LIST} has {what}, which we can't pass on. {remedy}")

    tensors: dict[str, Tensor] = {}
    for kind, path in modules:
        stock = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None
        if stock in ENCODERS and not path:
            continue
        if stock not in WITH_WEIGHTS + WITHOUT_WEIGHTS or not re.fullmatch(r"[\w-]+", path):
            raise refuse(f"{kind} in the folder `{path}`")
        if (folder / path / "config.json").is_file():
            files[f"{path}/config.json"] = config = read_json(folder / path / "config.json")
            if not re.match(r"torch\.nn\.", str(config.get("activation_function") or "torch.nn.")):
                raise refuse(f"a module with the activation {config['activation_function']}")
        elif stock != "Normalize":
            raise UserError(f"{name} lacks {path}/config.json, which its {LIST} needs. Copy or download it again.")
        if stock in WITH_WEIGHTS:
            stored = list_tensors(folder / path)
            tensors |= {f"{PREFIX}{path}.{key}": tensor.read().clone() for key, tensor in stored.items()}
    return {file: _self_contained(content) for file, content in files.items()}, tensors


def write_modules(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    files = model.provenance.modules
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        has_length = "max_seq_length" in content
        write_json(folder / file, content | {"max_seq_length": model.trained_length} if has_length else content)
    for module in files.get(LIST, ()):
        if module["type"].endswith(WITH_WEIGHTS):
            prefix = f"{PREFIX}{module['path']}."
            own = {key.removeprefix(prefix): value for key, value in model.carried.items() if key.startswith(prefix)}
            if not own:
                raise UserError(f"{model.name} lacks the weights of its module {module['path']}.")
            cast = {key: value.to(dtype) if value.is_floating_point() else value for key, value in own.items()}
            write_tensors(cast, folder / module["path"] / "model.safetensors")


def module_classes(files: dict[str, Any]) -> list[str]:
    """Of those that follow the encoder."""
    return [module["type"].rpartition(".")[2] for module in files.get(LIST, ()) if module["path"]]


def _self_contained(value: Any) -> Any:
    """Without the settings that ask for code or name a path. A prompt is neither."""
    if isinstance(value, list):
        return list(map(_self_contained, value))
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key == "prompts" else _self_contained(inner)
        for key, inner in value.items()
        if not LOADS_OTHER_FILES.search(key) and not (isinstance(inner, str) and LOCAL_PATH.search(inner))
    }
