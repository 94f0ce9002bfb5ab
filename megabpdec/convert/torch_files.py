"""Reading what `torch.save` wrote, with an unpickler that imports and calls nothing that a file names.

PyTorch's weights-only loader can't be used. It refuses the objects that training scripts save beside the weights, such
as their arguments, and the protocol of a `torch_dist` index.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import torch
from torch import Tensor
from torch.serialization import StorageType

from megabpdec.convert.pretrained import LazyTensor
from megabpdec.data.hf_folder import COPY_AGAIN
from megabpdec.errors import UserError

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # opens a file that torch.save wrote before PyTorch 1.6
CACHED_STORAGES = 4  # in Megatron and DeepSpeed, the parameters can all be views of a few storages


@contextmanager
def report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy the whole checkpoint.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is truncated or damaged ({error!r:.100}). {COPY_AGAIN}") from None


def flatten_tensors(value: Any, key: str = "") -> Iterator[tuple[str, LazyTensor]]:
    """The tensors in nested dicts, with the keys that lead to each joined by dots."""
    if isinstance(value, LazyTensor):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from flatten_tensors(inner, f"{key}.{name}".lstrip("."))


def read_pickle(file: IO[bytes]) -> Any:
    return _SafeUnpickler(file, lambda key: bytearray()).load()


def read_torch_file(file: Path | BytesIO) -> Any:
    """Loads what `torch.save` wrote. Each tensor becomes a `LazyTensor`."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            if stream.read(2) != b"PK":
                return _read_legacy(file)
    archive = zipfile.ZipFile(file)
    for entry in archive.infolist():
        if entry.CRC == 0:  # torch.save was told to skip checksums, and `zipfile` checks any that an entry has
            del entry.CRC
    root = PurePosixPath(archive.namelist()[0]).parts[0]
    if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") == b"big":
        raise UserError(f"{archive.filename} was saved on a big-endian machine. Save it again as safetensors.")
    read_storage = lru_cache(CACHED_STORAGES)(lambda key: bytearray(archive.read(f"{root}/data/{key}")))
    return _SafeUnpickler(BytesIO(archive.read(f"{root}/data.pkl")), read_storage).load()


def _read_legacy(path: Path) -> Any:
    """The format before PyTorch 1.6: three header pickles, the content, the storages' keys, then each storage."""
    starts: dict[str, int] = {}

    @lru_cache(CACHED_STORAGES)
    def read_storage(key: str) -> bytearray:
        with path.open("rb") as file:
            file.seek(starts[key])
            return bytearray(file.read(reader.sizes[key]))

    with path.open("rb") as file:
        if read_pickle(file) != LEGACY_MAGIC:
            raise ValueError("torch.save didn't write it")
        _protocol, _system = read_pickle(file), read_pickle(file)
        reader = _SafeUnpickler(file, read_storage)
        content, keys, end = reader.load(), read_pickle(file), file.tell()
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
            case "collections.OrderedDict":  # Python 2 passes its items as an argument
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return self._tensor
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._utils._rebuild_device_tensor_from_cpu_tensor":  # saved from a TPU
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes; `build` is one of our stand-ins
                return lambda build, _class, args, _attributes: build(*args)
            case "torch._utils._rebuild_tensor_v3":  # of a newer dtype, such as float8
                return lambda *args: _unreadable(args[6].__name__)
            case other if other.startswith("torch._utils._rebuild_"):  # quantized, sparse or without values
                return lambda *_: _unreadable(name.removeprefix("_rebuild_"))
        return type(name, (PickledObject,), {})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the class of a whole pickled model, in the legacy format
            return saved[1]
        _, kind, key, _device, count, *_ = saved
        dtype = torch.uint8 if kind.__name__ == "UntypedStorage" else StorageType(kind.__name__).dtype
        self.sizes[key] = count * dtype.itemsize
        return key, dtype

    def _tensor(self, storage: Any, offset: int, shape: tuple[int, ...], stride: Any, *_: Any) -> LazyTensor:
        key, dtype = storage
        read_as = torch.float32 if dtype.is_floating_point else dtype

        def read() -> Tensor:
            if 0 in shape:  # `frombuffer` refuses an empty storage
                return torch.empty(shape, dtype=read_as)
            values = torch.frombuffer(self.read_storage(key), dtype=dtype)
            return values.as_strided(shape, stride, offset).to(read_as, copy=True).contiguous()

        return LazyTensor(shape, read, str(dtype).removeprefix("torch."))


def _unreadable(kind: str) -> LazyTensor:
    """Stays in the listing, so that it isn't taken for a tensor that the model was saved without."""
    return LazyTensor((0,), lambda: torch.empty(0), kind)
