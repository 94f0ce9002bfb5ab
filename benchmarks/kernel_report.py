"""Prints what the attention kernels compile to, without a GPU."""

import argparse
from collections.abc import Iterator

import torch
import triton

from megabpdec.model.layers import DTYPES
from megabpdec_kernels.attention.check import TABLES
from megabpdec_kernels.attention.fused.offline import Variant, measure


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*titles: str) -> Iterator[str]:
    yield row(*titles)
    yield "|---" * len(titles) + "|"


def compiled_table(
    architecture: int, dtype: torch.dtype, head_size: int, window: bool, terms: tuple[str, ...]
) -> Iterator[str]:
    yield from header(
        "Kernel", "Dropout", "Registers", "Spilled bytes", "Shared KB", "Loop", "Masked loop", "Tensor cores"
    )
    for dropout in (False, True):
        for name, figures in measure(Variant(architecture, dtype, head_size, dropout, window, terms)).items():
            yield row(
                f"`{name}`",
                "on" if dropout else "off",
                figures.registers,
                figures.spilled_bytes,
                round(figures.shared_bytes / 1024),
                "none" if len(figures.loop_instructions) == 1 else min(figures.loop_instructions),
                max(figures.loop_instructions),
                ", ".join(sorted(figures.tensor_core_opcodes)) or "none",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, default=90, help="to compile for (default: 90)")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--head-size", type=int, choices=range(16, 129, 16), default=64)
    parser.add_argument("--window", action="store_true", help="report the kernels of a local layer")
    parser.add_argument(
        "--relative", nargs="+", choices=TABLES, default=(), help="report them with these relative terms"
    )
    options = parser.parse_args()
    print(f"sm_{options.architecture}, {options.dtype}, head size {options.head_size}, Triton {triton.__version__}\n")
    for line in compiled_table(
        options.architecture, DTYPES[options.dtype], options.head_size, options.window, tuple(options.relative)
    ):
        print(line, flush=True)


if __name__ == "__main__":
    main()
