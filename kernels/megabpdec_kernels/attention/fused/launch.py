"""From tensors to kernel launches. A launch is a value, so that it can be run, timed or only compiled."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megabpdec_kernels.attention.fused import kernels
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, choose_tiling, padded_width
from megabpdec_kernels.attention.operator import Problem, forward_outputs, joined_backward_outputs

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
ALIGNMENT = 16  # Triton vectorises loads when addresses, strides and the head size are multiples of this
STRIDE_LIMIT = 2**31  # from here on, Triton would compile for a 64-bit argument

# Triton takes longer to find a compiled kernel than to launch it. Its key has an entry for each argument, of
# which `_rows` and the kernels' declarations leave only those in `Launch.run`'s key free to vary.
_COMPILED: dict[tuple[Any, ...], Any] = {}


class Launch(NamedTuple):
    name: str  # of a kernel, and of its field in a `Tiling`
    problem: Problem
    tensors: tuple[Any, ...]  # the kernel's leading arguments

    def run(self, tiles: Tiles) -> None:
        grid, arguments = self._arguments(tiles)
        if INTERPRETED:
            getattr(kernels, self.name)[grid](*arguments)
            return
        query, device = self.problem.query, self.problem.query.get_device()
        if device != torch._C._cuda_getDevice():  # Triton launches on the current device, wherever the tensors are
            with torch.cuda.device(device):
                self.run(tiles)
            return
        key = self.name, tiles, device, query.dtype, query.shape[2], self.problem.noise is None
        if (kernel := _COMPILED.get(key)) is None:
            kernel = _COMPILED[key] = self.compile(tiles)
        kernel[grid](*arguments, stream=torch._C._cuda_getCurrentRawStream(device))

    def compile(self, tiles: Tiles) -> Any:
        grid, arguments = self._arguments(tiles)
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return getattr(kernels, self.name).run(*arguments, **options, grid=grid, warmup=True)

    def _arguments(self, tiles: Tiles) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
        """The grid, and every argument in the kernels' order."""
        query, key, _, packing, noise, score_scale = self.problem
        total_queries, heads, head_size = query.shape
        sequences = packing.query_offsets.numel() - 1
        if self.name == "key_backward":
            programs, tiles_per_sequence = _programs(key.shape[0], sequences, packing.max_keys, tiles.keys)
        else:
            programs, tiles_per_sequence = _programs(total_queries, sequences, packing.max_queries, tiles.queries)
        dropout: tuple[Any, ...] = None, None, 0, 0, 1.0
        if noise:
            site_keys = noise.site_keys.contiguous()
            dropout = noise.token_keys.contiguous(), site_keys, site_keys.shape[1], noise.threshold, noise.scale
        # Sequences go on the first axis because the others end at 65,535.
        return (programs, heads, 1), (
            *self.tensors,
            packing.query_offsets.contiguous(),
            packing.key_offsets.contiguous(),
            packing.limits.contiguous(),
            *dropout,
            score_scale,
            head_size,
            total_queries,
            sequences,
            tiles_per_sequence,
            noise is not None,
            padded_width(head_size),
            tiles.queries,
            tiles.keys,
        )


def _programs(rows: int, sequences: int, longest: int, tile: int) -> tuple[int, int]:
    """How many a head needs, and how many go to each sequence: 0 if that depends on its length.

    An equal number for each spares them a search, and is taken when it launches no more.
    """
    each, by_length = -(-longest // tile), rows // tile + sequences
    return (each * sequences, each) if each * sequences <= by_length else (by_length, 0)


@cache
def table_tiling(device: torch.device, dtype: torch.dtype, head_size: int) -> Tiling:
    if INTERPRETED:
        return choose_tiling(None, dtype, head_size)
    major, minor = torch.cuda.get_device_capability(device)
    return choose_tiling(10 * major + minor, dtype, head_size)


def forward(tiling: Tiling | None, problem: Problem) -> tuple[Tensor, Tensor]:
    query = problem.query
    tiling = tiling or table_tiling(query.device, query.dtype, query.shape[2])
    outputs = forward_outputs(query)
    forward_launch(problem, *outputs).run(tiling.forward)
    return outputs


def backward(
    tiling: Tiling | None, problem: Problem, out: Tensor, log_totals: Tensor, out_gradient: Tensor
) -> list[Tensor]:
    query = problem.query
    tiling = tiling or table_tiling(query.device, query.dtype, query.shape[2])
    gradients = joined_backward_outputs(query, problem.key)
    of_queries, of_keys = backward_launches(problem, out, log_totals, out_gradient, gradients)
    of_queries.run(tiling.query_backward)
    of_keys.run(tiling.key_backward)
    return gradients


def forward_launch(problem: Problem, out: Tensor, log_totals: Tensor) -> Launch:
    return Launch("forward", problem, (*map(_rows, (*problem[:3], out)), log_totals))


def backward_launches(
    problem: Problem, out: Tensor, log_totals: Tensor, out_gradient: Tensor, joined: list[Tensor]
) -> tuple[Launch, Launch]:
    """To be run in this order: the second reads the baselines that the first writes."""
    inputs = tuple(map(_rows, problem[:3]))
    d_out = _rows(out_gradient)
    d_query, d_key, d_value = [_rows(part) for tensor in joined for part in tensor.unbind(1)]
    per_query = log_totals, torch.empty_like(log_totals)
    return (
        Launch("query_backward", problem, (*inputs, _rows(out), d_out, d_query, *per_query)),
        Launch("key_backward", problem, (*inputs, d_out, d_key, d_value, *per_query)),
    )


def _rows(tensor: Tensor) -> kernels.Rows:
    """Copies a misaligned input, so that the kernels meet one layout. Views of a fused QKV need no copy."""
    row_stride, head_stride, feature_stride = tensor.stride()
    strides = row_stride | head_stride
    if feature_stride != 1 or (tensor.data_ptr() | strides) % ALIGNMENT or strides >= STRIDE_LIMIT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        row_stride, head_stride, _ = tensor.stride()
    return kernels.Rows(tensor, row_stride, head_stride)
