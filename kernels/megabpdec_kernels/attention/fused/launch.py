"""Builds the launches of the Triton attention kernels. A `Launch` can be run, timed or only compiled."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megabpdec_kernels.attention.fused import kernels
from megabpdec_kernels.attention.fused.tables import BucketSums, TokenTerms, empty_sums, table_gradients, token_terms
from megabpdec_kernels.attention.fused.tiles import Tiles, Tiling, choose_tiling, padded_width
from megabpdec_kernels.attention.operator import AttentionInputs, forward_outputs, joined_backward_outputs

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
ALIGNMENT = 16  # Triton vectorises loads when addresses, strides and the head size are multiples of this
STRIDE_LIMIT = 2**31  # from here on, Triton would compile for a 64-bit argument

# Triton takes longer to find a compiled kernel than to launch it. Its key has an entry for each argument, of
# which `_strided` and the kernels' declarations leave only those in `Launch.key` free to vary.
_COMPILED: dict[tuple[Any, ...], Any] = {}


class Launch(NamedTuple):
    name: str  # of a kernel
    inputs: AttentionInputs
    terms: TokenTerms
    tensors: tuple[Any, ...]  # the kernel's leading arguments

    def run(self, tiles: Tiles) -> None:
        grid, arguments = self._arguments(tiles)
        if INTERPRETED:
            getattr(kernels, self.name)[grid](*arguments)
            return
        device = self.inputs.query.get_device()
        if device != torch._C._cuda_getDevice():  # Triton launches on the current device, wherever the tensors are
            with torch.cuda.device(device):
                self.run(tiles)
            return
        key = self.key(tiles)
        if (kernel := _COMPILED.get(key)) is None:
            kernel = _COMPILED[key] = self.compile(tiles)
        kernel[grid](*arguments, stream=torch._C._cuda_getCurrentRawStream(device))

    def key(self, tiles: Tiles) -> tuple[Any, ...]:
        """What tells compiled kernels apart."""
        query, _, _, varlen, seeds, _, relative = self.inputs
        tables = relative and (relative.bias is None, relative.keys is None, relative.queries is None)
        features = seeds is None, varlen.window is None, tables
        return self.name, tiles, query.get_device(), query.dtype, query.shape[2], *features

    def compile(self, tiles: Tiles) -> Any:
        grid, arguments = self._arguments(tiles)
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return getattr(kernels, self.name).run(*arguments, **options, grid=grid, warmup=True)

    def _arguments(self, tiles: Tiles) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
        """The grid, and every argument in the kernels' order."""
        query, key, _, varlen, seeds, softmax_scale, relative = self.inputs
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
            *self._relative_arguments(),
            *self.terms,
            *dropout,
            softmax_scale,
            head_size,
            total_queries,
            num_sequences,
            tiles_per_sequence,
            varlen.window is not None,
            relative is not None,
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

    def _relative_arguments(self) -> tuple[Any, ...]:
        relative = self.inputs.relative
        if relative is None:
            return (None,) * 6
        bias = None if relative.bias is None else relative.bias.contiguous()
        sizes = len(relative.buckets) // 2, len(relative.tables[0])
        return *(indices.contiguous() for indices in relative[:3]), *sizes, bias


def _programs(rows: int, num_sequences: int, max_seqlen: int, tile: int) -> tuple[int, int]:
    """The number of programs for one head, and the number for each sequence, or 0 if that depends on its length.

    With an equal number for each sequence, programs need no search, so that is chosen unless it launches more.
    """
    per_sequence, by_length = -(-max_seqlen // tile), rows // tile + num_sequences
    return (per_sequence * num_sequences, per_sequence) if per_sequence * num_sequences <= by_length else (by_length, 0)


@cache
def default_tiling(
    device: torch.device, dtype: torch.dtype, head_size: int, local: bool, relative: bool = False
) -> Tiling:
    if INTERPRETED:
        return choose_tiling(None, dtype, head_size, local, relative)
    major, minor = torch.cuda.get_device_capability(device)
    return choose_tiling(10 * major + minor, dtype, head_size, local, relative)


def _default_for(inputs: AttentionInputs) -> Tiling:
    query, local, relative = inputs.query, inputs.varlen.window is not None, inputs.relative is not None
    return default_tiling(query.device, query.dtype, query.shape[2], local, relative)


def forward(tiling: Tiling | None, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    outputs = forward_outputs(inputs.query)
    forward_launch(inputs, token_terms(inputs), *outputs).run((tiling or _default_for(inputs)).forward)
    return outputs


def backward(
    tiling: Tiling | None, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad_out: Tensor
) -> list[Tensor]:
    tiling = tiling or _default_for(inputs)
    joined, terms, sums = joined_backward_outputs(inputs.query, inputs.key), token_terms(inputs), empty_sums(inputs)
    gradients = parts_of(joined)
    for launch in backward_launches(inputs, terms, out, lse, grad_out, gradients, sums):
        launch.run(tiling.of(launch.name))
    return [*joined, *table_gradients(inputs, terms, sums, *gradients[:2])]


def parts_of(joined: list[Tensor]) -> list[Tensor]:
    """dQ, dK and dV."""
    return [part for tensor in joined for part in tensor.unbind(1)]


def forward_launch(inputs: AttentionInputs, terms: TokenTerms, out: Tensor, lse: Tensor) -> Launch:
    return Launch("forward", inputs, terms, (*map(_strided, (*inputs[:3], out)), lse))


def backward_launches(
    inputs: AttentionInputs,
    terms: TokenTerms,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    gradients: list[Tensor],
    sums: tuple[BucketSums, BucketSums],
) -> list[Launch]:
    """To be run in this order: each reads the deltas or the units that those before it write."""
    qkv = tuple(map(_strided, inputs[:3]))
    d_out = _strided(grad_out)
    d_query, d_key, d_value = map(_strided, gradients)
    delta, (by_query, by_key) = torch.empty_like(lse), sums
    launches = [
        Launch("query_backward", inputs, terms, (*qkv, _strided(out), d_out, d_query, lse, delta, by_query.units)),
        Launch("key_backward", inputs, terms, (*qkv, d_out, d_key, d_value, lse, delta, by_key.units)),
    ]
    if inputs.relative:
        launches.append(Launch("terms_backward", inputs, terms, (*qkv, d_out, lse, delta, *by_query, *by_key)))
    return launches


def _strided(tensor: Tensor) -> kernels.StridedTensor:
    """Copies a misaligned input, so that the kernels meet one layout. Views of a fused QKV need no copy."""
    row_stride, head_stride, feature_stride = tensor.stride()
    strides = row_stride | head_stride
    if feature_stride != 1 or (tensor.data_ptr() | strides) % ALIGNMENT or strides >= STRIDE_LIMIT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        row_stride, head_stride, _ = tensor.stride()
    return kernels.StridedTensor(tensor, row_stride, head_stride)
