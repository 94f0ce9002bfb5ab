import pytest
import torch
import torch.nn.functional as F

from megabpdec_kernels.embedding import SMALL_TABLE, deterministic_embedding

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("rows", [2, SMALL_TABLE, SMALL_TABLE + 1])
def test_it_equals_pytorchs(rows):
    table = torch.randn(rows, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    ids = torch.randint(rows, (3000,), device=DEVICE).int()
    found, expected = deterministic_embedding(table, ids), F.embedding(ids, table)
    gradient = torch.randn_like(expected)
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, table, gradient) for out in (found, expected)))
    assert not torch.are_deterministic_algorithms_enabled()
