"""From tensors to kernel launches. A launch is a value, so that it can be run, timed or only compiled."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megabpdec_kernels.attention.fused import kernels
from megabpdec_kernels.attention.fused.tiles import Tiles, choose_tiling, padded_width
from megabpdec_kernels.attention.operator import Gradients, Problem, backward_outputs, forward_outputs
from megabpdec_kernels.dropout import Noise

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
ALIGNMENT = 16  # Triton vectorises loads when addresses, strides and the head size are multiples of this


class Launch(NamedTuple):
    name: str  # of a kernel, and of its field in a `Tiling`
    problem: Problem
    tensors: tuple[Any, ...]  # the kernel's leading arguments

    def default_tiles(self, architecture: int | None) -> Tiles:
        query = self.problem.query
        return getattr(choose_tiling(architecture, query.dtype, query.shape[2]), self.name)

    def run(self, tiles: Tiles | None = None, *, compile_only: bool = False) -> Any:
        """Returns the compiled kernel."""
        query, _, _, packing, noise, score_scale = self.problem
        total_queries, heads, head_size = query.shape
        tiles = tiles or self.default_tiles(architecture_of(query.device))
        if self.name == "key_backward":
            tiles_per_sequence = triton.cdiv(packing.max_keys, tiles.keys)
        else:
            tiles_per_sequence = triton.cdiv(packing.max_queries, tiles.queries)
        # Sequences go on the first axis because the others end at 65,535.
        grid = (tiles_per_sequence * (len(packing.query_offsets) - 1), heads)
        with torch.cuda.device_of(query):  # Triton launches on the current device, wherever the tensors are
            return getattr(kernels, self.name).run(
                *self.tensors,
                query_offsets=packing.query_offsets.contiguous(),
                key_offsets=packing.key_offsets.contiguous(),
                limits=packing.limits.contiguous(),
                **_dropout_arguments(noise),
                score_scale=score_scale,
                head_size=head_size,
                total_queries=total_queries,
                tiles_per_sequence=tiles_per_sequence,
                WIDTH=padded_width(head_size),
                QUERIES=tiles.queries,
                KEYS=tiles.keys,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
                grid=grid,
                warmup=compile_only,
            )


def architecture_of(device: torch.device) -> int | None:
    if INTERPRETED:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    outputs = forward_outputs(problem.query)
    forward_launch(problem, *outputs).run()
    return outputs


def backward(problem: Problem, out: Tensor, log_totals: Tensor, out_gradient: Tensor) -> Gradients:
    gradients = backward_outputs(problem.query, problem.key)
    for step in backward_launches(problem, out, log_totals, out_gradient, gradients):
        step.run()
    return gradients


def forward_launch(problem: Problem, out: Tensor, log_totals: Tensor) -> Launch:
    return Launch("forward", problem, (*map(_rows, (*problem[:3], out)), log_totals))


def backward_launches(
    problem: Problem, out: Tensor, log_totals: Tensor, out_gradient: Tensor, gradients: tuple[Tensor, ...]
) -> tuple[Launch, Launch]:
    """To be run in this order: the second reads the baselines that the first writes."""
    inputs = tuple(map(_rows, problem[:3]))
    d_out, d_query, d_key, d_value = map(_rows, (out_gradient, *gradients))
    per_query = log_totals, torch.empty_like(log_totals)
    return (
        Launch("query_backward", problem, (*inputs, _rows(out), d_out, d_query, *per_query)),
        Launch("key_backward", problem, (*inputs, d_out, d_key, d_value, *per_query)),
    )


def _rows(tensor: Tensor) -> kernels.Rows:
    """Copies a misaligned input, so that the kernels meet one layout. Views of a fused QKV need no copy."""
    row_stride, head_stride, feature_stride = tensor.stride()
    if feature_stride != 1 or any(number % ALIGNMENT for number in (tensor.data_ptr(), row_stride, head_stride)):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return kernels.Rows(tensor, tensor.stride(0), tensor.stride(1))


def _dropout_arguments(noise: Noise | None) -> dict[str, Any]:
    return {
        "DROPOUT": noise is not None,
        "token_keys": noise.token_keys.contiguous() if noise else None,
        "site_keys": noise.site_keys.contiguous() if noise else None,
        "site_stride": noise.site_keys.shape[1] if noise else 0,
        "threshold": noise.threshold if noise else 0,
        "keep_scale": noise.scale if noise else 1.0,
    }
