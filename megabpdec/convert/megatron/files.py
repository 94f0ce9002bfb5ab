"""Reading pickles and `torch.save`'s files without importing or calling anything that they name.

torch's weights-only loader refuses Megatron's own classes, and the protocol of a `torch_dist` index.

Finding a checkpoint's tensors, in the `torch` format (a file for each rank) or in `torch_dist`.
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

from megabpdec.convert.pretrained import Stored
from megabpdec.errors import UserError

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Inert(dict[Any, Any]):
    """Stands for an object of any class, or a call's result, and only keeps what it is given."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.args!r:.80}"

    def extend(self, items: list[Any]) -> None:
        self.args += tuple(items)


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _Reader(pickle.Unpickler):
    """Gives plain values, a `Stored` for each tensor, and an `Inert` for all else."""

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
            case "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes; `build` also came from here
                return lambda build, _class, args, _attributes: build(*args)
        return type(name, (Inert,), {})

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _device, count, *_ = saved
        dtype = torch.uint8 if kind.__name__ == "UntypedStorage" else StorageType(kind.__name__).dtype
        self.sizes[key] = count * dtype.itemsize
        return _Storage(key, dtype)

    def _tensor(self, storage: _Storage, offset: int, shape: tuple[int, ...], stride: Any, *_: Any) -> Stored:
        def read() -> Tensor:
            values = torch.frombuffer(self.read_storage(storage.key), dtype=storage.dtype)
            return values.as_strided(shape, stride, offset).to(torch.float32, copy=True)

        return Stored(shape, read)


def read_pickle(file: IO[bytes]) -> Any:
    return _Reader(file, lambda key: bytearray()).load()


def read_saved(file: Path | BytesIO) -> Any:
    """What `torch.save` wrote. A tensor's bytes aren't touched until it is read, in fp32."""
    if isinstance(file, Path) and not zipfile.is_zipfile(file):
        return _read_legacy(file)
    archive = zipfile.ZipFile(file)
    root = PurePosixPath(archive.namelist()[0]).parts[0]
    # Megatron's parameters can all be views of one storage.
    read_storage = lru_cache(maxsize=1)(lambda key: bytearray(archive.read(f"{root}/data/{key}")))
    return _Reader(BytesIO(archive.read(f"{root}/data.pkl")), read_storage).load()


def _read_legacy(path: Path) -> Any:
    """Before PyTorch 1.6: three pickles of header, the content, its storages' keys, and then each storage."""
    starts: dict[str, int] = {}

    @lru_cache(maxsize=1)
    def read_storage(key: str) -> bytearray:
        with path.open("rb") as file:
            file.seek(starts[key])
            return bytearray(file.read(reader.sizes[key]))

    with path.open("rb") as file:
        if read_pickle(file) != LEGACY_MAGIC:
            raise ValueError("torch.save didn't write it")
        _protocol, _system = read_pickle(file), read_pickle(file)
        reader = _Reader(file, read_storage)
        content, keys, end = reader.load(), read_pickle(file), file.tell()
    for key in keys:
        starts[key] = end + 8  # after its length
        end = starts[key] + reader.sizes[key]
    if end > path.stat().st_size:
        raise EOFError("it ends early")
    return content


LATEST = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
INDEX = ".metadata"

Tensors = dict[str, Stored]


class Contents(NamedTuple):
    arguments: dict[str, Any]
    version: float
    chunks: list[list[Tensors]]  # runs of layers in the model's order, each as its tensor-parallel shards


def is_megatron(path: Path) -> bool:
    return path.suffix == ".pt" or any(any(path.glob(name)) for name in (LATEST, RANK_FILE, "mp_rank_*", "*.distcp"))


def rank_folder(tensor_rank: int, stage: int, stages: int) -> str:
    return f"mp_rank_{tensor_rank:02}" + f"_{stage:03}" * (stages > 1)


def read_contents(path: Path) -> Contents:
    if (path / LATEST).is_file():
        latest = (path / LATEST).read_text(encoding="utf-8-sig", errors="replace").strip()
        if not re.fullmatch(r"release|[0-9]{1,12}", latest):
            raise UserError(f"{path / LATEST} should hold a number or `release`. Name the iteration's folder instead.")
        path /= latest if latest == "release" else f"iter_{int(latest):07}"
    return _read_distributed(path) if any(path.glob("*.distcp")) else _read_ranks(path)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy the whole checkpoint.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is damaged, or isn't Megatron's ({error!r:.100}). Copy it again.") from None


def _read_ranks(folder: Path) -> Contents:
    names = (re.fullmatch(r"mp_rank_(\d\d)(?:_(\d\d\d))?", path.name) for path in folder.glob("mp_rank_*"))
    ranks = [(int(name[1]) + 1, int(name[2] or 0) + 1) for name in names if name]
    if ranks:
        width, stages = map(max, zip(*ranks, strict=True))
        paths = [[folder / rank_folder(t, p, stages) / RANK_FILE for t in range(width)] for p in range(stages)]
    else:
        paths = [[folder if folder.is_file() else folder / RANK_FILE]]
    grid = [[_read_rank(path) for path in stage] for stage in paths]

    first = grid[0][0]
    virtual = list(takewhile(first.__contains__, (f"model{index}" for index in count())))
    with reading(folder):
        chunks = [
            [dict(_flatten(rank[key] if virtual else rank.get(key, rank))) for rank in stage]
            for key in virtual or ["model"]
            for stage in grid
        ]
    arguments = _arguments(first)
    for key, found in (("tensor_model_parallel_size", len(grid[0])), ("pipeline_model_parallel_size", len(grid))):
        if arguments.get(key, found) != found:
            raise UserError(
                f"{folder} was saved with {key}={arguments[key]}, but has the files of {found}. "
                "Name the folder that holds every mp_rank folder."
            )
    return Contents(arguments, first.get("checkpoint_version") or 0, chunks)


def _read_rank(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(read_saved(path))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Stored]]:
    if isinstance(value, Stored):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}".lstrip("."))


def _arguments(common: dict[str, Any]) -> dict[str, Any]:
    arguments = common.get("args", {})
    return dict(arguments.state or {}) if isinstance(arguments, Inert) else dict(arguments or {})


def _read_distributed(folder: Path) -> Contents:
    """Tensors have their whole shapes, and are cut into chunks that the index places."""
    with reading(folder / INDEX), (folder / INDEX).open("rb") as file:
        index = read_pickle(file).state
        places: dict[str, dict[tuple[int, ...], dict[str, Any]]] = {}
        for item, place in index["storage_data"].items():
            corner = item.state["offset"].args[0] if item.state.get("offset") is not None else ()
            places.setdefault(item.state["fqn"], {})[tuple(corner)] = place.state
        entries = {key: entry.state or {} for key, entry in index["state_dict_metadata"].items()}
        shapes = {key: tuple(entry["size"].args[0]) for key, entry in entries.items() if "size" in entry}

    def load(place: dict[str, Any]) -> Any:
        path = folder / Path(place["relative_path"]).name
        with reading(path), path.open("rb") as file:
            file.seek(place["offset"])
            return read_saved(BytesIO(file.read(place["length"])))

    def assemble(key: str, layer: tuple[int, ...]) -> Tensor:
        shape = shapes[key][len(layer) :]
        whole, filled = torch.empty(shape), 0
        for corner, place in places[key].items():
            if corner[: len(layer)] == layer:
                chunk = load(place).read()[(0,) * len(layer)]
                whole[tuple(slice(at, at + n) for at, n in zip(corner[len(layer) :], chunk.shape, strict=True))] = chunk
                filled += chunk.numel()
        if filled != math.prod(shape):
            raise UserError(f"{folder} holds only a part of {key}. Copy the whole checkpoint.")
        return whole

    tensors: Tensors = {}
    for key, shape in shapes.items():
        if re.search(r"\.layers\.\D", key):  # every layer's, stacked
            for layer in range(min(shape[0], len(places.get(key, ())))):
                numbered = key.replace(".layers.", f".layers.{layer}.")
                tensors[numbered] = Stored(shape[1:], partial(assemble, key, (layer,)))
        else:
            tensors[key] = Stored(shape, partial(assemble, key, ()))
    inside = next((places[key][()] for key in places if key.startswith("common_state")), None)  # from core 0.19
    common = load(inside)[0] if inside else _read_rank(folder / "common.pt")
    return Contents(_arguments(common), common.get("checkpoint_version") or 0, [[tensors]])
