"""Which datasets a setting such as `data.train` names, and with what weights."""

import glob
import math
import shlex
from pathlib import Path
from typing import NamedTuple

from megabpdec.config.schema import Blend
from megabpdec.data.indexed import dataset_file, is_empty_shard
from megabpdec.errors import UserError


class Entry(NamedTuple):
    name: str
    shards: list[Path]
    weight: float | None  # None, for every entry of a blend, means by size


def parse_blend(blend: Blend, key: str) -> list[Entry]:
    words = _words(blend, key)
    if not words:
        raise UserError(f"{key} names no dataset.")
    if len(words) % 2 or not _is_number(words[0]) or _is_dataset(words[0]):
        return [Entry(word, _shards(word, key), None) for word in words]
    for weight in words[::2]:
        if not _is_number(weight) or not 0 < float(weight) < math.inf:
            raise UserError(f"{key} has `{weight}` where a positive weight belongs. Write it like `30 a 70 b`.")
    return [
        Entry(name, _shards(name, key), float(weight)) for weight, name in zip(words[::2], words[1::2], strict=True)
    ]


def with_absolute_paths(blend: Blend, key: str) -> list[str]:
    """The same blend, in a form that holds from any folder."""
    words = _words(blend, key)
    is_weighted = parse_blend(blend, key)[0].weight is not None
    return [
        word if is_weighted and index % 2 == 0 else str(Path(word).expanduser().absolute())
        for index, word in enumerate(words)
    ]


def _words(blend: Blend, key: str) -> list[str]:
    if isinstance(blend, dict):
        return [word for name, weight in blend.items() for word in (str(weight), name)]
    if isinstance(blend, list):
        return blend
    if _is_dataset(blend) or not any(map(str.isspace, blend)):
        return [blend]
    try:
        return shlex.split(blend)
    except ValueError:
        raise UserError(f"{key}={blend} is no dataset's prefix, and has an unclosed quote as a blend.") from None


def _shards(name: str, key: str) -> list[Path]:
    path = Path(name).expanduser()
    if _is_dataset(name) or not glob.has_magic(name):
        return [path]
    pattern = str(path).removesuffix(".bin").removesuffix(".idx") + ".idx"
    found = [Path(name).with_suffix("") for name in sorted(glob.glob(pattern))]  # noqa: PTH207 (it may be absolute)
    if not found:
        raise UserError(f"{key}: no file matches {pattern}.")
    return [prefix for prefix in found if not is_empty_shard(prefix)] or found


def _is_dataset(name: str) -> bool:
    path = Path(name).expanduser()
    try:
        return bool(path.name) and (path.is_file() or dataset_file(path, ".idx").is_file())
    except OSError:  # a long blend is too long for a file's name
        return False


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
