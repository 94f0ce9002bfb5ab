"""The `torch.compile` settings under which each chain of pointwise operations becomes one kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def compile_settings() -> dict[str, Any]:
    from megabpdec_kernels.passes import Passes  # which imports the compiler, in seconds

    return {
        "fullgraph": True,  # a graph break is an error, not a slower run
        "dynamic": False,
        "options": {
            "deterministic": True,  # choosing kernels by timing them would break bit-exact resume
            "triton.mix_order_reduction": False,  # it ends each norm's backward pass with six more launches
            "post_grad_custom_post_pass": Passes(),
            # That launcher keeps the GIL while a stuck GPU's queue is full, so the watchdog thread couldn't report.
            "use_static_cuda_launcher": False,
        },
    }


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, **compile_settings())
