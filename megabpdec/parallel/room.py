"""Whether a rank's footprint fits on its device."""

from bisect import bisect

from megabpdec.parallel.memory import Stage, footprint

GIB = 1 << 30
GPU_RESERVE, GPU_MARGIN = 2 * GIB, 0.15  # for CUDA's context, NCCL and cuBLAS; then for the allocator's gaps
CPU_RESERVE, CPU_MARGIN = 1 * GIB, 0.5  # for the libraries; then for the system, and freed memory that malloc keeps


def usable(total: float, on_gpu: bool) -> float:
    """The bytes that tensors may take."""
    reserve, margin = (GPU_RESERVE, GPU_MARGIN) if on_gpu else (CPU_RESERVE, CPU_MARGIN)
    return max(0, total - reserve) * (1 - margin)


def needed(stages: list[Stage], rows: int) -> float:
    """On the fullest rank's device."""
    footprints = [footprint(stage, rows) for stage in stages]
    return max(each.peak + (0 if stages[0].on_gpu else each.host) for each in footprints)


def most_rows(stages: list[Stage], room: float, most: int) -> int:
    """0 if not one fits."""
    return bisect(range(1, most + 1), room, key=lambda rows: needed(stages, rows))
