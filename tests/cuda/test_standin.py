"""The instruments themselves: NCCL's results, the replay's verdicts and the counts, on programs with known answers."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.cuda.counts import WARM_UP, Counter, count
from tests.cuda.mirror import mirror
from tests.cuda.replay import Deadlock, Mismatch, replay
from tests.jobs import Job


def run(program, folder, ranks=2, values=False):
    """Runs `program(rank)` in place of the command, and replays its calls."""
    job = Job(ranks=ranks, before=partial(_rank, program, values), environment={"STANDIN_FOLDER": str(folder)})
    job.finish().check()
    return replay(folder)


def _rank(program, values):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    host = dist.new_group(backend="gloo")
    if values:
        mirror()
    program(rank)
    dist.barrier(host)
    os._exit(0)


def on_device(*values):
    return torch.tensor(values, dtype=torch.float32).cuda()


def every_call(rank):
    mine, share, gathered = on_device(1, 2, 3) * (rank + 1), on_device(0), on_device(0, 0, 0)
    dist.reduce_scatter_tensor(share, mine, async_op=True).wait()
    assert share.tolist() == [6 * (rank + 1)]
    dist.all_gather_into_tensor(gathered, share)
    assert gathered.tolist() == [6, 12, 18]
    ring = [dist.P2POp(dist.isend, mine, (rank + 1) % 3), dist.P2POp(dist.irecv, gathered, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert gathered[0].item() == (rank - 1) % 3 + 1
    ends = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(mine, dist.ReduceOp.AVG, ends)
    dist.broadcast(mine, 2)
    assert mine.tolist() == [2, 4, 6]


def test_nccl_moves_and_reduces_values(tmp_path):
    names = {call.name for call in run(every_call, tmp_path, ranks=3, values=True)}
    assert names >= {"init", "split", "reduce_scatter", "all_gather", "all_reduce", "broadcast"}


def different_sizes(rank):
    dist.all_reduce(torch.empty(4 + rank, device="cuda"))


def different_types(rank):
    dist.all_reduce(torch.empty(4, device="cuda", dtype=[torch.half, torch.bfloat16][rank]))


def different_roots(rank):
    dist.broadcast(on_device(0), rank)


def groups_in_different_orders(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for index in (rank, 1 - rank):
        dist.all_reduce(on_device(0), group=groups[index])


def both_send_first(rank):
    dist.send(on_device(0), 1 - rank)
    dist.recv(on_device(0), 1 - rank)


def one_never_comes(rank):
    if rank:
        dist.all_reduce(on_device(0))


@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        (different_sizes, Mismatch),
        (different_types, Mismatch),
        (different_roots, Mismatch),
        (groups_in_different_orders, Deadlock),
        (both_send_first, Deadlock),
        (one_never_comes, Deadlock),
    ],
)
def test_the_replay_finds(tmp_path, program, verdict):
    with pytest.raises(verdict):
        run(program, tmp_path)


def known_step(rank):
    counter, host = Counter(), dist.new_group(backend="gloo")
    first, second = weights = [torch.empty(16, 16, device="cuda", requires_grad=True) for _ in range(2)]
    rows, share, ones = (torch.empty(size, 16, device="cuda") for size in (16, 8, 16))
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda weight: dist.reduce_scatter_tensor(share, weight.grad))
    late = dist.all_reduce(torch.zeros(1), group=host, async_op=True)
    for _ in range(WARM_UP + 1):
        assert counter(weights) is None
        first.grad = second.grad = None
        late.wait()
        late = dist.all_reduce(torch.zeros(1), group=host, async_op=True)
        (rows @ first @ second).backward(ones)  # 2 products forward and 3 backward, and 2 NCCL calls
        dist.all_reduce(torch.zeros(1), group=host)  # blocks
        dist.all_reduce(torch.zeros(1), group=host, async_op=True).wait()  # and so does this
        rows.sin_()[0, 0].item()  # a kernel, a copy and a synchronisation
    assert count(counter(weights))._asdict() == {
        "launches": 9,
        "synchronisations": 1,
        "allocations": 0,
        "blocking_cpu_collectives": 2,
        "reduced_bytes": 2048,
        "reduced_early_bytes": 1024,
        "sent_bytes": 1024,
        "unoverlapped_bytes": 512,
    }


def test_a_known_step_is_counted_exactly(tmp_path):
    assert [call.name for call in run(known_step, tmp_path)].count("reduce_scatter") == 2 * (WARM_UP + 1)
