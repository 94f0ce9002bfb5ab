"""Chooses the tile sizes of the Triton attention kernels.

Tiles are autotuned once for each kind of GPU, and kept in the user's cache folder. They set the order of sums, so
ranks with the same kind of GPU use the same tiles, and a run records its own in order to resume to the bit.
Local layers have tiles of their own, since their loops are short, and so has attention with relative terms.
"""

import hashlib
import logging
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megabpdec.distributed.context import DistContext
from megabpdec.engine.hardware import TRITON, AttentionKernel
from megabpdec.errors import UserError, one_line
from megabpdec.model.layers import DTYPES
from megabpdec.training.run import Run
from megabpdec.training.run_dir import TILES_FILE
from megabpdec.utils.files import VersionedJson, cache_folder
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.attention.check import check_attention
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling

log = logging.getLogger(__name__)

RECORD_FORMAT = VersionedJson("tiles", 1)
CACHE_FORMAT = VersionedJson("timed-tiles", 1)
SOURCES = ("kernels.py", "terms.py", "tiles.py", "tuning.py")  # a change to one of these invalidates the cache
PLACES = ("", "in local layers, ", "with relative terms, ", "in local layers with relative terms, ")  # for the log


class TuningKey(NamedTuple):
    """What the best tiles depend on. Its methods import Triton, which a machine without a GPU may lack."""

    device: torch.device
    gpu: str
    precision: str
    head_size: int
    dropout: float
    radius: int | None  # of the local layers' window, or None for the global layers
    terms: tuple[str, ...] = ()  # relative ones

    @property
    def is_local(self) -> bool:
        return self.radius is not None

    @property
    def name(self) -> str:
        name = f"{self.gpu}, {self.precision}, head size {self.head_size}, {'with' if self.dropout else 'no'} dropout"
        if self.is_local:
            name += f", window radius {self.radius}"
        return f"{name}, relative terms {' + '.join(self.terms)}" if self.terms else name

    @property
    def place(self) -> int:
        """Of its tiles, among the arguments of `with_tiles`."""
        return 2 * bool(self.terms) + self.is_local

    def default_tiling(self) -> Tiling:
        from megabpdec_kernels.attention.fused.launch import default_tiling

        return default_tiling(self.device, DTYPES[self.precision], self.head_size, self.is_local, bool(self.terms))

    def check(self, tiling: Tiling) -> float:
        """The largest error against the reference. Validation runs the same tiles without dropout."""
        check = partial(check_attention, _attend_with({self: tiling}), self.head_size, DTYPES[self.precision])
        return max(check(self.device, rate, self.is_local, self.terms) for rate in {0, self.dropout})


class TileChoice(NamedTuple):
    tiling: Tiling
    origin: str  # for the log
    file: Path | None = None  # that it was read from


def with_tiles_of_run(kernel: AttentionKernel, run: Run, precision: str, dist_ctx: DistContext) -> AttentionKernel:
    """The kernel with the run's tiles, which are chosen and recorded if need be.

    Every rank must call this, after the job has locked the run's folder.
    """
    path, keys = Path(run.config.run.dir, TILES_FILE), _tuning_keys(kernel, run, precision, dist_ctx.device)
    names = [key.name for key in keys]
    names_by_rank = dist_ctx.all_gather_object(names)
    if not any(names_by_rank):
        return kernel
    with dist_ctx.sync_errors():
        recorded = dist_ctx.all_gather_object(_read_record(path) if dist_ctx.is_main else {})[0]
        own_choices = {}
        if names_by_rank.index(names) == dist_ctx.rank:  # the first rank with these keys chooses for the others
            own_choices = {key.name: _choose_tiles(key, run, recorded, path) for key in keys}
        choices = {name: each for chosen in dist_ctx.all_gather_object(own_choices) for name, each in chosen.items()}
        kernel = _apply_tiles(kernel, {key: choices[key.name] for key in keys})
    with dist_ctx.sync_errors():
        if dist_ctx.is_main and choices.keys() - recorded.keys():
            tilings = recorded | {name: each.tiling for name, each in choices.items()}
            RECORD_FORMAT.write(path, {"tilings": {name: tiling._asdict() for name, tiling in tilings.items()}})
    return kernel


def with_fastest_tiles(kernel: AttentionKernel, run: Run, precision: str, device: torch.device) -> AttentionKernel:
    """The kernel with autotuned tiles, for a single process that has no run folder."""
    return _apply_tiles(kernel, {key: _fastest_once(key) for key in _tuning_keys(kernel, run, precision, device)})


def _tuning_keys(kernel: AttentionKernel, run: Run, precision: str, device: torch.device) -> list[TuningKey]:
    """The key of each kind of attention that the model may have, in the order of their `place`."""
    if kernel.name != TRITON:
        return []
    gpu, architecture = torch.cuda.get_device_name(device), run.architecture
    radii = (None, architecture.window // 2) if architecture.window else (None,)
    plain = TuningKey(device, gpu, precision, architecture.head_size, run.config.model.dropout, None)
    terms = architecture.relative_terms
    keys = [plain._replace(radius=radius, terms=terms) for radius in radii]
    return [plain, *keys] if terms else keys  # cross-attention has neither relative terms nor a window


def _choose_tiles(key: TuningKey, run: Run, recorded: dict[str, Tiling], path: Path) -> TileChoice:
    if key.name in recorded:
        return TileChoice(recorded[key.name], f"the run's ({path})", path)
    if run.start.progress.step and not recorded:
        return TileChoice(key.default_tiling(), f"the defaults, since the run has no {TILES_FILE}")
    return _fastest_tiles(key)


def _read_record(path: Path) -> dict[str, Tiling]:
    if not path.exists():
        return {}
    try:
        return {name: _parse_tiling(stored) for name, stored in RECORD_FORMAT.read(path)["tilings"].items()}
    except (KeyError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged. Restore it, or remove it to continue with different rounding.") from None


def _apply_tiles(kernel: AttentionKernel, choices: dict[TuningKey, TileChoice]) -> AttentionKernel:
    if not choices:
        return kernel
    descriptions = (f"{PLACES[key.place]}{choice.tiling}: {choice.origin}" for key, choice in choices.items())
    kernel = kernel._replace(tiles="; ".join(descriptions))
    # `choose_kernel` has checked the default tiles.
    errors = [_checked_error(key, choice) for key, choice in choices.items() if choice.tiling != key.default_tiling()]
    if not errors:
        return kernel
    attend = _attend_with({key: choice.tiling for key, choice in choices.items()})
    return kernel._replace(attend=attend, error=max(errors))


def _attend_with(tilings: dict[TuningKey, Tiling]) -> Attend:
    from megabpdec_kernels.attention.triton_attention import with_tiles

    by_place = {key.place: tiling for key, tiling in tilings.items()}
    return with_tiles(*map(by_place.get, range(max(by_place) + 1)))


def _checked_error(key: TuningKey, choice: TileChoice) -> float:
    try:
        return key.check(choice.tiling)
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
        tiling = tuning.tune(key.device, DTYPES[key.precision], key.head_size, bool(key.dropout), key.radius, key.terms)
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
