"""A run's attention tiles. They set the order of sums, so ranks on like GPUs share them, and a run keeps its own."""

from functools import cache
from pathlib import Path

import torch

from megabpdec.errors import UserError, one_line
from megabpdec.parallel.world import World
from megabpdec.stored import Format
from megabpdec.training.hardware import TRITON, Kernel
from megabpdec.training.run import Run
from megabpdec.training.tile_cache import Choice, Use, fastest_tiles, tiling_from
from megabpdec_kernels.attention.fused.tiles import Tiling

FORMAT = Format("tiles", 1)
RECORD = "tiles.json"

_fastest_once = cache(fastest_tiles)  # even where the cache folder can't be written


def with_tiles_of_run(kernel: Kernel, run: Run, precision: str, world: World) -> Kernel:
    """Every rank must call this, once the run's folder is this job's."""
    path, use = Path(run.config.run.dir, RECORD), _use_of(kernel, run, precision, world.device)
    names = world.exchange(use and use.name)
    if not any(names):
        return kernel
    with world.together():
        recorded = world.exchange(_read(path) if world.is_main else {})[0]
        choice = None
        if use and names.index(use.name) == world.rank:  # the first of its kind chooses for the others
            if use.name in recorded:
                choice = Choice(recorded[use.name], f"the run's ({path})", path)
            elif run.start.progress.step and not recorded:
                choice = Choice(use.table(), "the table's, since the run began without a record of its own")
            else:
                choice = fastest_tiles(use)
        choices = {name: each for name, each in zip(names, world.exchange(choice), strict=True) if each}
        if use:
            kernel = _tiled(kernel, use, choices[use.name])
    with world.together():
        if world.is_main and choices.keys() - recorded.keys():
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
