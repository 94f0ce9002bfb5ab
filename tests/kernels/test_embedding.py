import pytest
import torch
import torch.nn.functional as F

from megabpdec_kernels.embedding import SMALL_TABLE, deterministic_embedding


@pytest.mark.parametrize("rows", [2, SMALL_TABLE, SMALL_TABLE + 1])
def test_it_equals_pytorchs(rows):
    table, ids = torch.randn(rows, 5, dtype=torch.float64, requires_grad=True), torch.randint(rows, (3000,)).int()
    found, expected = deterministic_embedding(table, ids), F.embedding(ids, table)
    gradient = torch.randn_like(expected)
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, table, gradient) for out in (found, expected)))
    assert not torch.are_deterministic_algorithms_enabled()
