"""Prints what the attention kernels compile to, without a GPU. With --tune, times other tiles on one."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
import triton
from triton.testing import do_bench

from megabpdec.model.precision import DTYPES
from megabpdec_kernels.attention.check import Case, Visibility, make_case
from megabpdec_kernels.attention.fused.launch import architecture_of
from megabpdec_kernels.attention.fused.offline import Variant, launches, measure
from megabpdec_kernels.attention.fused.tiles import Tiles

SHAPES = [(32, 64, 4), (64, 32, 4), (64, 64, 4), (32, 128, 4), (128, 32, 4), (64, 128, 4), (128, 64, 4)]
SHAPES += [(32, 128, 8), (64, 128, 8), (128, 64, 8), (128, 128, 8)]
CANDIDATES = [Tiles(*shape, stages) for shape, stages in product(SHAPES, (2, 3))]
TRAINING_BATCH = [Visibility(512, [435] * 512)] * 32  # 15% of the keys hidden, as in BPDec's encoder

Timer = Callable[[Callable[[], object]], float]  # milliseconds for one call


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*titles: str) -> Iterator[str]:
    yield row(*titles)
    yield "|---" * len(titles) + "|"


def compiled_table(architecture: int, dtype: torch.dtype, head_size: int) -> Iterator[str]:
    yield from header(
        "Kernel", "Dropout", "Registers", "Spilled bytes", "Shared KB", "Loop", "Masked loop", "Tensor cores"
    )
    for dropout in (False, True):
        for name, figures in measure(Variant(architecture, dtype, head_size, dropout)).items():
            yield row(
                f"`{name}`",
                "on" if dropout else "off",
                figures.registers,
                figures.spilled_bytes,
                round(figures.shared_bytes / 1024),
                min(figures.loop_instructions),
                max(figures.loop_instructions),
                ", ".join(sorted(figures.tensor_core_opcodes)) or "none",
            )


def timed_table(case: Case, candidates: Sequence[Tiles], timer: Timer) -> Iterator[str]:
    yield from header("Kernel", "Default", "ms", "Fastest", "ms")
    for step in launches(case):
        default = step.default_tiles(architecture_of(case.query.device))
        times = {default: timer(partial(step.run, default))}
        for tiles in candidates:
            try:
                times[tiles] = timer(partial(step.run, tiles))
            except triton.OutOfResources:
                continue
        fastest = min(times, key=times.__getitem__)
        yield row(f"`{step.name}`", default, f"{times[default]:.3f}", fastest, f"{times[fastest]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, default=90, help="to compile for (default: 90)")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--head-size", type=int, choices=range(16, 129, 16), default=64)
    parser.add_argument("--tune", action="store_true", help="time tiles at length 512 with dropout")
    options = parser.parse_args()
    dtype = DTYPES[options.dtype]
    if not options.tune:
        target, table = (f"sm_{options.architecture}", compiled_table(options.architecture, dtype, options.head_size))
    elif torch.cuda.is_available():
        case = make_case(TRAINING_BATCH, options.head_size, dtype, torch.device("cuda"), dropout=0.1, heads=12)
        target, table = torch.cuda.get_device_name(), timed_table(case, CANDIDATES, do_bench)
    else:
        parser.error("--tune needs a GPU")
    print(f"{target}, {options.dtype}, head size {options.head_size}, Triton {triton.__version__}\n")
    for line in table:
        print(line, flush=True)


if __name__ == "__main__":
    main()
