"""The builds of the C++ kernels that this CPU can run. They are chosen by make and features, never by timing."""

import numpy as np
import torch
from torch import Tensor

from megabpdec_kernels import _cpu

# Widest first, each with the type that it takes.
INSTRUCTION_SETS = {name: torch.bfloat16 if is_bf16 else torch.float32 for name, is_bf16 in _cpu.instruction_sets()}

# By type, the build that takes the place of PyTorch's operator.
OWN_PRODUCTS: dict[torch.dtype, str] = {}
OWN_NORMS: dict[torch.dtype, str] = {}


def use_own_layers(wanted: bool) -> None:
    """Where they are faster, for this whole process. On Intel's CPUs the products are left to MKL and AMX."""
    OWN_PRODUCTS.clear()
    OWN_NORMS.clear()
    for name, dtype in INSTRUCTION_SETS.items():
        if wanted and _cpu.is_amd() and name != "portable":
            OWN_PRODUCTS.setdefault(dtype, name)
        if wanted and dtype == torch.bfloat16:
            OWN_NORMS[dtype] = name


use_own_layers(True)


def as_array(tensor: Tensor) -> np.ndarray:
    """The same memory. NumPy has no bf16, so those numbers travel as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()
