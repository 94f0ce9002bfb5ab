"""How fast this device could go, and a trace of where a step's time went."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.files import atomic
from megabpdec.gpus import find_gpu
from megabpdec_kernels.linear import multiply_into

log = logging.getLogger(__name__)


class Peak(NamedTuple):
    flops: float  # each second
    source: str


def peak_of(device: torch.device, dtype: torch.dtype) -> Peak:
    """What utilisation is a share of. Others quote it against the published rate, so that comes first."""
    if device.type == "cuda" and dtype != torch.float32 and (gpu := find_gpu(torch.cuda.get_device_name(device))):
        return Peak(gpu.tflops * 1e12, "published")
    return Peak(matmul_rate(device, dtype, seconds=0.05), "measured")


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 1) -> float:
    """The best FLOP/s of the model's product on squares, which grow while `seconds` leaves time for several."""
    best, size, deadline = 0.0, 128, time.perf_counter() + seconds
    while time.perf_counter() < deadline or not best:
        matrix = torch.rand(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
        out = torch.zeros_like(matrix)
        out[0, 0].item()  # waits for the device
        began = time.perf_counter()
        multiply_into(out, matrix, matrix.T)
        out[0, 0].item()
        taken = time.perf_counter() - began
        best = max(best, 2 * size**3 / taken)
        if taken < seconds / 80 and size < 8192:
            size *= 2
    return best


@contextmanager
def traced(path: Path) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    with atomic(path) as draft:
        profiler.export_chrome_trace(str(draft))
    log.info("wrote the trace %s", path)
