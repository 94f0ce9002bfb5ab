"""DeBERTa-v2's convolution over the embeddings, which is added to the first layer's output."""

import torch
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.attention import AttentionContext
from megabpdec.model.layers import ACTIVATIONS, Dropout, DropoutSite, SelectOrZero, build_norm
from megabpdec_kernels.linear import linear

_SEQUENCE_STRIDE = 2**32  # the distance between sequences, on one axis for all of a batch's tokens


def neighbours(context: AttentionContext, kernel: int) -> Tensor:
    """For each token in turn, the indices of the `kernel` tokens that are written around it, or -1 for none.

    A token reads itself, and those neighbours that it may attend to. So no label leaks through the convolution.
    """
    varlen, query_positions = context.varlen, context.query_positions.gather()
    key_positions, device = context.key_positions.gather(), query_positions.device
    queries, keys = (torch.arange(len(each), device=device) for each in (query_positions, key_positions))
    query_sequences = torch.searchsorted(varlen.cu_seqlens_q[1:], queries, right=True)
    key_sequences = torch.searchsorted(varlen.cu_seqlens_k[1:], keys, right=True)
    key_axis, order = (key_sequences * _SEQUENCE_STRIDE + key_positions).sort(stable=True)

    offsets = torch.arange(kernel, device=device) - kernel // 2
    wanted = (query_sequences * _SEQUENCE_STRIDE + query_positions)[:, None] + offsets
    places = torch.searchsorted(key_axis, wanted).clamp(max=len(keys) - 1)
    found, ends = order[places], varlen.cu_seqlens_k[query_sequences] + varlen.limits
    is_seen = (key_axis[places] == wanted) & (found < ends[:, None])
    tokens = found if context.key_indices is None else context.key_indices[found]
    return torch.where(offsets == 0, queries[:, None], torch.where(is_seen, tokens, -1)).flatten()


class Convolution(nn.Conv1d):
    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__(architecture.hidden, architecture.hidden, architecture.conv_kernel)
        self.activation = (ACTIVATIONS | {"tanh": torch.tanh})[architecture.conv_activation]
        self.select = SelectOrZero()
        self.dropout = Dropout(site, architecture.hidden)
        self.norm = build_norm(architecture)

    def forward(self, inputs: Tensor, outputs: Tensor, context: AttentionContext) -> Tensor:  # type: ignore[override]
        """`inputs` and `outputs` are those of the first layer."""
        windows = self.select(inputs, neighbours(context, self.kernel_size[0])).view(len(inputs), -1)
        convolved = linear(windows, self.weight.transpose(1, 2).flatten(1), self.bias)
        return self.norm(outputs + self.activation(self.dropout(convolved, context.dropout_seeds)))
