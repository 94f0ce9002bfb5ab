"""The attention tiles that are fastest on a kind of GPU: timed once, and kept in the user's cache folder."""

import hashlib
import logging
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.errors import UserError, one_line
from megabpdec.files import cache_folder
from megabpdec.model.precision import DTYPES
from megabpdec.stored import Format
from megabpdec_kernels.attention.check import check_attention
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling

log = logging.getLogger(__name__)

FORMAT = Format("timed-tiles", 1)
SOURCES = ("kernels.py", "tiles.py", "tuning.py")


class Use(NamedTuple):
    """What tiles are chosen for. Its methods import Triton, which a machine without a GPU may lack."""

    device: torch.device
    gpu: str
    precision: str
    head_size: int
    dropout: float

    @property
    def name(self) -> str:
        return f"{self.gpu}, {self.precision}, head size {self.head_size}, {'with' if self.dropout else 'no'} dropout"

    def table(self) -> Tiling:
        from megabpdec_kernels.attention.fused.launch import table_tiling

        return table_tiling(self.device, DTYPES[self.precision], self.head_size)

    def check(self, tiling: Tiling) -> float:
        """The largest error against the reference. Validation runs the same tiles without dropout."""
        from megabpdec_kernels.attention.triton_attention import with_tiles

        attend, dtype = with_tiles(tiling), DTYPES[self.precision]
        return max(check_attention(attend, self.head_size, dtype, self.device, rate) for rate in {0, self.dropout})


class Choice(NamedTuple):
    tiling: Tiling
    origin: str  # for the log
    file: Path | None = None  # that it was read from


def fastest_tiles(use: Use) -> Choice:
    from megabpdec_kernels.attention.fused import tuning

    path = _cache_file(use)
    with suppress(UserError, OSError, ValueError):  # a damaged file is as good as none
        return Choice(tiling_from(FORMAT.read(path).get("tiling")), f"timed before ({path})", path)
    log.info("Timing attention's tiles for %s. It is done once, and takes up to a minute.", use.name)
    try:
        tiling = tuning.tune(use.device, DTYPES[use.precision], use.head_size, bool(use.dropout))
        if tiling != use.table():
            use.check(tiling)
    except Exception as failure:  # Triton fails in many ways, and the table's tiles are known to work here
        log.warning("Attention keeps the table's tiles, because trying others failed: %s", one_line(failure))
        return Choice(use.table(), "the table's")
    try:
        FORMAT.write(path, {"for": use.name, "tiling": tiling._asdict()})
    except OSError as error:
        log.warning("Each new run will time the tiles again (%s). Set XDG_CACHE_HOME to a writable folder.", error)
    return Choice(tiling, "timed now")


def tiling_from(stored: Any) -> Tiling:
    """Reads what JSON makes of `Tiling._asdict`, or raises `ValueError`."""
    with suppress(TypeError, KeyError):
        tiling = Tiling(*(Tiles(*stored[name]) for name in Tiling._fields))
        if all(tiles.are_possible() for tiles in tiling):
            return tiling
    raise ValueError(f"{stored} is not a tiling")


def _cache_file(use: Use) -> Path:
    """One for each use, so that jobs which write at once lose nothing."""
    import triton

    key = hashlib.sha256(f"{use.name}, Triton {triton.__version__}".encode())
    for name in SOURCES:
        key.update(files("megabpdec_kernels.attention.fused").joinpath(name).read_bytes())
    return cache_folder() / "tiles" / f"{key.hexdigest()[:16]}.json"
