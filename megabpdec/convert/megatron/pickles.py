"""Reading pickles and `torch.save`'s files without importing or calling anything that they name.

torch's weights-only loader refuses Megatron's own classes, and the protocol of a `torch_dist` index.
"""

import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.serialization import StorageType

from megabpdec.convert.pretrained import Stored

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
