"""The builds of the C++ kernels that this CPU can run. They are chosen by make and features, never by timing."""

import numpy as np
import torch
from torch import Tensor

from megabpdec_kernels import _cpu

# The dtype that each build takes, widest vectors first.
INSTRUCTION_SETS = {name: torch.bfloat16 if is_bf16 else torch.float32 for name, is_bf16 in _cpu.instruction_sets()}

# For each dtype, the build that replaces PyTorch's operator.
CUSTOM_MATMULS: dict[torch.dtype, str] = {}
CUSTOM_NORMS: dict[torch.dtype, str] = {}


def use_custom_layers(wanted: bool) -> None:
    """Turns the C++ matmul and norms on or off for this process. Intel's CPUs keep MKL and AMX for matmuls."""
    CUSTOM_MATMULS.clear()
    CUSTOM_NORMS.clear()
    for name, dtype in INSTRUCTION_SETS.items():
        if wanted and _cpu.is_amd() and name != "portable":
            CUSTOM_MATMULS.setdefault(dtype, name)
        if wanted and dtype == torch.bfloat16:
            CUSTOM_NORMS[dtype] = name


use_custom_layers(True)


def as_array(tensor: Tensor) -> np.ndarray:
    """A NumPy view of the tensor. NumPy has no bf16, so that is viewed as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()
