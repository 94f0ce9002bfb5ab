"""Builds the launches of the Triton attention kernels. A `Launch` can be run, timed or only compiled."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megabpdec_kernels.attention.fused import kernels
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, choose_tiling, padded_width
from megabpdec_kernels.attention.operator import AttentionInputs, forward_outputs, joined_backward_outputs

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
ALIGNMENT = 16  # Triton vectorises loads when addresses, strides and the head size are multiples of this
STRIDE_LIMIT = 2**31  # from here on, Triton would compile for a 64-bit argument

# Triton takes longer to find a compiled kernel than to launch it. Its key has an entry for each argument, of
# which `_strided` and the kernels' declarations leave only those in `Launch.run`'s key free to vary.
_COMPILED: dict[tuple[Any, ...], Any] = {}


class Launch(NamedTuple):
    name: str  # of a kernel, and of its field in a `Tiling`
    inputs: AttentionInputs
    tensors: tuple[Any, ...]  # the kernel's leading arguments

    def run(self, tiles: Tiles) -> None:
        grid, arguments = self._arguments(tiles)
        if INTERPRETED:
            getattr(kernels, self.name)[grid](*arguments)
            return
        query, device = self.inputs.query, self.inputs.query.get_device()
        if device != torch._C._cuda_getDevice():  # Triton launches on the current device, wherever the tensors are
            with torch.cuda.device(device):
                self.run(tiles)
            return
        features = self.inputs.seeds is None, self.inputs.varlen.window is None
        key = self.name, tiles, device, query.dtype, query.shape[2], *features
        if (kernel := _COMPILED.get(key)) is None:
            kernel = _COMPILED[key] = self.compile(tiles)
        kernel[grid](*arguments, stream=torch._C._cuda_getCurrentRawStream(device))

    def compile(self, tiles: Tiles) -> Any:
        grid, arguments = self._arguments(tiles)
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return getattr(kernels, self.name).run(*arguments, **options, grid=grid, warmup=True)

    def _arguments(self, tiles: Tiles) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
        """The grid, and every argument in the kernels' order."""
        query, key, _, varlen, seeds, softmax_scale, _ = self.inputs
        total_queries, heads, head_size = query.shape
        num_sequences = varlen.cu_seqlens_q.numel() - 1
        if self.name == "key_backward":
            programs, tiles_per_sequence = _programs(key.shape[0], num_sequences, varlen.max_seqlen_k, tiles.keys)
        else:
            programs, tiles_per_sequence = _programs(total_queries, num_sequences, varlen.max_seqlen_q, tiles.queries)
        dropout: tuple[Any, ...] = None, None, 0, 0, 1.0
        if seeds:
            site_seeds = seeds.site_seeds.contiguous()
            dropout = seeds.token_seeds.contiguous(), site_seeds, site_seeds.shape[1], seeds.threshold, seeds.scale
        # Sequences go on the first axis because the others end at 65,535.
        return (programs, heads, 1), (
            *self.tensors,
            varlen.cu_seqlens_q.contiguous(),
            varlen.cu_seqlens_k.contiguous(),
            varlen.limits.contiguous(),
            *self._window_arguments(),
            *dropout,
            softmax_scale,
            head_size,
            total_queries,
            num_sequences,
            tiles_per_sequence,
            varlen.window is not None,
            seeds is not None,
            padded_width(head_size),
            tiles.queries,
            tiles.keys,
        )

    def _window_arguments(self) -> tuple[Tensor | None, ...]:
        """The order of the queries, and the range of each row that this kernel's programs own."""
        window = self.inputs.varlen.window
        if window is None:
            return None, None, None
        if self.name == "key_backward":
            return window.order.contiguous(), window.query_starts.contiguous(), window.query_ends.contiguous()
        return window.order.contiguous(), window.starts.contiguous(), window.ends.contiguous()


def _programs(rows: int, num_sequences: int, max_seqlen: int, tile: int) -> tuple[int, int]:
    """The number of programs for one head, and the number for each sequence, or 0 if that depends on its length.

    With an equal number for each sequence, programs need no search, so that is chosen unless it launches more.
    """
    per_sequence, by_length = -(-max_seqlen // tile), rows // tile + num_sequences
    return (per_sequence * num_sequences, per_sequence) if per_sequence * num_sequences <= by_length else (by_length, 0)


@cache
def default_tiling(device: torch.device, dtype: torch.dtype, head_size: int, local: bool) -> Tiling:
    if INTERPRETED:
        return choose_tiling(None, dtype, head_size, local)
    major, minor = torch.cuda.get_device_capability(device)
    return choose_tiling(10 * major + minor, dtype, head_size, local)


def forward(tiling: Tiling | None, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    query = inputs.query
    tiling = tiling or default_tiling(query.device, query.dtype, query.shape[2], inputs.varlen.window is not None)
    outputs = forward_outputs(query)
    forward_launch(inputs, *outputs).run(tiling.forward)
    return outputs


def backward(
    tiling: Tiling | None, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad_out: Tensor
) -> list[Tensor]:
    query = inputs.query
    tiling = tiling or default_tiling(query.device, query.dtype, query.shape[2], inputs.varlen.window is not None)
    gradients = joined_backward_outputs(query, inputs.key)
    dq_launch, dkv_launch = backward_launches(inputs, out, lse, grad_out, gradients)
    dq_launch.run(tiling.query_backward)
    dkv_launch.run(tiling.key_backward)
    return gradients


def forward_launch(inputs: AttentionInputs, out: Tensor, lse: Tensor) -> Launch:
    return Launch("forward", inputs, (*map(_strided, (*inputs[:3], out)), lse))


def backward_launches(
    inputs: AttentionInputs, out: Tensor, lse: Tensor, grad_out: Tensor, joined: list[Tensor]
) -> tuple[Launch, Launch]:
    """To be run in this order: the second reads the deltas that the first writes."""
    qkv = tuple(map(_strided, inputs[:3]))
    d_out = _strided(grad_out)
    d_query, d_key, d_value = [_strided(part) for tensor in joined for part in tensor.unbind(1)]
    delta = torch.empty_like(lse)
    return (
        Launch("query_backward", inputs, (*qkv, _strided(out), d_out, d_query, lse, delta)),
        Launch("key_backward", inputs, (*qkv, d_out, d_key, d_value, lse, delta)),
    )


def _strided(tensor: Tensor) -> kernels.StridedTensor:
    """Copies a misaligned input, so that the kernels meet one layout. Views of a fused QKV need no copy."""
    row_stride, head_stride, feature_stride = tensor.stride()
    strides = row_stride | head_stride
    if feature_stride != 1 or (tensor.data_ptr() | strides) % ALIGNMENT or strides >= STRIDE_LIMIT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        row_stride, head_stride, _ = tensor.stride()
    return kernels.StridedTensor(tensor, row_stride, head_stride)
