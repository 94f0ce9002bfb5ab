"""Chains of small operations are bound by memory. `torch.compile` joins each into one kernel: Triton, on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

COMPILE_SETTINGS: dict[str, Any] = {
    "fullgraph": True,  # a graph break is an error, not a slower run
    "dynamic": False,
    "options": {
        "deterministic": True,  # choosing kernels by timing them would break bit-exact resume
        "triton.mix_order_reduction": False,  # it ends each norm's backward pass with six more launches
    },
}


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, **COMPILE_SETTINGS)
