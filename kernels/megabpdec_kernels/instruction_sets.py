"""The builds of the C++ kernels that this CPU can run. They are chosen by make and features, never by timing."""

import numpy as np
import torch
from torch import Tensor

from megabpdec_kernels import _cpu

# Widest first, each with the type that it takes.
INSTRUCTION_SETS = {name: torch.bfloat16 if is_bf16 else torch.float32 for name, is_bf16 in _cpu.instruction_sets()}
BF16_KERNEL = next((name for name, dtype in INSTRUCTION_SETS.items() if dtype == torch.bfloat16), None)

# By type, the widest of those whose products are faster than PyTorch's. On Intel's CPUs, MKL and AMX are left to it.
FASTER_PRODUCTS = {
    dtype: name for name, dtype in reversed(INSTRUCTION_SETS.items()) if _cpu.is_amd() and name != "portable"
}


def as_array(tensor: Tensor) -> np.ndarray:
    """The same memory. NumPy has no bf16, so those numbers travel as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()
