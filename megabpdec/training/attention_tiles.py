"""Chooses the tile sizes of the Triton attention kernels.

Tiles are autotuned once for each kind of GPU, and kept in the user's cache folder. They set the order of sums, so
ranks with the same kind of GPU use the same tiles, and a run records its own in order to resume to the bit.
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
from megabpdec.engine.hardware import TRITON, AttentionKernel
from megabpdec.errors import UserError, one_line
from megabpdec.model.layers import DTYPES
from megabpdec.training.setup import Run
from megabpdec.utils.files import VersionedJson, cache_folder
from megabpdec_kernels.attention.check import check_attention
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling

log = logging.getLogger(__name__)


TILES_FILE = "tiles.json"  # in the run's folder
RECORD_FORMAT = VersionedJson("tiles", 1)
CACHE_FORMAT = VersionedJson("timed-tiles", 1)
SOURCES = ("kernels.py", "tiles.py", "tuning.py")  # a change to one of these invalidates the cache


class TuningKey(NamedTuple):
    """What the best tiles depend on. Its methods import Triton, which a machine without a GPU may lack."""

    device: torch.device
    gpu: str
    precision: str
    head_size: int
    dropout: float

    @property
    def name(self) -> str:
        return f"{self.gpu}, {self.precision}, head size {self.head_size}, {'with' if self.dropout else 'no'} dropout"

    def default_tiling(self) -> Tiling:
        from megabpdec_kernels.attention.fused.launch import default_tiling

        return default_tiling(self.device, DTYPES[self.precision], self.head_size)

    def check(self, tiling: Tiling) -> float:
        """The largest error against the reference. Validation runs the same tiles without dropout."""
        from megabpdec_kernels.attention.triton_attention import with_tiles

        attend, dtype = with_tiles(tiling), DTYPES[self.precision]
        return max(check_attention(attend, self.head_size, dtype, self.device, rate) for rate in {0, self.dropout})


class TileChoice(NamedTuple):
    tiling: Tiling
    origin: str  # for the log
    file: Path | None = None  # that it was read from


def with_tiles_of_run(kernel: AttentionKernel, run: Run, precision: str, dist_ctx: DistContext) -> AttentionKernel:
    """The kernel with the run's tiles, which are chosen and recorded if need be.

    Every rank must call this, after the job has locked the run's folder.
    """
    path, key = Path(run.config.run.dir, TILES_FILE), _tuning_key(kernel, run, precision, dist_ctx.device)
    names = dist_ctx.all_gather_object(key and key.name)
    if not any(names):
        return kernel
    with dist_ctx.sync_errors():
        recorded = dist_ctx.all_gather_object(_read_record(path) if dist_ctx.is_main else {})[0]
        choice = None
        if key and names.index(key.name) == dist_ctx.rank:  # the first rank with each key chooses for the others
            if key.name in recorded:
                choice = TileChoice(recorded[key.name], f"the run's ({path})", path)
            elif run.start.progress.step and not recorded:
                choice = TileChoice(key.default_tiling(), f"the defaults, since the run has no {TILES_FILE}")
            else:
                choice = _fastest_tiles(key)
        choices = {name: each for name, each in zip(names, dist_ctx.all_gather_object(choice), strict=True) if each}
        if key:
            kernel = _apply_tiles(kernel, key, choices[key.name])
    with dist_ctx.sync_errors():
        if dist_ctx.is_main and choices.keys() - recorded.keys():
            tilings = recorded | {name: each.tiling for name, each in choices.items()}
            RECORD_FORMAT.write(path, {"tilings": {name: tiling._asdict() for name, tiling in tilings.items()}})
    return kernel


def with_fastest_tiles(kernel: AttentionKernel, run: Run, precision: str, device: torch.device) -> AttentionKernel:
    """The kernel with autotuned tiles, for a single process that has no run folder."""
    key = _tuning_key(kernel, run, precision, device)
    return _apply_tiles(kernel, key, _fastest_once(key)) if key else kernel


def _tuning_key(kernel: AttentionKernel, run: Run, precision: str, device: torch.device) -> TuningKey | None:
    if kernel.name != TRITON:
        return None
    gpu = torch.cuda.get_device_name(device)
    return TuningKey(device, gpu, precision, run.architecture.head_size, run.config.model.dropout)


def _read_record(path: Path) -> dict[str, Tiling]:
    if not path.exists():
        return {}
    try:
        return {name: _parse_tiling(stored) for name, stored in RECORD_FORMAT.read(path)["tilings"].items()}
    except (KeyError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged. Restore it, or remove it to continue with different rounding.") from None


def _apply_tiles(kernel: AttentionKernel, key: TuningKey, choice: TileChoice) -> AttentionKernel:
    from megabpdec_kernels.attention.triton_attention import with_tiles

    kernel = kernel._replace(tiles=f"{choice.tiling}: {choice.origin}")
    if choice.tiling == key.default_tiling():  # `choose_kernel` has checked these
        return kernel
    try:
        return kernel._replace(attend=with_tiles(choice.tiling), error=key.check(choice.tiling))
    except Exception as error:  # a mismatch, or tiles that this Triton can't fit on this GPU
        remedy = f"Remove {choice.file} to continue with other tiles" if choice.file else "Set model.kernels=torch"
        raise UserError(f"Attention's tiles ({choice.tiling}) fail here: {one_line(error)}. {remedy}.") from None


def _fastest_tiles(key: TuningKey) -> TileChoice:
    from megabpdec_kernels.attention.fused import tuning

    path = _cache_file(key)
    with suppress(UserError, OSError, ValueError):  # a damaged file is as good as none
        return TileChoice(_parse_tiling(CACHE_FORMAT.read(path).get("tiling")), f"timed before ({path})", path)
    log.info("Timing attention's tiles for %s. It is done once, and takes up to a minute.", key.name)
    try:
        tiling = tuning.tune(key.device, DTYPES[key.precision], key.head_size, bool(key.dropout))
        if tiling != key.default_tiling():
            key.check(tiling)
    except Exception as error:  # Triton fails in many ways, and the default tiles are known to work here
        log.warning("Attention keeps the default tiles, because trying others failed: %s", one_line(error))
        return TileChoice(key.default_tiling(), "the defaults")
    try:
        CACHE_FORMAT.write(path, {"for": key.name, "tiling": tiling._asdict()})
    except OSError as error:
        log.warning("Each new run will time the tiles again (%s). Set XDG_CACHE_HOME to a writable folder.", error)
    return TileChoice(tiling, "timed now")


def _parse_tiling(stored: Any) -> Tiling:
    """Reads what JSON makes of `Tiling._asdict`, or raises `ValueError`."""
    with suppress(TypeError, KeyError):
        tiling = Tiling(*(Tiles(*stored[name]) for name in Tiling._fields))
        if all(tiles.are_possible() for tiles in tiling):
            return tiling
    raise ValueError(f"{stored} is not a tiling")


def _cache_file(key: TuningKey) -> Path:
    """Each key has its own file, so that concurrent jobs don't overwrite each other's results."""
    import triton

    digest = hashlib.sha256(f"{key.name}, Triton {triton.__version__}".encode())
    for name in SOURCES:
        digest.update(files("megabpdec_kernels.attention.fused").joinpath(name).read_bytes())
    return cache_folder() / "tiles" / f"{digest.hexdigest()[:16]}.json"


_fastest_once = cache(_fastest_tiles)  # so that a process autotunes once, even if the cache folder can't be written
