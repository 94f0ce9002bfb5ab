"""The attention tiles that are fastest on a kind of GPU: timed once, and kept in the user's cache folder.

A run's attention tiles. They set the order of sums, so ranks on like GPUs share them, and a run keeps its own.
"""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.distributed.context import DistContext
from megabpdec.engine.hardware import TRITON, Kernel
from megabpdec.errors import UserError, one_line
from megabpdec.model.layers import DTYPES
from megabpdec.training.setup import Run
from megabpdec.utils.files import VersionedJson, cache_folder
from megabpdec_kernels.attention.check import check_attention
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling

log = logging.getLogger(__name__)


CACHE_FORMAT = VersionedJson("timed-tiles", 1)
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
        return Choice(tiling_from(CACHE_FORMAT.read(path).get("tiling")), f"timed before ({path})", path)
    log.info("Timing attention's tiles for %s. It is done once, and takes up to a minute.", use.name)
    try:
        tiling = tuning.tune(use.device, DTYPES[use.precision], use.head_size, bool(use.dropout))
        if tiling != use.table():
            use.check(tiling)
    except Exception as failure:  # Triton fails in many ways, and the table's tiles are known to work here
        log.warning("Attention keeps the table's tiles, because trying others failed: %s", one_line(failure))
        return Choice(use.table(), "the table's")
    try:
        CACHE_FORMAT.write(path, {"for": use.name, "tiling": tiling._asdict()})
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


FORMAT = VersionedJson("tiles", 1)
RECORD = "tiles.json"

_fastest_once = cache(fastest_tiles)  # even where the cache folder can't be written


def with_tiles_of_run(kernel: Kernel, run: Run, precision: str, dist_ctx: DistContext) -> Kernel:
    """Every rank must call this, once the run's folder is this job's."""
    path, use = Path(run.config.run.dir, RECORD), _use_of(kernel, run, precision, dist_ctx.device)
    names = dist_ctx.all_gather_object(use and use.name)
    if not any(names):
        return kernel
    with dist_ctx.sync_errors():
        recorded = dist_ctx.all_gather_object(_read(path) if dist_ctx.is_main else {})[0]
        choice = None
        if use and names.index(use.name) == dist_ctx.rank:  # the first of its kind chooses for the others
            if use.name in recorded:
                choice = Choice(recorded[use.name], f"the run's ({path})", path)
            elif run.start.progress.step and not recorded:
                choice = Choice(use.table(), "the table's, since the run began without a record of its own")
            else:
                choice = fastest_tiles(use)
        choices = {name: each for name, each in zip(names, dist_ctx.all_gather_object(choice), strict=True) if each}
        if use:
            kernel = _tiled(kernel, use, choices[use.name])
    with dist_ctx.sync_errors():
        if dist_ctx.is_main and choices.keys() - recorded.keys():
            tilings = recorded | {name: each.tiling for name, each in choices.items()}
            FORMAT.write(path, {"tilings": {name: tiling._asdict() for name, tiling in tilings.items()}})
    return kernel


def with_fastest_tiles(kernel: Kernel, run: Run, precision: str, device: torch.device) -> Kernel:
    """For one process that keeps no run."""
    use = _use_of(kernel, run, precision, device)
    return _tiled(kernel, use, _fastest_once(use)) if use else kernel


def _use_of(kernel: Kernel, run: Run, precision: str, device: torch.device) -> Use | None:
    if kernel.name != TRITON:
        return None
    gpu = torch.cuda.get_device_name(device)
    return Use(device, gpu, precision, run.architecture.head_size, run.config.model.dropout)


def _read(path: Path) -> dict[str, Tiling]:
    if not path.exists():
        return {}
    try:
        return {name: tiling_from(stored) for name, stored in FORMAT.read(path)["tilings"].items()}
    except (KeyError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged. Restore it, or remove it to go on with other rounding.") from None


def _tiled(kernel: Kernel, use: Use, choice: Choice) -> Kernel:
    from megabpdec_kernels.attention.triton_attention import with_tiles

    kernel = kernel._replace(tiles=f"{choice.tiling}: {choice.origin}")
    if choice.tiling == use.table():  # `choose_kernel` has checked these
        return kernel
    try:
        return kernel._replace(attend=with_tiles(choice.tiling), error=use.check(choice.tiling))
    except Exception as failure:  # a mismatch, or tiles that this Triton can't fit on this GPU
        remedy = f"Remove {choice.file} to go on with others" if choice.file else "Set model.kernels=torch"
        raise UserError(f"Attention's tiles ({choice.tiling}) fail here: {one_line(failure)}. {remedy}.") from None
