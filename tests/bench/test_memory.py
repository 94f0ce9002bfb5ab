import pytest
import torch

from megabpdec.bench.training import activation_bytes, bench_memory, peak_bytes
from megabpdec_kernels.attention.cpu_attention import cpu_attention

CPU = torch.device("cpu")


def test_the_peak_counts_what_is_alive_at_once_and_is_new():
    older = torch.ones(1_000_000)

    def work():
        kept = torch.empty(1000)
        for _ in range(5):
            torch.empty(20_000).view(2, -1)
        return kept, older.add_(older)

    assert peak_bytes(work, CPU) == 4 * 21_000


def test_the_peak_includes_what_only_the_backward_pass_makes():
    table = torch.ones(50_000, 2, requires_grad=True)
    table.grad, rows = torch.zeros_like(table), torch.tensor([3])
    assert 1 <= peak_bytes(lambda: table.index_select(0, rows).sum().backward(), CPU) / table.nbytes < 1.01


def test_each_layer_adds_what_it_saves_unless_it_is_recomputed(workload):
    def peak(*settings):
        return activation_bytes(workload.run(*settings), cpu_attention, CPU, torch.float32)

    tokens = (workload.run().train_data.read(range(4)).positions >= 0).sum()
    one_tensor = 4 * 32 * tokens
    assert 8 < (peak("model.layers=3") - peak("model.layers=2")) / one_tensor < 20
    recomputed = [peak(f"model.layers={layers}", "train.recompute=true") for layers in (2, 3)]
    assert 1 <= (recomputed[1] - recomputed[0]) / one_tensor < 1.1


@pytest.mark.slow
def test_ours_is_compared_with_the_peer(workload):
    ours, peer, sparse = bench_memory(workload)
    assert ours["share_of_peer"] == ours["peak_mb"] / peer["peak_mb"] < 1
    assert ours["share_of_peer"] < ours["share_of_sparse"] == ours["peak_mb"] / sparse["peak_mb"]
