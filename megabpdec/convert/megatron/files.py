"""Finding the tensors of a Megatron checkpoint, in the `torch` format (a file for each rank) or in `torch_dist`."""

import math
import re
from functools import partial
from io import BytesIO
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec.convert.pretrained import LazyTensor, require_plain_weights
from megabpdec.convert.torch_files import PickledObject, flatten_tensors, read_pickle, read_torch_file, report_damage
from megabpdec.data.hf_folder import CONFIG_FILES
from megabpdec.errors import UserError
from megabpdec.utils.text import read_text

TRACKER_FILE = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
DIST_INDEX_FILE = ".metadata"

Tensors = dict[str, LazyTensor]
Shards = dict[str, list[LazyTensor]]  # by name, then by tensor-parallel rank


class MegatronFiles(NamedTuple):
    arguments: dict[str, Any]  # Megatron's `args`
    version: float  # its `checkpoint_version`
    chunks: list[list[Tensors]]  # by pipeline stage or virtual stage, in the model's order, then by tensor rank


def is_megatron(path: Path) -> bool:
    telltale_files = (TRACKER_FILE, RANK_FILE, "mp_rank_*/", "*.distcp")
    if path.is_file():
        has_hf_config = any(path.with_name(file).exists() for file in CONFIG_FILES)
        return path.name == RANK_FILE or (path.suffix == ".pt" and not has_hf_config)
    return any(any(path.glob(pattern)) for pattern in telltale_files)


def rank_file(tensor_rank: int, stage: int, stages: int) -> Path:
    return Path(f"mp_rank_{tensor_rank:02}_{stage:03}" if stages > 1 else f"mp_rank_{tensor_rank:02}", RANK_FILE)


def read_files(path: Path) -> MegatronFiles:
    """`path` is the folder with the tracker file, one iteration's folder, or a single .pt file."""
    if (path / TRACKER_FILE).is_file():
        latest = read_text(path / TRACKER_FILE, lenient=True).strip()
        if not re.fullmatch(r"release|[0-9]{1,12}", latest):
            raise UserError(f"{path / TRACKER_FILE} should hold a number or `release`. Or give the iteration's folder.")
        path /= latest if latest == "release" else f"iter_{int(latest):07}"
    return _read_torch_dist_format(path) if any(path.glob("*.distcp")) else _read_torch_format(path)


def _read_torch_format(folder: Path) -> MegatronFiles:
    names = (re.fullmatch(r"mp_rank_(\d\d)(?:_(\d\d\d))?", path.name) for path in folder.glob("mp_rank_*"))
    ranks = [(int(name[1]) + 1, int(name[2] or 0) + 1) for name in names if name]
    if ranks:
        tp_size, stages = map(max, zip(*ranks, strict=True))
        paths = [[folder / rank_file(t, p, stages) for t in range(tp_size)] for p in range(stages)]
    else:
        paths = [[folder if folder.is_file() else folder / RANK_FILE]]
    contents = [[_read_rank(path) for path in stage] for stage in paths]

    first = contents[0][0]
    virtual_stages = list(takewhile(first.__contains__, (f"model{index}" for index in count())))
    with report_damage(folder):
        chunks = [
            [dict(flatten_tensors(rank[key] if virtual_stages else rank.get(key, rank))) for rank in stage]
            for key in virtual_stages or ["model"]
            for stage in contents
        ]
    arguments = _arguments(first)
    sizes = {"tensor_model_parallel_size": len(contents[0]), "pipeline_model_parallel_size": len(contents)}
    for key, found in sizes.items():
        if arguments.get(key, found) != found:
            raise UserError(
                f"{folder} was saved with {key}={arguments[key]}, but has the files of {found}. "
                "Give the folder that holds every mp_rank folder."
            )
    return MegatronFiles(arguments, first.get("checkpoint_version") or 0, chunks)


def _read_rank(path: Path) -> dict[str, Any]:
    with report_damage(path):
        content = dict(read_torch_file(path))
        require_plain_weights(path, dict(flatten_tensors(content)))
        return content


def _arguments(common: dict[str, Any]) -> dict[str, Any]:
    arguments = common.get("args", {})
    return dict(arguments.state or {}) if isinstance(arguments, PickledObject) else dict(arguments or {})


def _read_torch_dist_format(folder: Path) -> MegatronFiles:
    """In `torch_dist`, the index has each tensor's unsharded shape, and the offset and location of each chunk."""
    with report_damage(folder / DIST_INDEX_FILE), (folder / DIST_INDEX_FILE).open("rb") as file:
        index = read_pickle(file).state
        locations: dict[str, dict[tuple[int, ...], dict[str, Any]]] = {}
        for item, location in index["storage_data"].items():
            offset = item.state["offset"].args[0] if item.state.get("offset") is not None else ()
            locations.setdefault(item.state["fqn"], {})[tuple(offset)] = location.state
        entries = {key: entry.state or {} for key, entry in index["state_dict_metadata"].items()}
        shapes = {key: tuple(entry["size"].args[0]) for key, entry in entries.items() if "size" in entry}

    def load(location: dict[str, Any]) -> Any:
        path = folder / Path(location["relative_path"]).name
        with report_damage(path), path.open("rb") as file:
            file.seek(location["offset"])
            return read_torch_file(BytesIO(file.read(location["length"])))

    def assemble(key: str, layer: tuple[int, ...]) -> Tensor:
        shape = shapes[key][len(layer) :]
        unsharded, filled = torch.empty(shape), 0
        for offset, location in locations[key].items():
            if offset[: len(layer)] == layer:
                stored = load(location)
                require_plain_weights(folder, {key: stored})
                chunk = stored.read()[(0,) * len(layer)]
                starts = offset[len(layer) :]
                unsharded[tuple(slice(at, at + size) for at, size in zip(starts, chunk.shape, strict=True))] = chunk
                filled += chunk.numel()
        if filled != math.prod(shape):
            raise UserError(f"{folder} holds only a part of {key}. Copy the whole checkpoint.")
        return unsharded

    tensors: Tensors = {}
    for key, shape in shapes.items():
        if re.search(r"\.layers\.\D", key):  # one tensor that stacks all the layers
            for layer in range(min(shape[0], len(locations.get(key, ())))):
                numbered = key.replace(".layers.", f".layers.{layer}.")
                tensors[numbered] = LazyTensor(shape[1:], partial(assemble, key, (layer,)))
        else:
            tensors[key] = LazyTensor(shape, partial(assemble, key, ()))
    # Since megatron-core 0.19, the arguments are inside the shards instead of in common.pt.
    embedded = next((locations[key][()] for key in locations if key.startswith("common_state")), None)
    common = load(embedded)[0] if embedded else _read_rank(folder / "common.pt")
    return MegatronFiles(_arguments(common), common.get("checkpoint_version") or 0, [[tensors]])
