"""Passing a sentence-transformers model's modules (pooling, dense layers, prompts) from import through to export."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megabpdec.checkpoint.format import MODULE_FILE, write_tensors
from megabpdec.convert.hf.weights import list_tensors
from megabpdec.convert.pretrained import LOCAL_PATH, Pretrained, cannot_reproduce
from megabpdec.data.hf_folder import COPY_AGAIN, MODULE_LIST, USUAL_FILES, HFFolder, read_module_list
from megabpdec.errors import UserError
from megabpdec.utils.files import read_json, write_json

SETTINGS = "config_sentence_transformers.json"
PREFIX = "modules."  # a module's tensors are in `Pretrained.passthrough` as modules.FOLDER.NAME
ENCODERS = ("Transformer", "MLMTransformer")
WITH_WEIGHTS = ("Dense", "LayerNorm", "SparseAutoEncoder")
WITHOUT_WEIGHTS = ("Pooling", "SpladePooling", "Normalize", "Dropout")
LOADS_OTHER_FILES = re.compile(r"trust_remote_code|auto_map|attn_implementation|name_or_path")


def read_modules(folder: HFFolder) -> dict[str, Any]:
    """The modules' JSON files, by their path in an export. Refuses a module that needs anything else."""
    name, modules = folder.name, read_module_list(folder)
    if not modules:
        return {}
    candidates = folder.find("*sentence_*.json", within=folder.root) + folder.find("sentence_*.json")
    settings_files = [path for path in candidates if re.match(MODULE_FILE, path.name)]
    folder.fetch(settings_files)
    files: dict[str, Any] = {path.name: read_json(path) for path in settings_files}
    if files.get(SETTINGS, {}).get("model_type") == "CrossEncoder":  # its modules are a task head, which isn't imported
        return {}
    files[MODULE_LIST] = [module | {"path": ""} if module["path"] == folder.subfolder else module for module in modules]

    def refuse(what: str) -> UserError:
        encoder = folder.path if folder.subfolder else f"a copy of its folder without {MODULE_LIST}"
        remedy = f"To import the encoder alone, use {encoder}"
        return cannot_reproduce(name, f"its {MODULE_LIST} has {what}, which isn't supported. {remedy}")

    for module in files[MODULE_LIST]:
        kind, path = module["type"], module["path"]
        class_name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None
        if class_name in ENCODERS and not path:
            continue
        if class_name not in WITH_WEIGHTS + WITHOUT_WEIGHTS or not re.fullmatch(r"[\w-]+", path):
            raise refuse(f"{kind} in the folder `{path}`")
        config_files = folder.find("config.json", within=folder.root / path)
        folder.fetch(config_files)
        if config_files:
            files[f"{path}/config.json"] = config = read_json(config_files[0])
            if not re.match(r"torch\.nn\.", str(config.get("activation_function") or "torch.nn.")):
                raise refuse(f"a module with the activation {config['activation_function']}")
        elif class_name != "Normalize":
            raise UserError(f"{name} lacks {path}/config.json, which its {MODULE_LIST} needs. {COPY_AGAIN}")
    return {file: _self_contained(content) for file, content in files.items()}


def read_module_tensors(folder: HFFolder, files: dict[str, Any]) -> dict[str, Tensor]:
    """The weights of the modules in `files`, which `read_modules` returned."""
    tensors: dict[str, Tensor] = {}
    for module in files.get(MODULE_LIST, ()):
        if module["type"].endswith(WITH_WEIGHTS):
            module_folder = replace(folder, subfolder=module["path"], named_file=None)
            files_of_weights = module_folder.find(*USUAL_FILES)
            if not files_of_weights:
                raise UserError(f"{folder.name} lacks the weights of its module {module['path']}. {COPY_AGAIN}")
            stored = list_tensors(module_folder, files_of_weights[0])
            tensors |= {f"{PREFIX}{module['path']}.{key}": tensor.read() for key, tensor in stored.items()}
    return tensors


def write_modules(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    files = model.provenance.modules
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        has_length = "max_seq_length" in content
        write_json(folder / file, content | {"max_seq_length": model.trained_length} if has_length else content)
    for module in files.get(MODULE_LIST, ()):
        if module["type"].endswith(WITH_WEIGHTS):
            prefix = f"{PREFIX}{module['path']}."
            tensors = {
                key.removeprefix(prefix): value.to(dtype) if value.is_floating_point() else value
                for key, value in model.passthrough.items()
                if key.startswith(prefix)
            }
            if not tensors:
                raise UserError(f"{model.name} lacks the weights of its module {module['path']}.")
            write_tensors(tensors, folder / module["path"] / "model.safetensors")


def _self_contained(value: Any) -> Any:
    """A JSON value without the settings that load code or name a local path. Prompts are kept as they are."""
    if isinstance(value, list):
        return list(map(_self_contained, value))
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key == "prompts" else _self_contained(inner)
        for key, inner in value.items()
        if not LOADS_OTHER_FILES.search(key) and not (isinstance(inner, str) and LOCAL_PATH.search(inner))
    }
