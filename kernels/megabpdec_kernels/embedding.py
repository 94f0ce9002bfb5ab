"""An embedding for GPUs whose gradient is the same every time, as a bit-exact resume needs.

PyTorch's own adds with atomics when few rows are looked up many times each, as positions and token types are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SMALL_TABLE = 1024  # rows. Up to here a one-hot matmul is quicker than sorting the ids, which takes 20 launches


def deterministic_embedding(table: Tensor, ids: Tensor) -> Tensor:
    return _Embedding.apply(table, ids)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows = len(table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        if ctx.rows <= SMALL_TABLE:
            one_hot = grad_out.new_empty(ctx.rows, len(ids))
            torch.eq(torch.arange(ctx.rows, dtype=ids.dtype, device=ids.device)[:, None], ids, out=one_hot)
            return one_hot @ grad_out, None
        with _deterministic_algorithms():
            return torch.ops.aten.embedding_dense_backward(grad_out, ids, ctx.rows, -1, False), None


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """Scoped to one call: for a whole run, this would replace harmless atomics by sorts and fill every new tensor."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
