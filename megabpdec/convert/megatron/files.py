"""Finding the tensors of a Megatron checkpoint, in the `torch` format (a file for each rank) or in `torch_dist`.

Both formats are pickles. They are read by our own unpickler, which imports and calls nothing that a file names.
PyTorch's weights-only loader can't be used: it refuses Megatron's classes, and the protocol of a `torch_dist` index.
"""

import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from io import BytesIO
from itertools import count, takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.serialization import StorageType

from megabpdec.convert.pretrained import LazyTensor
from megabpdec.errors import UserError

TRACKER_FILE = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
DIST_INDEX_FILE = ".metadata"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # opens a file that torch.save wrote before PyTorch 1.6

Tensors = dict[str, LazyTensor]
Shards = dict[str, list[LazyTensor]]  # by name, then by tensor-parallel rank


class MegatronFiles(NamedTuple):
    arguments: dict[str, Any]  # Megatron's `args`
    version: float  # its `checkpoint_version`
    chunks: list[list[Tensors]]  # by pipeline stage or virtual stage, in the model's order, then by tensor rank


def is_megatron(path: Path) -> bool:
    telltale_files = (TRACKER_FILE, RANK_FILE, "mp_rank_*", "*.distcp")
    return path.suffix == ".pt" or any(any(path.glob(pattern)) for pattern in telltale_files)


def rank_file(tensor_rank: int, stage: int, stages: int) -> Path:
    return Path(f"mp_rank_{tensor_rank:02}_{stage:03}" if stages > 1 else f"mp_rank_{tensor_rank:02}", RANK_FILE)


def read_files(path: Path) -> MegatronFiles:
    """`path` is the folder with the tracker file, one iteration's folder, or a single .pt file."""
    if (path / TRACKER_FILE).is_file():
        latest = (path / TRACKER_FILE).read_text(encoding="utf-8-sig", errors="replace").strip()
        if not re.fullmatch(r"release|[0-9]{1,12}", latest):
            raise UserError(f"{path / TRACKER_FILE} should hold a number or `release`. Or give the iteration's folder.")
        path /= latest if latest == "release" else f"iter_{int(latest):07}"
    return _read_torch_dist_format(path) if any(path.glob("*.distcp")) else _read_torch_format(path)


@contextmanager
def report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy the whole checkpoint.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged, or isn't Megatron's ({error!r:.100}). Copy it again.") from None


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
            [dict(_flatten(rank[key] if virtual_stages else rank.get(key, rank))) for rank in stage]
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
        return dict(read_torch_file(path))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, LazyTensor]]:
    if isinstance(value, LazyTensor):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}".lstrip("."))


def _arguments(common: dict[str, Any]) -> dict[str, Any]:
    arguments = common.get("args", {})
    return dict(arguments.state or {}) if isinstance(arguments, PickledObject) else dict(arguments or {})


def _read_torch_dist_format(folder: Path) -> MegatronFiles:
    """In `torch_dist`, the index has each tensor's unsharded shape, and the offset and location of each chunk."""
    with report_damage(folder / DIST_INDEX_FILE), (folder / DIST_INDEX_FILE).open("rb") as file:
        index = _read_pickle(file).state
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
                chunk = load(location).read()[(0,) * len(layer)]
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


def _read_pickle(file: IO[bytes]) -> Any:
    return _SafeUnpickler(file, lambda key: bytearray()).load()


def read_torch_file(file: Path | BytesIO) -> Any:
    """Loads what `torch.save` wrote. Each tensor becomes a `LazyTensor`, which reads as fp32."""
    if isinstance(file, Path) and not zipfile.is_zipfile(file):
        return _read_legacy(file)
    archive = zipfile.ZipFile(file)
    root = PurePosixPath(archive.namelist()[0]).parts[0]
    # Megatron's parameters can all be views of one storage.
    read_storage = lru_cache(maxsize=1)(lambda key: bytearray(archive.read(f"{root}/data/{key}")))
    return _SafeUnpickler(BytesIO(archive.read(f"{root}/data.pkl")), read_storage).load()


def _read_legacy(path: Path) -> Any:
    """The format before PyTorch 1.6: three header pickles, the content, the storages' keys, then each storage."""
    starts: dict[str, int] = {}

    @lru_cache(maxsize=1)
    def read_storage(key: str) -> bytearray:
        with path.open("rb") as file:
            file.seek(starts[key])
            return bytearray(file.read(reader.sizes[key]))

    with path.open("rb") as file:
        if _read_pickle(file) != LEGACY_MAGIC:
            raise ValueError("torch.save didn't write it")
        _protocol, _system = _read_pickle(file), _read_pickle(file)
        reader = _SafeUnpickler(file, read_storage)
        content, keys, end = reader.load(), _read_pickle(file), file.tell()
    for key in keys:
        starts[key] = end + 8  # skips the storage's length
        end = starts[key] + reader.sizes[key]
    if end > path.stat().st_size:
        raise EOFError("it ends early")
    return content


class PickledObject(dict[Any, Any]):
    """A harmless stand-in for any pickled object or call. It only records its arguments and its state."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "PickledObject":
        return PickledObject(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.args!r:.80}"

    def extend(self, items: list[Any]) -> None:
        self.args += tuple(items)


class _SafeUnpickler(pickle.Unpickler):
    """Returns plain values as they are, a `LazyTensor` for each tensor, and a `PickledObject` for anything else."""

    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytearray]) -> None:
        super().__init__(file)
        self.read_storage = read_storage
        self.sizes: dict[str, int] = {}  # of each storage, in bytes

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "torch._utils._rebuild_tensor_v2":
                return self._tensor
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes; `build` is one of our stand-ins
                return lambda build, _class, args, _attributes: build(*args)
        return type(name, (PickledObject,), {})

    def persistent_load(self, saved: Any) -> tuple[str, torch.dtype]:
        _, kind, key, _device, count, *_ = saved
        dtype = torch.uint8 if kind.__name__ == "UntypedStorage" else StorageType(kind.__name__).dtype
        self.sizes[key] = count * dtype.itemsize
        return key, dtype

    def _tensor(self, storage: Any, offset: int, shape: tuple[int, ...], stride: Any, *_: Any) -> LazyTensor:
        key, dtype = storage

        def read() -> Tensor:
            values = torch.frombuffer(self.read_storage(key), dtype=dtype)
            return values.as_strided(shape, stride, offset).to(torch.float32, copy=True)

        return LazyTensor(shape, read)
