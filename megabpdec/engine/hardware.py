"""What a run uses on this device (precision, attention kernel, torch.compile), its peak FLOP/s, and the profiler."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.errors import UserError, one_line
from megabpdec.model.layers import DTYPES
from megabpdec.utils.files import atomic
from megabpdec.utils.resources import find_gpu
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.attention.check import KernelMismatch, check_attention
from megabpdec_kernels.attention.cpu_attention import cpu_attention, kernel_for
from megabpdec_kernels.attention.torch_attention import torch_attention
from megabpdec_kernels.cpu_check import check_cpu_layers
from megabpdec_kernels.fusion import fuse
from megabpdec_kernels.instruction_sets import use_custom_layers
from megabpdec_kernels.linear import matmul_into

log = logging.getLogger(__name__)

TRITON = "Triton"  # the attention kernel's name when it is compiled for a GPU, and not interpreted


class AttentionKernel(NamedTuple):
    attend: Attend
    name: str  # for the log
    error: float | None = None  # its distance from the reference implementation, on this device
    tiles: str | None = None  # a description of Triton's tile sizes, once they are chosen


class Compilation(NamedTuple):
    is_on: bool
    name: str  # for the log


def choose_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions, bf16 is ten to a hundred times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def choose_kernel(
    requested: str,
    device: torch.device,
    head_size: int,
    precision: str,
    dropout: float,
    windows: bool = False,
    relative_terms: tuple[str, ...] = (),
) -> AttentionKernel:
    """The attention kernel. A C++ or Triton kernel is used only once it has matched the reference on this device."""

    def checked(attend: Attend, name: str) -> AttentionKernel:
        try:
            if device.type == "cpu":
                check_cpu_layers(DTYPES[precision])
            check = partial(check_attention, attend, head_size, DTYPES[precision], device, dropout, windows)
            error = max(check(), check(relative_terms)) if relative_terms else check()  # cross-attention has none
        except KernelMismatch as mismatch:
            raise UserError(f"The {name} kernel is wrong here: {mismatch}. Set model.kernels=torch.") from None
        return AttentionKernel(attend, name, error)

    use_custom_layers(requested != "torch")
    if requested == "torch":
        return AttentionKernel(torch_attention, "PyTorch")
    if requested == "auto" and device.type == "cpu":
        return checked(cpu_attention, f"C++ ({kernel_for(DTYPES[precision])})")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from megabpdec_kernels.attention.fused.launch import INTERPRETED
        from megabpdec_kernels.attention.triton_attention import triton_attention

        return checked(triton_attention, f"{TRITON} (interpreted)" if INTERPRETED else TRITON)
    except UserError:
        raise
    except Exception as failure:  # beyond our own refusals, Triton needs a C compiler and fails in many ways
        obstacle = _describe_failure(failure)
    if requested == "triton":
        raise UserError(f"model.kernels=triton can't be used: {obstacle}. Set model.kernels=auto.")
    log.warning("Attention runs in PyTorch, which is slower than Triton. The cause: %s.", obstacle)
    return AttentionKernel(torch_attention, "PyTorch")


def choose_compilation(
    requested: bool | str, zero_stage: int, device: torch.device, kernel: AttentionKernel
) -> Compilation:
    """Whether to use torch.compile. `requested` is the setting train.compile."""
    if requested is False or (requested == "auto" and device.type == "cpu"):
        return Compilation(False, "torch.compile is off")
    obstacle = _obstacle_to_compiling(zero_stage, device, kernel)
    if not obstacle:
        return Compilation(True, "torch.compile is on, which makes the first step slow")
    if requested is True:
        raise UserError(f"train.compile=true can't be used: {obstacle}. Set train.compile=auto.")
    return Compilation(False, f"torch.compile is off, because {obstacle}")


def _obstacle_to_compiling(zero_stage: int, device: torch.device, kernel: AttentionKernel) -> str | None:
    if zero_stage == 3:
        return "ZeRO 3 gathers weights in the middle of a block"
    if kernel.attend is torch_attention:
        return "PyTorch's attention reads each sequence's length on the host"
    try:
        fuse(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as failure:  # torch.compile needs a C compiler and a writable cache
        return _describe_failure(failure)
    return None


def _describe_failure(failure: Exception) -> str:
    is_missing = isinstance(failure, ImportError) and (failure.name or "").startswith("triton")
    return "Triton is not installed" if is_missing else one_line(failure)[:300].rstrip(".")


def free_unused_memory(device: torch.device) -> None:
    """Between phases, whose tensors have other sizes."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


class PeakFlops(NamedTuple):
    flops: float  # per second
    source: str  # "published" or "measured"


def device_peak_flops(device: torch.device, dtype: torch.dtype) -> PeakFlops:
    """The denominator of MFU (model FLOPs utilisation): the GPU's published rate if known, as others use that."""
    if device.type == "cuda" and dtype != torch.float32:
        gpu = find_gpu(torch.cuda.get_device_name(device))
        if gpu:
            return PeakFlops(gpu.tflops * 1e12, "published")
    return PeakFlops(matmul_rate(device, dtype, seconds=0.05), "measured")


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 1) -> float:
    """The best FLOP/s of the model's matmul on square matrices, which grow while `seconds` leaves time for several."""
    best, size, deadline = 0.0, 128, time.perf_counter() + seconds
    while time.perf_counter() < deadline or not best:
        matrix = torch.rand(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
        out = torch.zeros_like(matrix)
        out[0, 0].item()  # waits for the device
        began = time.perf_counter()
        matmul_into(out, matrix, matrix.T)
        out[0, 0].item()
        taken = time.perf_counter() - began
        best = max(best, 2 * size**3 / taken)
        if taken < seconds / 80 and size < 8192:
            size *= 2
    return best


@contextmanager
def profiler_trace(path: Path) -> Iterator[None]:
    """Profile the block, and write a Chrome trace."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    with atomic(path) as temporary:
        profiler.export_chrome_trace(str(temporary))
    log.info("wrote the trace %s", path)
