"""The precision and the attention kernel that a run uses here. Every choice comes with words for the log."""

import logging
import os
from typing import NamedTuple

import torch

from megabpdec.errors import UserError
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.attention.check import KernelMismatch, check_attention
from megabpdec_kernels.attention.cpu_attention import KERNELS, cpu_attention
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Kernel(NamedTuple):
    attend: Attend
    name: str
    error: float | None = None  # against the reference, on this device


def choose_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions, bf16 is ten to a hundred times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def choose_kernel(requested: str, device: torch.device, head_size: int, precision: str, dropout: float) -> Kernel:
    """Our own kernels are used only once they have matched the reference on this device."""

    def checked(attend: Attend, name: str) -> Kernel:
        try:
            error = check_attention(attend, head_size, DTYPES[precision], device, dropout)
        except KernelMismatch as mismatch:
            raise UserError(f"The {name} kernel is wrong here: {mismatch}. Set model.kernels=torch.") from None
        return Kernel(attend, name, error)

    if requested == "torch":
        return Kernel(torch_attention, "PyTorch")
    if requested == "auto" and device.type == "cpu":
        return checked(cpu_attention, f"C++ ({KERNELS[0]})")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from megabpdec_kernels.attention.triton_attention import triton_attention

        return checked(triton_attention, "Triton (interpreted)" if device.type == "cpu" else "Triton")
    except UserError:
        raise
    except Exception as failure:  # beyond our own refusals, Triton needs a C compiler and fails in many ways
        is_missing = isinstance(failure, ImportError) and (failure.name or "").startswith("triton")
        obstacle = "Triton is not installed" if is_missing else " ".join(str(failure).split())[:300].rstrip(".")
    if requested == "triton":
        raise UserError(f"model.kernels=triton can't be used: {obstacle}. Set model.kernels=auto.")
    log.warning("Attention runs in PyTorch, which is slower than Triton. The cause: %s.", obstacle)
    return Kernel(torch_attention, "PyTorch")
